"""Tables of settings as presets and results hold them, and their names in labels and files."""

import re
from typing import Any

from .settings import Settings

Values = dict[str, Any]

DEFAULTS = vars(Settings())
ADAPTING = (  # what an unadapted run ignores
    "set", "lr", "ref_lr", "ref", "ref_weights", "ref_mode", "delay", "adapt_batch", "guard",
    "timed",
)  # fmt: skip


def essential(flags: Values) -> Values:
    """The settings that identify a run, flat. One that `flags` lacks has its default."""
    values = {key: flags.get(key, default) for key, default in DEFAULTS.items()}
    return flatten(without(values, "workers"))


def join(*names: str) -> str:
    return ", ".join(filter(None, names))


def describe(values: Values) -> str:
    """Settings as a short label."""
    shown = {k: " ".join(map(str, v)) if isinstance(v, list) else v for k, v in values.items()}
    return ", ".join(f"{key.removeprefix('set.')}={value}" for key, value in shown.items())


def flatten(table: Values, prefix: str = "") -> Values:
    """Dotted keys for nested tables: TOML reads an unquoted augr.top_k as one."""
    flat: Values = {}
    for key, value in table.items():
        inner = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if inner else {prefix + key: value}
    return flat


def without(values: Values, *keys: str) -> Values:
    return {key: value for key, value in values.items() if key not in keys}


def slug(text: str) -> str:
    """Text as part of a file's name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:80] or "untitled"
