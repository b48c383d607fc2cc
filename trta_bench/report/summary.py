"""From result files to cells: the runs that differ only by their seed, with their statistics."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from .. import results
from ..settings import Settings
from ..values import Values, describe, flatten, without

T = TypeVar("T")
STREAM = (
    "dataset", "data_root", "corruption", "severity", "order", "subset", "limit", "classes",
    "protocol",
)  # fmt: skip
MODEL = ("base", "base_weights", "no_normalize")

# What a report reads. A list stands for any number of such items, and a key may end in "?".
NUMBER = (int, float)
SCORE = (int, float, type(None))
DOMAIN = {
    "name": str, "accuracy": SCORE, "images": int, "updates": int, "adapted": bool,
    "curve": {"images": [int]}, "timeline": {"predictions": [[NUMBER]], "updates": [[NUMBER]]},
}  # fmt: skip
SWEEP = {
    "preset": str, "title": str, "notes": [str], "metric": str, "row": str, "column": str,
    "position": [int], "request": {"method": str}, "changed": dict, "inferred": bool,
    "published": {"paper?": NUMBER, "paper_domains?": [NUMBER], "misprint?": str},
}  # fmt: skip
RESULT = {
    "complete": bool, "settings": {"method": str, "seed": int}, "accuracy": SCORE, "images": int,
    "seconds": NUMBER, "domains": [DOMAIN], "sweep?": SWEEP,
}  # fmt: skip


@dataclass
class Cell:
    row: str  # unique in its column
    column: str
    entry: Values  # what the sweep noted: see runs.py
    settings: Values  # flat, without the seed
    results: list[Values]  # one a seed
    source: "Cell | None" = None  # the unadapted model on the same stream

    @property
    def domains(self) -> list[str]:
        return [domain["name"] for domain in self.results[0]["domains"]]

    @property
    def adapts(self) -> bool:
        return self.settings["method"] != "source"

    @property
    def partial(self) -> bool:
        """Whether the copy of the data set was not the whole one."""
        full = self.entry["published"].get("full_images")
        return any(full not in (None, result["images"]) for result in self.results)

    @property
    def published(self) -> Values:
        return {} if self.partial else self.entry["published"]

    def parts(self, domain: str | None = None) -> list[Values]:
        """Each seed's figures for one domain, or for the whole run."""
        if domain is None:
            return self.results
        return [d for result in self.results for d in result["domains"] if d["name"] == domain]

    def score(self, domain: str | None = None) -> tuple[float | None, float | None]:
        """Mean and sample standard deviation over seeds, in the preset's metric."""
        values = [part["accuracy"] for part in self.parts(domain)]
        if not values or None in values:
            return None, None
        mean = statistics.fmean(values)
        spread = statistics.stdev(values) if len(values) > 1 else None
        return 100 - mean if self.entry["metric"] == "error" else mean, spread

    def gain(self, domain: str | None = None) -> float | None:
        """Points of accuracy above the unadapted model."""
        own, source = self.score(domain)[0], self.source.score(domain)[0] if self.source else None
        if own is None or source is None:
            return None
        return round(source - own if self.entry["metric"] == "error" else own - source, 9)

    def paper(self, domain: str | None = None) -> float | None:
        if domain is None:
            return self.published.get("paper")
        figures = self.published.get("paper_domains", [])
        return figures[self.domains.index(domain)] if len(figures) == len(self.domains) else None

    def updates(self, domain: str | None = None) -> float:
        """The mean for a domain that is adapted on."""
        parts = self.parts(domain) if domain else [d for r in self.results for d in r["domains"]]
        return statistics.fmean([part["updates"] for part in parts if part["adapted"]] or [0])

    def milliseconds(self) -> float:
        return statistics.fmean(1000 * r["seconds"] / max(r["images"], 1) for r in self.results)


