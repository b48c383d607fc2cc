"""Plots of a preset's cells. Each is drawn only if the results hold what it shows."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ..values import without
from .summary import Cell, by_column, differing, group, label

Drawing = Callable[[], Figure]
STYLE: Any = {
    "text.parse_math": False, "font.size": 9, "axes.titlesize": 10, "legend.frameon": False,
    "axes.spines.top": False, "axes.spines.right": False, "figure.constrained_layout.use": True,
}  # fmt: skip
BLUE, PALE_BLUE, RED, PALE_RED = "#2166ac", "#a6cee3", "#d6604d", "#fddbc7"
MARGIN = 4  # the entropy bins below the usual margin, 0.4 ln C
MARKERS = "osD^vP*"
AXES = {"delay": "delay (batches an update takes)", "lr": "learning rate"}


def choose(cells: list[Cell]) -> list[tuple[str, Drawing]]:
    """Each plot that these cells allow, with a name for its file."""
    scored = [cell for cell in cells if cell.score()[0] is not None]
    drawings: list[tuple[str, Drawing]] = []
    for key in differing(scored):
        if key != "order" and (lines := series(scored, key)):
            drawings.append((key.removeprefix("set."), partial(against, lines, key)))
    compared = [cell for cell in scored if cell.gain() is not None]
    if len(by_column(compared)) > 1:
        drawings.append(("gain", partial(gains, compared)))
    for name, column in by_column(cells).items():
        labelled = [cell for cell in column if cell in scored]
        for draw, chosen in {
            stream: column,
            timeline: [c for c in column if c.results[0]["domains"][0]["timeline"]["predictions"]],
            cost: labelled if len(labelled) > 1 else [],
            agreement: [cell for cell in column if np.any(total(cell, "agreement_grid"))],
            entropy: [cell for cell in column if np.any(total(cell, "entropy_grid"))],
        }.items():
            if chosen:
                drawings.append((f"{name} {draw.__name__}".strip(), partial(draw, chosen)))
    return drawings


def save(draw: Drawing, path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        draw().savefig(path, dpi=130)


def stream(cells: list[Cell]) -> Figure:
    """Accuracy and predictive mutual information, each cumulative within a domain."""
    names = {"accuracy": "accuracy so far (%)", "pmi": "PMI so far (nats)"}
    if all(cell.score()[0] is None for cell in cells):
        del names["accuracy"]
    figure = Figure((10, 1 + 2.5 * len(names)))
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for (key, name), axes in zip(names.items(), panels, strict=True):
        for cell, style in zip(cells, styles(cells), strict=True):
            x, y, start = [], [], 0
            for domain in cell.domains:
                curves = [part["curve"] for part in cell.parts(domain)]
                images = np.array(curves[0]["images"])
                values = [np.interp(images, c["images"], np.array(c[key], float)) for c in curves]
                x += [*start + images, math.nan]  # a gap between domains
                y += [*np.mean(values, 0), math.nan]
                start += images[-1]
            axes.plot(x, y, label=cell.row, marker="." if len(images) < 3 else "", **style)
        axes.set(ylabel=name)
    edges = np.cumsum([0] + [domain["images"] for domain in cells[0].results[0]["domains"]])
    for axes in panels:
        for edge in edges[1:-1]:
            axes.axvline(edge, color="0.85", linewidth=0.8, zorder=0)
    top = panels[0].secondary_xaxis("top")
    slant = {"rotation": 35, "ha": "left"} if len(edges) > 6 else {}
    top.set_ticks((edges[1:] + edges[:-1]) / 2, cells[0].domains, **slant)
    top.tick_params(length=0)
    top.spines["top"].set_visible(False)
    panels[-1].set(xlabel="images seen", xlim=(0, edges[-1]))
    return finish(figure, "Along the stream", cells, panels[-1].get_lines()[: len(cells)])


def series(cells: list[Cell], key: str) -> list[list[Cell]]:
    """Groups of a row's cells that differ in one numeric setting and in nothing else."""
    numeric = [cell for cell in cells if type(cell.settings.get(key)) in (int, float)]
    lines = group(numeric, lambda cell: repr([cell.entry["row"], without(cell.settings, key)]))
    return [sorted(line, key=lambda c: c.settings[key]) for line in lines.values() if len(line) > 1]


