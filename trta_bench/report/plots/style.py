"""What all plots share: colours, panels, titles and legends."""

import math
from typing import Any

from matplotlib.figure import Figure

from ..summary import Cell, caption

STYLE: Any = {
    "text.parse_math": False, "font.size": 9, "axes.titlesize": 10, "legend.frameon": False,
    "axes.spines.top": False, "axes.spines.right": False, "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}  # fmt: skip
BLUE, PALE_BLUE, RED, PALE_RED = "#2166ac", "#a6cee3", "#d6604d", "#fddbc7"


def styles(cells: list[Cell]) -> list[dict[str, Any]]:
    """Grey for unadapted models; ten colours for the rest, which return with other dashes."""
    chosen = []
    for number, cell in enumerate(cells):
        n = sum(other.adapts == cell.adapts for other in cells[:number])
        color = f"C{n % 10}" if cell.adapts else ("black", "0.6")[n % 2]
        chosen.append(
            {"color": color, "ls": ("-", "--", "-.")[n // 10 % 3] if cell.adapts else ":"}
        )
    return chosen


def band(axes: Any, x: Any, mean: Any, spread: Any, color: str) -> None:
    axes.fill_between(x, mean - spread, mean + spread, color=color, alpha=0.15, lw=0)


def panels(count: int, width: float, height: float, margin: float) -> tuple[Figure, list[Any]]:
    """Up to three across. `margin` is the width left for a legend, in inches."""
    across, down = min(count, 3), math.ceil(count / 3)
    figure = Figure((max(width * across + margin, 5.5), height * down + 0.7))
    return figure, [figure.add_subplot(down, across, number + 1) for number in range(count)]


def finish(figure: Figure, title: str, cells: list[Cell], handles: Any = ()) -> Figure:
    figure.suptitle(caption(title, cells), wrap=True)
    if named := {handle.get_label(): handle for handle in handles}:
        figure.legend(named.values(), named, loc="outside right center", ncols=1 + len(named) // 22)
    return figure
