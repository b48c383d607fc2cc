"""Cells as Markdown, LaTeX and CSV."""

import csv
import io
import re
from dataclasses import dataclass

from ..results import as_text
from ..values import describe, join
from .summary import Cell, by_column, group

BELOW, INFERRED, MISPRINT = "†", "‡", "§"
LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}",
    "[": "{[}", "]": "{]}", "*": "{*}",  # after \\, these would be read as its arguments
    "±": r"$\pm$", "−": "$-$", BELOW: r"\dag{}", INFERRED: r"\ddag{}", MISPRINT: r"\S{}",
}  # fmt: skip


@dataclass
class Table:
    caption: str
    lines: list[list[str]]  # the header first


def build(cells: list[Cell]) -> list[Table]:
    """An overview if there are several columns, then each column domain by domain."""
    metric, columns = f"{cells[0].entry['metric'].capitalize()} (%)", by_column(cells)
    tables = [Table(metric, overview(cells))] if len(columns) > 1 else []
    for name, column in columns.items():
        tables.append(Table(f"{metric}: {name}" if name else metric, detail(column)))
    return tables


def overview(cells: list[Cell]) -> list[list[str]]:
    columns = by_column(cells)
    lines = [["Method", *(text for name in columns for text in (name, "Paper", "Difference"))]]
    for name, row in group(cells, lambda cell: cell.row).items():
        texts = {cell.column: [score(cell), paper(cell), difference(cell)] for cell in row}
        lines.append([name, *(text for c in columns for text in texts.get(c, ["", "", ""]))])
    return without_blank_columns(lines)


def detail(cells: list[Cell]) -> list[list[str]]:
    domains = list(dict.fromkeys(domain for cell in cells for domain in cell.domains))
    domains = domains if len(domains) > 1 else []
    ends = ["Mean", "Paper", "Difference", "Delay", "Updates", "Paper's updates", "ms an image"]
    lines = [["Method", *domains, *ends, "Seeds"]]
    for cell in cells:
        lines.append(
            [cell.row, *(score(cell, domain) for domain in domains)]
            + [score(cell), paper(cell), difference(cell)]
            + [delay(cell) + INFERRED * cell.entry["inferred"], f"{cell.updates():.0f}"]
            + [str(cell.published.get("paper_updates", ""))]
            + [f"{cell.milliseconds():.2f}", str(len(cell.results))]
        )
        if domains == cell.domains and cell.paper(domains[0]) is not None:
            for name, text in {"(paper)": paper, "(difference)": difference}.items():
                lines.append([name, *(text(cell, d) for d in domains), *[""] * (len(ends) + 1)])
    return without_blank_columns(lines)


def without_blank_columns(lines: list[list[str]]) -> list[list[str]]:
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*columns, strict=True)]


def score(cell: Cell, domain: str | None = None) -> str:
    mean, spread = cell.score(domain)
    if mean is None:
        return ""
    mark = BELOW * ((cell.gain(domain) or 0) < 0)
    return f"{mean:.2f}{'' if spread is None else f' ± {spread:.2f}'}{mark}"


def paper(cell: Cell, domain: str | None = None) -> str:
    figure = cell.paper(domain)
    mark = MISPRINT * (domain is None and "misprint" in cell.published)
    return "" if figure is None else f"{figure:.2f}{mark}"


def excess(cell: Cell, domain: str | None = None) -> float | None:
    mean, figure = cell.score(domain)[0], cell.paper(domain)
    return None if mean is None or figure is None else mean - figure


def difference(cell: Cell, domain: str | None = None) -> str:
    value = excess(cell, domain)
    return "" if value is None else f"{value:+z.2f}".replace("-", "−")


def delay(cell: Cell) -> str:
    batches = cell.results[0]["settings"].get("delay")
    return "" if not cell.adapts else "live" if batches is None else str(batches)


def notes(cells: list[Cell]) -> list[str]:
    """The legend for the marks that occur, what the user changed, and the preset's own notes."""
    lines = []
    if any(len(cell.results) > 1 for cell in cells):
        lines.append("Mean ± sample standard deviation over seeds.")
    if any(BELOW in score(cell, domain) for cell in cells for domain in [None, *cell.domains]):
        lines.append(f"{BELOW} Worse than the unadapted model.")
    if alone := dict.fromkeys(cell.row for cell in cells if cell.adapts and not cell.source):
        lines.append(f"No unadapted run to compare with: {'; '.join(alone)}.")
    if any(cell.entry["inferred"] for cell in cells):
        lines.append(f"{INFERRED} The paper does not state this delay: it is inferred.")
    for cell in cells:
        if misprint := cell.published.get("misprint"):
            lines.append(f"{MISPRINT} {join(cell.row, cell.column)}: {misprint}")
    changes = [change for cell in cells for change in cell.entry["changed"].items()]
    if changed := dict.fromkeys(f"no {k}" if v is None else describe({k: v}) for k, v in changes):
        lines.append(f"Runs with a changed setting get no published figure: {', '.join(changed)}.")
    if any(cell.partial for cell in cells):
        lines.append("Runs on a copy of the data set that is not whole get no published figure.")
    if any(cell.settings.get("protocol") == "cross-domain" for cell in cells):
        lines.append("Across domains, the mean leaves out the first, which is the one adapted on.")
    lines.append("Updates are those of one domain. Times depend on the machine and its load.")
    return lines + cells[0].entry["notes"]


def markdown(title: str, tables: list[Table], notes: list[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_|&<>\[\]~$#]", r"\\\g<0>", " ".join(text.splitlines()))

    blocks = [f"# {escape(title)}"]
    for table in tables:
        lines = [[escape(text) for text in line] for line in table.lines]
        widths = [max(4, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        padded = [[a.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for a, *rest in lines]
        blocks += [escape(table.caption), "\n".join(f"| {' | '.join(line)} |" for line in padded)]
    return "\n\n".join([*blocks, "\n".join(f"- {escape(note)}" for note in notes)]) + "\n"


def latex(title: str, tables: list[Table], notes: list[str]) -> str:
    def escape(text: str) -> str:
        escaped = " ".join(text.splitlines()).translate(str.maketrans(LATEX))
        return re.sub("-(?=-)", "-{}", escaped)

    lines = [r"% Needs \usepackage{booktabs,adjustbox}"]
    for table in tables:
        header, *body = [" & ".join(map(escape, line)) + r" \\" for line in table.lines]
        lines += [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{escape(f'{title}. {table.caption}')}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.lines[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{adjustbox}",
            rf"\par\smallskip{{\footnotesize {escape(' '.join(notes))}\par}}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def spreadsheet(cells: list[Cell]) -> str:
    """One line for each cell and domain, and one with no domain for the cell's whole run."""
    text = io.StringIO()
    writer = csv.writer(text)
    header = "row column domain metric seeds mean std paper difference below_source delay updates"
    writer.writerow(header.split())
    for cell in cells:
        for domain in [None, *cell.domains]:
            names = [as_text(name) for name in (cell.row, cell.column, domain or "")]
            figures = [*cell.score(domain), cell.paper(domain), excess(cell, domain)]
            gain = cell.gain(domain)
            writer.writerow(
                [*names, as_text(cell.entry["metric"]), len(cell.results)]
                + ["" if figure is None else f"{figure:z.4f}" for figure in figures]
                + ["" if gain is None else int(gain < 0), delay(cell), f"{cell.updates(domain):g}"]
            )
    return text.getvalue()
