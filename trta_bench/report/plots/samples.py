"""The samples that were adapted on: how often they were right, by entropy and by agreement."""

import math

import numpy as np
from matplotlib.figure import Figure

from ..summary import Cell
from .style import BLUE, PALE_BLUE, PALE_RED, RED, finish, panels

MARGIN = 4  # the entropy bins below the usual margin, 0.4 ln C


def agreement(cells: list[Cell]) -> Figure:
    """The TRTA paper's Fig. 3: how often an adapted sample is right, by agreement and entropy."""
    figure, grid = panels(len(cells), 3.1, 3, margin=1)
    for cell, axes in zip(cells, grid, strict=True):
        count, correct = total(cell, "agreement_grid"), total(cell, "agreement_grid", "correct")
        seen = count.nonzero()
        y, x = (np.array(seen) + 0.5) / 10
        right, area = 100 * correct[seen] / count[seen], 8 + 200 * count[seen] / count.max()
        dots = axes.scatter(x, y, area, right, marker="s", vmin=0, vmax=100)
        axes.axvline(MARGIN / 10, color="0.5", linestyle=":")
        axes.text(MARGIN / 10 + 0.02, 0.02, "margin", color="0.4", rotation=90)
        axes.set(title=cell.row, xlim=(0, 1), ylim=(0, 1), aspect=1)
        axes.set(xlabel="entropy / ln C", ylabel="agreement")
    figure.colorbar(dots, ax=grid, label="correct (%)", shrink=0.8 / math.ceil(len(cells) / 3))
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
