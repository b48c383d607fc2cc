"""A user's own Python file, named on the command line as FILE.py:NAME."""

import hashlib
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

SPEC = re.compile(r"(.+\.py)(?::(\w*))?(\+\w*)?", re.I | re.S)
OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # CUDA; the CPU
LOADED: set[str] = set()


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

    def module(self) -> Any:
        """Runs the file, once for each content."""
        return execute(self.path.resolve(), self.source())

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
        if folder not in sys.path:  # last, for its later imports: it must not hide ours
            sys.path.append(folder)
    return module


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
