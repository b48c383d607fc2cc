"""Preset files: a table of rows and columns, each cell of which is the settings of a run."""

import math
import re
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from .. import userfiles
from ..settings import FILES, FOLDERS, Settings, require_known
from ..values import DEFAULTS, Values, describe, flatten, join, without

FOLDER = Path(__file__).with_name("presets")
ROBUSTBENCH = "robustbench"  # as `subset`: the 5,000 images of RobustBench's list
ROOT = "{data_root}"  # at the start of a path: the folder that --data-root names
KEYS = {
    "title": str, "notes": list, "include": str, "metric": str, "seeds": list, "against": list,
    "settings": dict, "rows": dict, "columns": dict, "grid": dict, "cells": dict,
}  # fmt: skip
PUBLISHED = {"paper": float, "paper_domains": list, "paper_updates": int, "misprint": str}
REMARKS = {  # the keys that may stand beside run flags
    **PUBLISHED, "full_images": int, "inferred": bool, "reference_alone": bool, "skip": bool,
}  # fmt: skip


@dataclass
class Preset:
    name: str
    title: str = ""
    notes: list[str] = field(default_factory=list)
    metric: str = "accuracy"
    seeds: list[int] = field(default_factory=lambda: [0])
    settings: Values = field(default_factory=dict)
    rows: dict[str, Values] = field(default_factory=dict)
    columns: dict[str, Values] = field(default_factory=dict)
    cells: dict[str, dict[str, Values]] = field(default_factory=dict)  # by column, then row
    against: list[str] = field(default_factory=list)  # rows that a report compares the others with

    def cell(self, row: str, column: str) -> Values:
        own = self.cells.get(column, {}).get(row, {})
        return merge(self.settings, self.rows[row], self.columns[column], own)


def names() -> list[str]:
    """The shipped presets, table 2 before table 10. Files starting with _ are only included."""
    found = [path.stem for path in FOLDER.glob("[!_]*.toml")]
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(3), name))


def load(name: str, folder: Path = Path(), parents: tuple[Path, ...] = ()) -> Preset:
    """A shipped preset by its name, or a .toml file by its path from `folder`."""
    path = FOLDER / f"{name}.toml"
    if name.lower().endswith(".toml"):
        path = (folder / Path(name).expanduser()).resolve()
    elif not path.is_file():
        require_known(name, names(), "preset")
    try:
        if path in parents:
            raise ValueError("it includes itself")
        return parse(tomllib.loads(path.read_text(encoding="utf-8-sig")), path, parents)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse(data: Values, path: Path, parents: tuple[Path, ...]) -> Preset:
    for key, value in data.items():
        require_known(key, list(KEYS), "key")
        require_type(key, value, KEYS[key])
    shared = load(data["include"], path.parent, (*parents, path)) if "include" in data else None
    shared = shared or Preset("")

    def layers(where: str, tables: Any) -> dict[str, Values]:
        require_type(where, tables, dict)
        return {name: layer(f"{where}.{name}", t, path.parent) for name, t in tables.items()}

    def unpublished(tables: dict[str, Values]) -> dict[str, Values]:
        """A published figure belongs to one experiment, so it is never inherited."""
        return {name: without(table, *PUBLISHED) for name, table in tables.items()}

    known = unpublished(shared.rows)
    rows = layers("rows", data.get("rows", {}))
    columns = layers("columns", data.get("columns", {})) or unpublished(shared.columns) or {"": {}}
    cells = {name: layers(f"cells.{name}", table) for name, table in data.get("cells", {}).items()}
    points = layers("grid", grid(data.get("grid", {})))
    preset = Preset(
        name=path.stem,
        title=data.get("title", ""),
        notes=data.get("notes", []) + shared.notes,
        metric=data.get("metric", shared.metric),
        seeds=data.get("seeds", shared.seeds),
        settings=merge(
            without(shared.settings, *PUBLISHED),
            layer("settings", data.get("settings", {}), path.parent),
        ),
        against=data.get("against", []),
        rows={name: merge(known.get(name, {}), row) for name, row in rows.items()} or known,
        columns={
            join(name, point): merge(columns[name], points[point])
            for name, point in product(columns, points)
        },
    )
    require_known(preset.metric, ["accuracy", "error"], "metric")
    if not preset.rows or not preset.seeds:
        raise ValueError("a preset needs at least one entry under [rows] and one seed")
    for seed in preset.seeds:
        Settings(seed=seed)
    for text in preset.notes + preset.against:
        require_type("each of notes and against", text, str)
    require_all(preset.against, preset.rows, "row")
    require_all(cells, columns | preset.columns, "column")
    require_all((row for column in cells.values() for row in column), preset.rows, "row")
    for name, point in product(columns, points):
        column, inherited = join(name, point), unpublished(shared.cells.get(name, {}))
        tables = inherited, cells.get(name, {}), cells.get(column, {})
        preset.cells[column] = {r: merge(*(t.get(r, {}) for t in tables)) for r in preset.rows}
    return preset


