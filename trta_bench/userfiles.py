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
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
SHIPPED = (  # our top-level files
    "tent", "eta", "sar", "come", "cema", "augr", "lpr_fim", "lens", "steady", "data",
    "trta_runner", "trta_guard",
)  # fmt: skip
LOADED: set[str] = set()
EARLIER_MODULES: set[str] = set()  # as they were when the first of those files ran
EARLIER_PATH: list[str] = []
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
        """Of this file alone. `code` lists what it imports."""
        return "sha256:" + hashlib.sha256(self.source()).hexdigest()

    def code(self) -> list[Path]:
        """This file, the user's modules that have run, and all that those may import later."""
        start = self.path.resolve()
        found = [start, *sorted(set(users_modules().values()))]
        roots = [start.parent, *(Path(entry).resolve() for entry in sys.path)]
        for file in found:
            found += sorted(set(filter(is_users, imported(file, roots))) - set(found))
        return found

    def module(self) -> Any:
        """Runs the file, once for each content."""
        path, source = self.path.resolve(), self.source()
        if not EARLIER_MODULES:
            EARLIER_MODULES.update(sys.modules)
            EARLIER_PATH[:] = sys.path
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
    for name, file in users_modules().items():
        places = [file.relative_to(other) for other in others if file.is_relative_to(other)]
        if any((folder / place).is_file() and folder / place != file for place in places):
            hidden.add(name.partition(".")[0])
    for name in list(sys.modules):
        if name.partition(".")[0] in hidden:
            del sys.modules[name]
    if hidden:
        execute.cache_clear()


def forget() -> None:
    """As if no user's file had run, so that each is read afresh with what it imports."""
    if EARLIER_MODULES:
        for name in users_modules():
            del sys.modules[name]
        sys.path[:] = EARLIER_PATH
    for notes in (EARLIER_MODULES, FOLDERS):
        notes.clear()
    execute.cache_clear()


def users_modules() -> dict[str, Path]:
    """The modules that users' files have imported, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name not in EARLIER_MODULES and not name.startswith("trta_user_"):
            file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            if file.suffix == ".py" and is_users(file) and file.is_file():
                found[name] = file.resolve()
    return found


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
    if {"site-packages", "dist-packages"} & set(file.parts):
        return False
    file = file.resolve()
    shipped = file.parent == OURS.parent and file.stem in SHIPPED
    return not (shipped or file.is_relative_to(OURS) or file.is_relative_to(STANDARD_LIBRARY))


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