def against(lines: list[list[Cell]], key: str) -> Figure:
    """The score against a setting, such as the delay. Its values are spaced evenly."""
    figure = Figure((7.5, 4))
    axes = figure.subplots()
    ticks = sorted({cell.settings[key] for line in lines for cell in line})
    firsts = [line[0] for line in lines]
    handles: list[Any] = []
    for line, style in zip(lines, styles(firsts), strict=True):
        row = line[0].entry["row"]
        keys = differing([cell for cell in firsts if cell.entry["row"] == row])
        suffix = label(line[0], [other for other in keys if other != key])
        x = [ticks.index(cell.settings[key]) for cell in line]
        mean, spread = np.array([cell.score() for cell in line], float).T
        name = f"{row} ({suffix})" if suffix else row
        style |= {"marker": MARKERS[len(handles) % len(MARKERS)], "markerfacecolor": "none"}
        handles.append(axes.errorbar(x, mean, spread, capsize=2, label=name, **style))
    sources = {cell.source.score()[0] for line in lines for cell in line if cell.source}
    if len(sources) == 1:
        level: Any = sources.pop()
        axes.set_ylim(axes.get_ylim())  # a distant level would flatten the curves
        handles.append(axes.axhline(level, color="black", ls=":", label=f"unadapted: {level:.1f}"))
    name = key.removeprefix("set.")
    axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=AXES.get(key, name), ylabel=metric(firsts))
    title = f"{firsts[0].entry['metric'].capitalize()} against {name}"
    return finish(figure, title, [cell for line in lines for cell in line], handles)


def gains(cells: list[Cell]) -> Figure:
    """Every row and column against the unadapted model; across domains, LPR's Fig. 2."""
    rows, columns = list(group(cells, lambda cell: cell.row)), list(by_column(cells))
    values = np.full((len(rows), len(columns)), math.nan)
    for cell in cells:
        values[rows.index(cell.row), columns.index(cell.column)] = cell.gain()
    figure = Figure((4.5 + 0.55 * len(columns), 2.2 + 0.32 * len(rows)))
    axes, reach = figure.subplots(), max(np.nanmax(abs(values)), 1)
    scale: Any = {"cmap": "RdBu", "vmin": -reach, "vmax": reach}
    image = axes.imshow(
        values, aspect="auto", **{"cmap": "Blues"} if np.nanmin(values) > 0 else scale
    )
    for (y, x), value in np.ndenumerate(values):
        if not math.isnan(value):
            color = "white" if np.mean(image.to_rgba(np.array([value]))[0, :3]) < 0.5 else "black"
            axes.text(x, y, f"{value:+z.1f}", ha="center", va="center", color=color)
    axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rows)), rows)
    figure.colorbar(image, label="points of accuracy")
    return finish(figure, "Gain over the unadapted model", cells)


def timeline(cells: list[Cell]) -> Figure:
    """When the first seed's first batches were predicted, and when updates ran."""
    figure = Figure((10, 1.4 + 0.4 * len(cells)))
    axes, handles = figure.subplots(), {}
    lanes = [cell.results[0]["domains"][0]["timeline"] for cell in cells]
    for y, lane in enumerate(lanes):
        for name, offset, color in ("predictions", -0.34, BLUE), ("updates", 0, RED):
            starts, ends = np.reshape(lane[name], (-1, 2)).T
            starts[1:] = np.maximum(starts[1:], ends[:-1])  # a batch may arrive before its turn
            spans = list(zip(starts, ends - starts, strict=True))
            handles[name] = axes.broken_barh(
                spans, (y + offset, 0.34), color=color, edgecolor="white", lw=0.4, label=name
            )
    end = float(np.median([lane["predictions"][:24][-1][1] for lane in lanes]))
    axes.set_yticks(range(len(cells)), [cell.row for cell in cells])
    axes.set(xlabel="seconds", xlim=(0, 1.05 * end), ylim=(len(cells) - 0.5, -0.5))
    return finish(figure, "Predictions and updates at the start", cells, list(handles.values()))


