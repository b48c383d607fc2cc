"""What only experiments need. Each command is a folder: run, sweep, report and speed."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Released modules, by the folder that holds them now.
MOVED = {
    "models": "checkpoints resnext",
    "run": "corruptions demo evaluate experiment metrics",
    "sweep": "preset runs slurm",
    "report": "plots summary tables",
    "speed": "timing",
}
ALIASES = {old: f"{folder}.{old}" for folder, names in MOVED.items() for old in names.split()}


class Aliases:
    """Answers an import of an old path with the module itself, and imports nothing before that."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == __name__ and old in ALIASES else None

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary empty module will do, until `exec_module` replaces it."""

    def exec_module(self, module: ModuleType) -> None:
        new = ALIASES[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = import_module(f".{new}", __name__)


sys.meta_path.insert(0, Aliases())  # first, so that files left by an older install never win
