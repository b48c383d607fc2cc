"""From a preset and the user's flags to a list of runs, each with a fingerprint of its settings."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from ..settings import Settings, require_known
from ..values import slug
from .preset import (
    FILES,
    PUBLISHED,
    REMARKS,
    ROBUSTBENCH,
    Preset,
    Values,
    flatten,
    locate,
    merge,
    without,
)

ROBUSTBENCH_MD5 = "8de8bbba2cf05cb54190e49247375985"
LOCAL = ("data_root", "source_images", "device", "workers")  # where a run happens, not what it is
SOURCE = {"method": "source"}
NOTED = (*PUBLISHED, "full_images")
ADAPTING = ("set", "lr", "ref_lr", "ref", "ref_weights", "ref_mode", "delay", "inferred")


@dataclass(frozen=True)
class Run:
    settings: Settings
    entry: Values  # saved in the result under "sweep", so that a folder describes itself

    @property
    def key(self) -> str:
        return digest(json.dumps(self.entry["request"], sort_keys=True, allow_nan=False))

    @property
    def label(self) -> str:
        parts = self.entry["row"], self.entry["column"], f"seed {self.settings.seed}"
        return " / ".join(filter(None, parts))

    @property
    def file(self) -> str:
        """Other settings get another name, so that no sweep overwrites an earlier one's result."""
        place = [self.entry["preset"], self.label, self.key]
        return f"{slug(self.label)}-{digest(json.dumps(place))[:10]}.json"


def expand(
    preset: Preset,
    given: Values,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    seeds: Sequence[int] = (),
) -> list[Run]:
    """The runs of the chosen rows, columns and seeds (default: all), with `given` flags applied."""
    given = locate(given, Path())
    seeds = [*seeds, *([given.pop("seed")] if "seed" in given else [])] or preset.seeds
    cells = select(preset, rows, columns, given.pop("method", None))
    check_overrides(preset, cells, given)
    md5 = cache(file_md5)
    overrides = {place: aim(given, preset, cell) for place, cell in cells.items()}
    for key, value in given.get("set", {}).items():
        if not any(key in applied["set"] for applied in overrides.values()):
            adapting = [cell for cell in cells.values() if cell.get("method") != "source"]
            validate(merge((adapting or [*cells.values()])[0], {"set": {key: value}}))

    def request(values: Values) -> Values:
        settings = without(asdict(Settings.from_dict(without(values, *REMARKS))), "workers")
        later = list(settings)[list(settings).index("image_size") :]  # than the first release
        settings = without(settings, *(k for k in later if settings[k] == getattr(Settings(), k)))
        return flatten(settings | {key: md5(settings[key]) for key in FILES if settings[key]})

    runs = []
    for seed in dict.fromkeys(seeds):  # outermost, so that an unfinished sweep has a whole table
        for (row, column), cell in cells.items():
            own = finish(cell | {"seed": seed})
            values = finish(merge(cell, overrides[row, column], {"seed": seed}))
            try:
                settings = validate(values)
            except ValueError as error:
                raise ValueError(f"{preset.name}, row {row!r}: {error}") from None
            asked = request(values)
            # Files of the preset that a flag replaces need not exist.
            planned = request(without(own, *(k for k in FILES if own.get(k) != ROBUSTBENCH)))
            planned |= {k: asked[k] for k in FILES if own.get(k) == values.get(k)}
            expected = ("base_weights",) if needs_weights(own) else ()
            shown = flatten(values | {k: Path(values[k]).name for k in FILES if values.get(k)})
            changed = {
                key: shown.get(key)
                for key in without(asked, *LOCAL, *expected)
                if key not in planned or asked[key] != planned[key]
            }
            entry = {
                "preset": preset.name,
                "title": preset.title,
                "notes": preset.notes,
                "metric": preset.metric,
                "row": row,
                "column": column,
                "position": [list(preset.rows).index(row), list(preset.columns).index(column)],
                "request": asked,
                "changed": changed,
                "inferred": values.get("inferred", False),
                "published": {} if changed else {k: cell[k] for k in NOTED if k in cell},
            }
            runs.append(Run(settings, entry))
    return runs