def cost(cells: list[Cell]) -> Figure:
    """The score against the time that the stream took."""
    figure = Figure((7.5, 4))
    axes = figure.subplots()
    for number, (cell, style) in enumerate(zip(cells, styles(cells), strict=True)):
        point: Any = cell.milliseconds(), cell.score()[0]
        axes.plot(
            *point, MARKERS[number % len(MARKERS)], color=style["color"], ms=7, label=cell.row
        )
    axes.set(xlabel="milliseconds an image", ylabel=metric(cells))
    axes.set_xlim(0, 1.08 * max(cell.milliseconds() for cell in cells))
    title = f"{cells[0].entry['metric'].capitalize()} against time"
    return finish(figure, title, cells, list(axes.get_lines()))


def agreement(cells: list[Cell]) -> Figure:
    """The TRTA paper's Fig. 3: how often an adapted sample is right, by agreement and entropy."""
    across = min(len(cells), 3)
    down = math.ceil(len(cells) / across)
    figure = Figure((max(3.1 * across + 1, 5.5), 3 * down + 0.7))
    panels = [figure.add_subplot(down, across, number + 1) for number in range(len(cells))]
    for cell, axes in zip(cells, panels, strict=True):
        count, correct = total(cell, "agreement_grid"), total(cell, "agreement_grid", "correct")
        seen = count.nonzero()
        y, x = (np.array(seen) + 0.5) / 10
        right, area = 100 * correct[seen] / count[seen], 8 + 200 * count[seen] / count.max()
        dots = axes.scatter(x, y, area, right, marker="s", vmin=0, vmax=100)
        axes.axvline(MARGIN / 10, color="0.5", linestyle=":")
        axes.set(title=cell.row, xlim=(0, 1), ylim=(0, 1), aspect=1)
        axes.set(xlabel="entropy / ln C", ylabel="agreement")
    figure.colorbar(dots, ax=panels, label="correct (%)", shrink=0.8 / down)
    return finish(figure, "Adapted samples (larger squares hold more)", cells)


def entropy(cells: list[Cell]) -> Figure:
    """The TRTA paper's Fig. 4: adapted samples on each side of the margin, right and wrong."""
    count = np.array([total(cell, "entropy_grid") for cell in cells])
    right = np.array([total(cell, "entropy_grid", "correct") for cell in cells])
    figure = Figure((9, 1.5 + 0.32 * len(cells)))
    axes, left, handles = figure.subplots(), np.zeros(len(cells)), []
    for name, color, bins in [
        ("low entropy, right", BLUE, right[:, :MARGIN]),
        ("low entropy, wrong", RED, (count - right)[:, :MARGIN]),
        ("high entropy, right", PALE_BLUE, right[:, MARGIN:]),
        ("high entropy, wrong", PALE_RED, (count - right)[:, MARGIN:]),
    ]:
        shares = 100 * bins.sum(1) / count.sum(1)
        bars = axes.barh(range(len(cells)), shares, left=left, color=color, label=name)
        texts = [f"{share:.0f}" if share >= 3 else "" for share in shares]
        ink = "white" if color in (BLUE, RED) else "black"
        axes.bar_label(bars, texts, label_type="center", color=ink)
        handles.append(bars)
        left = left + shares
    axes.set_yticks(range(len(cells)), [cell.row for cell in cells])
    axes.set(xlabel="share of adapted samples (%)", xlim=(0, 100), ylim=(len(cells) - 0.5, -0.5))
    return finish(figure, "Entropy below and above 0.4 ln C", cells, handles)


def total(cell: Cell, grid: str, key: str = "count") -> np.ndarray:
    domains = [domain for result in cell.results for domain in result["domains"]]
    return np.sum([domain[grid][key] for domain in domains if grid in domain], 0)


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


def metric(cells: list[Cell]) -> str:
    return f"{cells[0].entry['metric']} (%)"


def finish(figure: Figure, title: str, cells: list[Cell], handles: Any = ()) -> Figure:
    column = cells[0].column if len(by_column(cells)) == 1 else ""
    figure.suptitle(f"{title}: {column}" if column else title, wrap=True)
    if handles:
        labels = [handle.get_label() for handle in handles]
        figure.legend(handles, labels, loc="outside right center", ncols=1 + len(labels) // 22)
    return figure
