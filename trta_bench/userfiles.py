"""A user's own Python file, named on the command line as FILE.py:NAME."""

import ast
import hashlib
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

SPEC = re.compile(r"(.+\.py)(?::(\w*))?(\+\w*)?", re.I | re.S)
OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # CUDA; the CPU
OURS = Path(__file__).resolve().parent
LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
SHIPPED = (  # our top-level files
    "tent", "eta", "sar", "come", "cema", "augr", "lpr_fim", "lens", "steady", "data",
    "trta_runner", "trta_guard",
)  # fmt: skip
LOADED: set[str] = set()
FOLDERS: list[Path] = []  # of those files, the one used last first


class Spec(NamedTuple):
    path: Path
    name: str
    plugin: str = ""  # "+augr", for a method

    def __str__(self) -> str:
        return f"{self.path}:{self.name}{self.plugin}"

    def source(self) -> bytes:
        if not self.path.is_file():
            raise ValueError(f"{self.path.absolute()} is not a file: check the path in {self}")
        return self.path.read_bytes()

    def digest(self) -> str:
        """Of this file alone: not of what it imports or reads."""
        return "sha256:" + hashlib.sha256(self.source()).hexdigest()

    def imports(self) -> list[Path]:
        """The user's modules that this file imports, directly or not. Found without running it."""
        start = self.path.resolve()
        roots = [start.parent, *map(Path, sys.path)]
        roots = [root.resolve() for root in roots if root not in FOLDERS or root == start.parent]
        found = [start]
        for file in found:
            found += sorted(set(filter(is_users, imported(file, roots))) - set(found))
        return sorted(found[1:])

    def module(self) -> Any:
        """Runs the file, once for each content."""
        path, source = self.path.resolve(), self.source()
        prefer(path.parent)
        return execute(path, source)

    def load(self) -> Any:
        module = self.module()
        if not callable(found := getattr(module, self.name, None)):
            own = vars(module).items()
            names = [k for k, v in own if getattr(v, "__module__", None) == module.__name__]
            raise ValueError(
                f"{self.path} has no function or class {self.name!r}:"
                f" it defines {', '.join(names) or 'none'}"
            )
        return found


def split(text: str | None) -> Spec | None:
    """FILE.py:NAME[+PLUGIN] in its parts, or None for any other name. Reads nothing."""
    if not (match := SPEC.fullmatch(text or "")):
        return None
    if not match[2]:
        raise ValueError(f"name the function or class to use, as in {match[1]}:NAME")
    return Spec(Path(match[1]).expanduser(), match[2], match[3] or "")


@cache
def execute(path: Path, source: bytes) -> ModuleType:
    """From the source, since Python's bytecode cache can miss an edit made within a second."""
    module = ModuleType("trta_user_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    LOADED.add(str(path))
    sys.path.insert(0, folder := str(path.parent))  # as for a script
    try:
        with blame():
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(folder)
    return module


def prefer(folder: Path) -> None:
    """Have imports find this folder's modules, and not their namesakes beside an earlier file."""
    if FOLDERS[:1] == [folder] and str(folder) in sys.path:
        return
    others = [other for other in FOLDERS if other != folder]
    FOLDERS[:] = [folder, *others]
    if str(folder) not in sys.path:  # last, as it must not hide ours
        sys.path.append(str(folder))
    for other in others:
        if str(other) in sys.path:
            sys.path.remove(str(other))
            sys.path.append(str(other))
    hidden = set()  # whole packages, by their top names
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        places = [file.relative_to(other) for other in others if file.is_relative_to(other)]
        has_twin = any((folder / place).is_file() and folder / place != file for place in places)
        if has_twin and is_users(file) and not name.startswith(("__main__", "trta_user_")):
            hidden.add(name.partition(".")[0])
    for name in list(sys.modules):
        if name.partition(".")[0] in hidden:
            del sys.modules[name]
    if hidden:
        execute.cache_clear()


def imported(file: Path, roots: list[Path]) -> Iterator[Path]:
    """The files that one file's import statements name, wherever in it those stand."""
    tree = ast.Module([], [])
    with suppress(SyntaxError, ValueError):  # running it will say where
        tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None)
            places = file.parents[level - 1 : level] if level else roots
            for alias in node.names:
                parts = [*(package.split(".") if package else []), *alias.name.split(".")]
                yield from next(filter(None, (along(place, parts) for place in places)), [])


def along(root: Path, parts: list[str]) -> list[Path]:
    """The files that importing a dotted name from this folder would run."""
    stems = [root.joinpath(*parts[: n + 1]) for n in range(len(parts))]
    files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
    return [file for file in files if file.is_file()]


def is_users(file: Path) -> bool:
    """Whether a module is neither a library's nor in this package."""
    shipped = file.parent == OURS.parent and file.stem in SHIPPED
    return not shipped and not any(file.is_relative_to(folder) for folder in [OURS, *LIBRARIES])


@contextmanager
def blame() -> Iterator[None]:
    """Turn an error that came through a user's file into one line that points there."""
    try:
        yield
    except (Exception, SystemExit) as error:
        places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError):
            places.append((str(error.filename), error.lineno))
        places = [place for place in places if place[0] in LOADED]
        if not places or OUT_OF_MEMORY.search(str(error)):
            raise
        cause = " ".join(str(error.msg if isinstance(error, SyntaxError) else error).split())
        file, line = places[-1]
        raise ValueError(f"{file}, line {line}: {type(error).__name__}: {cause}") from error