def select(
    preset: Preset, rows: Sequence[str], columns: Sequence[str], method: str | None
) -> dict[tuple[str, str], Values]:
    for row in rows:
        require_known(row, list(preset.rows), "row")
    for column in columns:
        require_known(column, list(filter(None, preset.columns)), "column")
    cells = {
        (row, column): {"method": Settings().method}
        | cell
        | (SOURCE if cell.get("reference_alone") else {})
        for column in columns or preset.columns
        for row in rows or preset.rows
        if not (cell := preset.cell(row, column)).get("skip")
    }
    if not cells:
        raise ValueError(f"{preset.name} skips every one of these cells")
    if method:  # replacing each row's method would leave the rows' names wrong
        require_known(method, sorted({c["method"] for c in cells.values()}), "method of a row")
    return {place: cell for place, cell in cells.items() if method in (None, cell["method"])}


def check_overrides(preset: Preset, cells: dict[tuple[str, str], Values], given: Values) -> None:
    """Refuse flags that cannot be meant for all of these cells."""

    def flat(values: Values) -> Values:
        return {key.replace("set.augr.", "set."): v for key, v in flatten(values).items()}

    def distinct(flags: Values) -> int:
        columns = [merge(preset.settings, preset.columns[column], flags) for _, column in cells]
        return len({repr(sorted(flat(without(c, *REMARKS)).items())) for c in columns})

    if distinct(given) < distinct({}):
        raise ValueError("these flags would make some columns alike: choose one with --columns")
    bases = {cell.get("base") for cell in cells.values() if not cell.get("reference_alone")}
    if "base_weights" in given and "base" not in given and len(bases) > 1 and not has_cifar(preset):
        raise ValueError("--base-weights fits one model: choose it with --rows or --columns")


def aim(given: Values, preset: Preset, cell: Values) -> Values:
    """The part of the user's flags that is meant for this cell."""
    if "base" not in given and has_cifar(preset) and not needs_weights(cell):
        given = without(given, "base_weights")
    if (cell | given).get("dataset") == "cifar100-c":
        given = without(given, "subset")
    keywords = {}
    for key, value in given.get("set", {}).items():
        try:
            validate(merge(cell, {"set": {key: value}}))
        except ValueError:  # another row's keyword; `expand` refuses one that no row takes
            continue
        keywords[key] = value
    return given | {"set": keywords}


def finish(values: Values) -> Values:
    """Drop what a run ignores, so that one unadapted run serves every column of a grid."""
    if values.get("dataset") == "cifar100-c" and values.get("subset") == ROBUSTBENCH:
        values = without(values, "subset")
    if values.get("reference_alone"):
        reference = values.get("ref", Settings().ref)
        values = values | {"base": reference, "base_weights": values.get("ref_weights")}
    return without(values, *ADAPTING, "adapt_batch") if values["method"] == "source" else values


def validate(values: Values) -> Settings:
    from .. import methods, models

    settings = Settings.from_dict(without(values, *REMARKS))
    methods.check(settings)
    for name in filter(None, [settings.base, settings.ref]):
        models.config(name)
    return settings


def needs_weights(values: Values) -> bool:
    """Whether the model is CIFAR's, whose published weights only the user can fetch."""
    default = "resnext29" if values.get("dataset") == "cifar100-c" else None
    return (values.get("base") or default) == "resnext29"


def has_cifar(preset: Preset) -> bool:
    return any(needs_weights(preset.cell(r, c)) for r in preset.rows for c in preset.columns)


def file_md5(path: str) -> str:
    if path == ROBUSTBENCH:
        return f"md5:{ROBUSTBENCH_MD5}"
    with open(path, "rb") as file:
        return "md5:" + hashlib.file_digest(file, "md5").hexdigest()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