def layer(where: str, table: Any, folder: Path) -> Values:
    """One table of run flags and remarks, checked, with its paths made absolute."""
    require_type(where, table, dict)
    try:
        for key, value in table.items():
            require_known(key, [*DEFAULTS, *REMARKS], "key")
            if key in REMARKS:
                require_type(key, value, REMARKS[key])
        for figure in table.get("paper_domains", []):
            require_type("each of paper_domains", figure, float)
        for name in Settings.from_dict(without(table, *REMARKS)).corruption:
            require_type("each corruption", name, str)
        if "seed" in table:
            raise ValueError("list the seeds at the top of the file, as in seeds = [0, 1]")
        return locate(table, folder) | {"set": flatten(table.get("set", {}))}
    except ValueError as error:
        raise ValueError(f"in {where}: {error}") from None


def grid(axes: Values) -> dict[str, Values]:
    """Every combination of the axes' values, by a name such as "lr=0.01, top_k=5"."""
    axes = flatten(axes)
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise ValueError(f"grid.{key} must be a list of values, not {values!r}")
    points = {}
    for values in product(*axes.values()):
        pairs = dict(zip(axes, values, strict=True))
        keywords = {k.removeprefix("set."): v for k, v in pairs.items() if k.startswith("set.")}
        flags = {k: v for k, v in pairs.items() if not k.startswith("set.")}
        points[describe(pairs)] = flags | {"set": keywords}
    return points


def merge(*layers: Values) -> Values:
    """Later layers win. Their `set` tables add up, and `delay` and `fps` replace each other."""
    merged: Values = {"set": {}}
    for values in layers:
        if "delay" in values or "fps" in values:
            merged = without(merged, "delay", "fps", "inferred")
        merged |= values | {"set": merged["set"] | values.get("set", {})}
    return merged


def locate(values: Values, folder: Path) -> Values:
    """With every path made absolute, from `folder`. Those under `ROOT` wait for `anchor`."""
    found, values = dict(values), without(values, *rooted(values))
    for key in values.keys() & {*FILES, *FOLDERS}:
        if (key, values[key]) != ("subset", ROBUSTBENCH):
            found[key] = str((folder / Path(values[key]).expanduser()).resolve())
    for key, spec in python_files(values).items():
        found[key] = str(spec._replace(path=(folder / spec.path).resolve()))
    return found


def rooted(values: Values) -> list[str]:
    return [key for key, value in values.items() if str(value).startswith(ROOT)]


def anchor(values: Values, root: str | None) -> Values:
    """With `root` in the place of `ROOT`."""
    paths = {key: values[key] for key in rooted(values)}
    if paths and not root:
        raise ValueError(f"give --data-root, for {', '.join(paths.values())}")
    return values | locate({k: v.replace(ROOT, root, 1) for k, v in paths.items()}, Path())


def python_files(values: Values) -> dict[str, userfiles.Spec]:
    """The settings that are given as FILE.py:NAME."""
    specs = {key: userfiles.split(values.get(key)) for key in ("method", "base", "ref")}
    return {key: spec for key, spec in specs.items() if spec}


def require_all(names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            require_known(name, list(filter(None, known)), what)


def require_type(what: str, value: Any, kind: type) -> None:
    is_number = type(value) in (int, float) and math.isfinite(value)
    if not (is_number if kind is float else type(value) is kind):
        wanted = {dict: "table", float: "number"}.get(kind, kind.__name__)
        raise ValueError(f"{what} must be of type {wanted}, not {value!r}")
