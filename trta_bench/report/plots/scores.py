"""Each cell's score as one point: against a setting, against time, and as a gain."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ...values import without
from ..summary import Cell, by_column, differing, group, label, metric, task
from .style import band, finish, panels, styles

MARKERS = "osD^vP*"
AXES = {
    "delay": "delay (batches an update takes)",
    "lr": "learning rate",
    "adapt_first": "images adapted on in each domain",
}


def series(cells: list[Cell], key: str) -> list[list[Cell]]:
    """Groups of a row's cells that differ in one numeric setting and in nothing else."""
    numeric = [cell for cell in cells if type(cell.settings.get(key)) in (int, float)]
    lines = group(numeric, lambda cell: repr([cell.entry["row"], without(cell.settings, key)]))
    return [sorted(line, key=lambda c: c.settings[key]) for line in lines.values() if len(line) > 1]


def curves(axes: Any, lines: list[list[Cell]], key: str, place: Any, looks: Any) -> list[Any]:
    """Each line's scores at `place(cell)`, with a band over seeds, and the unadapted level."""
    handles = []
    firsts = group([line[0] for line in lines], lambda cell: cell.entry["row"])
    for line, look in zip(lines, looks, strict=True):
        row, x = line[0].entry["row"], [place(cell) for cell in line]
        suffix = label(line[0], [other for other in differing(firsts[row]) if other != key])
        mean, spread = np.array([cell.score() for cell in line], float).T
        handles += axes.plot(x, mean, label=f"{row} ({suffix})" if suffix else row, **look)
        band(axes, x, mean, spread, look["color"])
    sources = {cell.source for line in lines for cell in line if cell.source}
    drawn = not all(line[0].adapts for line in lines)
    if len({task(source, "adapt_first") for source in sources}) == 1 and not drawn:
        # With --adapt-first, each point is scored on other images, and so is its source.
        level = np.array([source.score()[0] for source in sources], float).mean()
        axes.set_ylim(axes.get_ylim())  # a distant level would flatten the curves
        axes.axhline(level, color="black", ls=":")
        height = np.clip(level, *axes.get_ylim())
        place = {"xycoords": axes.get_yaxis_transform(), "ha": "right", "va": "bottom"}
        axes.annotate(f"unadapted: {level:.1f}", (1, height), annotation_clip=False, **place)
    axes.set(ylabel=f"{metric(lines[0])} (%)")
    return handles


def marked(cells: list[Cell]) -> list[dict[str, Any]]:
    return [
        style | {"marker": MARKERS[number % len(MARKERS)], "markerfacecolor": "none"}
        for number, style in enumerate(styles(cells))
    ]


def against(lines: list[list[Cell]], key: str) -> Figure:
    """The score against a setting, such as the delay. Its values are spaced evenly."""
    figure = Figure((7.5, 4))
    axes, cells = figure.subplots(), [cell for line in lines for cell in line]
    ticks, looks = sorted({c.settings[key] for c in cells}), marked([line[0] for line in lines])
    handles = curves(axes, lines, key, lambda cell: ticks.index(cell.settings[key]), looks)
    name = key.removeprefix("set.")
    axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=AXES.get(key, name))
    return finish(figure, f"{metric(cells)} against {name}", cells, handles)


def adapt_time(lines: list[list[Cell]]) -> Figure:
    """The score after adapting on ever more images, with a panel for each model and stream."""
    tasks = list(group(lines, lambda line: task(line[0], "adapt_first")).values())
    rows = {line[0].entry["row"]: line[0] for line in lines}
    looks = dict(zip(rows, marked(list(rows.values())), strict=True))
    keys = [key for key in differing([some[0][0] for some in tasks]) if key != "adapt_first"]
    figure, grid = panels(len(tasks), 4.5, 3.3, margin=2.5)
    handles = []
    for some, axes in zip(tasks, grid, strict=True):
        own = [looks[line[0].entry["row"]] for line in some]
        handles += curves(axes, some, "adapt_first", seconds_a_domain, own)
        first = some[0][0]
        column, grid_point, _ = first.column.partition(", adapt_first=")
        axes.set(title=column if grid_point else label(first, keys), xlim=(0, None))
        axes.set(xlabel="seconds of adaptation in each domain")
    cells = [cell for line in lines for cell in line]
    title = f"{metric(cells)} against adaptation time"
    return finish(figure, title, cells, handles)


def seconds_a_domain(cell: Cell) -> float:
    return (cell.adapt_seconds() or 0) / len(cell.domains)


def gains(cells: list[Cell]) -> Figure:
    """Every row and column against the unadapted model; across domains, LPR's Fig. 2."""
    rows, columns = list(group(cells, lambda cell: cell.row)), list(by_column(cells))
    values = np.full((len(rows), len(columns)), math.nan)
    for cell in cells:
        values[rows.index(cell.row), columns.index(cell.column)] = cell.gain()
    figure = Figure((4.5 + 0.55 * len(columns), 2.2 + 0.32 * len(rows)))
    axes, reach = figure.subplots(), max(np.nanmax(abs(values)), 1)
    image = axes.imshow(values, "RdBu", aspect="auto", vmin=-reach, vmax=reach)
    for (y, x), value in np.ndenumerate(values):
        if not math.isnan(value):
            color = "white" if np.mean(image.to_rgba(np.array([value]))[0, :3]) < 0.5 else "black"
            axes.text(x, y, f"{value:+z.1f}", ha="center", va="center", color=color)
    axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rows)), rows)
    figure.colorbar(image, label="points")
    return finish(figure, "Gain over the unadapted model", cells)


def cost(cells: list[Cell]) -> Figure:
    """The score against the time that the stream took."""
    figure = Figure((7.5, 4))
    axes: Any = figure.subplots()
    handles = [
        axes.errorbar(cell.milliseconds(), *cell.score(), label=cell.row, **look | {"ls": ""})
        for cell, look in zip(cells, marked(cells), strict=True)
    ]
    axes.set(xlabel="milliseconds an image", ylabel=f"{metric(cells)} (%)")
    axes.set_xlim(0, 1.08 * max(cell.milliseconds() for cell in cells))
    return finish(figure, f"{metric(cells)} against time", cells, handles)
