"""What a run reads besides its flags: images, weights and the user's code, each with a digest."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from tqdm import tqdm

from .. import data, digests, models, userfiles
from ..run import resolve
from ..run.cache import Cache
from ..values import Values
from .preset import python_files
from .runs import Run

Inputs = dict[str, str]  # digests, by absolute path or by `weights_name`
WEIGHTS = "the weights of "
SETTLED = 2  # seconds. A younger file could change again and keep its time stamp


def attach(runs: list[Run]) -> list[Run]:
    """The runs, with the digests of their inputs as those are now."""
    of_each_path, of_each_file = cache(of_path), cache(of_own_file)
    attached = []
    for run in runs:
        flags, found = vars(run.settings), dict(run.entry["inputs"])
        for role, spec in python_files(flags).items():
            found |= of_each_file(spec, role != "method", flags.get(f"{role}_weights"))
        found |= {str(path): of_each_path(path) for path in resolve.image_paths(run.settings)}
        attached.append(replace(run, entry=run.entry | {"inputs": found}))
    return attached


def require_unchanged(run: Run, result: Values | None = None) -> None:
    """Or a result would be filed under inputs that it did not have."""
    expected, flags = run.entry["inputs"], vars(run.settings)
    found = {name: of_path(Path(name)) for name in expected if not name.startswith(WEIGHTS)}
    for role, digest in result["settings"]["weight_digests"].items() if result else ():
        if spec := userfiles.split(flags[role]):
            found[weights_name(spec, flags[f"{role}_weights"])] = digest
    for name, digest in found.items():
        if digest != expected[name]:
            or_else = ", or are new at each call" if name.startswith(WEIGHTS) else ""
            raise ValueError(f"{name} changed after the sweep began{or_else}")


def weights_name(spec: userfiles.Spec, weights: str | None) -> str:
    return f"{WEIGHTS}{spec}" + (f" from {weights}" if weights else "")


def of_own_file(spec: userfiles.Spec, is_network: bool, weights: str | None) -> Inputs:
    """In a new process, so that what one file imports is not taken for another's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(survey, spec, is_network, weights).result()


def survey(spec: userfiles.Spec, is_network: bool, weights: str | None) -> Inputs:
    """Run the file and build its network. Only that tells which modules and weights it loads."""
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    userfiles.forget()
    spec.load()
    found = {}
    if is_network:
        network = models.find(str(spec), weights).load()
        found[weights_name(spec, weights)] = digests.of_weights(network)
    return found | {str(file): digests.of_file(file) for file in spec.code()}


def of_path(path: Path) -> str:
    """Of a file, or of a folder's images and their names. None is decoded.

    The files are read again only when a name, a size or a time stamp has changed.
    """
    names = list(data.walk(path)) if path.is_dir() else [""]
    files = [os.path.join(path, name) for name in names] if path.is_dir() else [str(path)]
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)]

    def read() -> bytes:
        if not path.is_dir():
            return digests.of_file(path).encode()
        shown = tqdm(files, f"reading {path}", unit="file", leave=False, delay=1)
        contents = [digests.of_file(file) for file in shown]
        return f"sha256:{digests.of_text(repr([names, contents]))}".encode()

    store = Cache()
    last_change = max((changed for _, _, changed in stamps), default=0) / 1e9
    if time.time() - last_change < SETTLED or not store.reserve(1, 0):
        return read().decode()
    return store.fetch(read, repr([str(path), names, stamps]).encode()).decode()