def collect(paths: Iterable[Path], warn: Callable[[str], None]) -> dict[str, list[Cell]]:
    """The cells of each preset; "runs" holds those of `trta run`. Unusable files go to `warn`."""
    found: dict[str, tuple[Path, Values]] = {}
    for path in paths:
        try:
            result = read(path)
        except (ValueError, OSError) as error:
            warn(str(error))
            continue
        entry = result["sweep"]
        place = [entry[key] for key in ("preset", "row", "column")]
        key = repr([place, sorted(experiment(result).items()), result["settings"]["seed"]])
        if key in found:
            older, newer = sorted([found[key], (path, result)], key=lambda p: p[0].stat().st_mtime)
            warn(f"{older[0]} has the settings and seed of the newer {newer[0].name}")
            path, result = newer
        found[key] = path, result
    presets = group((result for _, result in found.values()), lambda r: r["sweep"]["preset"])
    tables = {}
    for name in sorted(presets):  # an edited preset may have left results in both metrics
        metrics = group(presets[name], lambda result: result["sweep"]["metric"])
        for metric, same in metrics.items():
            tables[f"{name} ({metric})" if len(metrics) > 1 else name] = arrange(same)
    return tables


def read(path: Path) -> Values:
    result = results.read(path)
    require_shape(result, RESULT, f"{path} is damaged: result")
    if not result["complete"] or not result["domains"]:
        raise ValueError(f"{path} is from a run that has not finished")
    flags = {s.name: result["settings"].get(s.name) for s in fields(Settings)}
    plain = {
        "preset": "runs", "title": "", "notes": [], "metric": "accuracy", "row": flags["method"],
        "column": "", "position": [], "request": flatten(flags), "changed": {}, "inferred": False,
        "published": {},
    }  # fmt: skip
    return {"sweep": plain} | result


def require_shape(value: Any, shape: Any, where: str) -> None:
    kind: Any = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind) or isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{where} is missing or of the wrong type")
    if isinstance(shape, list):
        for item in value:
            require_shape(item, shape[0], where)
    elif isinstance(shape, dict):
        for key, inner in shape.items():
            name = key.removesuffix("?")
            if name == key or name in value:
                require_shape(value.get(name, ...), inner, f"{where}.{name}")


def experiment(result: Values) -> Values:
    return without(result["sweep"]["request"], "seed", "device", "workers")


def arrange(found: list[Values]) -> list[Cell]:
    """Runs that share a row's name but not its settings get a row each, named by the difference."""
    found.sort(key=lambda result: result["settings"]["seed"])
    seeds = group(found, lambda r: repr([r["sweep"]["row"], r["sweep"]["column"], experiment(r)]))
    cells = [
        Cell(runs[0]["sweep"]["row"], runs[0]["sweep"]["column"], runs[0]["sweep"], shared, runs)
        for runs in seeds.values()
        for shared in [experiment(runs[0])]
    ]
    plain = [cell for cell in cells if not cell.entry["position"]]
    streams = [key for key in differing(plain) if key in STREAM]
    for cell in plain:
        cell.column = label(cell, streams)
    for row in group(cells, lambda cell: cell.row).values():
        keys = [key for same in group(row, lambda c: c.column).values() for key in differing(same)]
        for cell in row:
            cell.row += f" ({suffix})" if (suffix := label(cell, keys)) else ""

    def unadapted(cell: Cell) -> str:
        resolved = cell.settings | {"base": cell.results[0]["settings"].get("base")}
        return repr([resolved.get(key) for key in STREAM + MODEL])

    sources = {unadapted(cell): cell for cell in cells if not cell.adapts}
    for cell in cells:
        cell.source = sources.get(unadapted(cell)) if cell.adapts else None
    return sorted(cells, key=lambda c: (c.entry["position"], c.adapts, c.row, c.column))


def differing(cells: list[Cell]) -> list[str]:
    keys = dict.fromkeys(key for cell in cells for key in cell.settings)
    return [key for key in keys if len({repr(cell.settings.get(key)) for cell in cells}) > 1]


def label(cell: Cell, keys: Iterable[str]) -> str:
    values = {key: cell.settings[key] for key in keys if cell.settings.get(key) not in (None, [])}
    return describe({k: v[:12] if str(v).startswith("md5:") else v for k, v in values.items()})


def by_column(cells: list[Cell]) -> dict[str, list[Cell]]:
    ordered = sorted(cells, key=lambda cell: cell.entry["position"][1:])
    return group(ordered, lambda cell: cell.column)


def group(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
