"""Doing a sweep's runs, and the files that they leave. A job is the cells that share one run."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import results
from ..values import Values
from . import runs, slurm
from .preset import FOLDERS, ROBUSTBENCH, python_files
from .runs import Run

Outcomes = Iterator[tuple[Run, str | None]]  # each run as it ends, and what went wrong
ROBUSTBENCH_URL = (
    "https://raw.githubusercontent.com/RobustBench/robustbench/master/"
    "robustbench/helper_files/imagenet_test_image_ids.txt"
)


def fingerprint(path: Path) -> str | None:
    """Of the settings that a sweep asked for, if the file holds their complete result."""
    with suppress(ValueError, OSError, KeyError, TypeError):  # `trta report` names such files
        result = results.read(path)
        if result["complete"] is True:
            return runs.fingerprint(result["sweep"]["request"])
    return None


def prepare(pending: list[list[Run]]) -> list[list[Run]]:
    """Find now what would stop a run hours from now, and fetch RobustBench's list if needed."""
    from ..run import resolve

    for run, *_ in pending:
        settings, flags, lacks = run.settings, vars(run.settings), None
        for spec in python_files(flags).values():
            spec.load()
            runs.validate(flags)
        if resolve.method(settings).needs_source and not settings.source_images:
            lacks = "--source-images"
        if runs.needs_weights(flags) and not settings.base_weights:
            lacks = "--base-weights"
        if settings.dataset != "demo" and not settings.data_root:
            raise ValueError(f"give --data-root, the folder that holds {settings.dataset}")
        if lacks:
            raise ValueError(f"{run.label} needs {lacks}; or leave it out by --rows or --columns")
        for folder in filter(None, map(flags.get, FOLDERS)):
            if not Path(folder).is_dir():
                raise ValueError(f"{folder} is not a folder")
    if all(run.settings.subset != ROBUSTBENCH for run, *_ in pending):
        return pending
    subset = robustbench_list()
    return [
        [replace(run, settings=replace(run.settings, subset=subset)), *others]
        if run.settings.subset == ROBUSTBENCH
        else [run, *others]
        for run, *others in pending
    ]


def robustbench_list() -> str:
    import torch
    from torchvision.datasets.utils import download_url

    path = Path(torch.hub.get_dir(), "trta", "imagenet_test_image_ids.txt")
    try:
        download_url(ROBUSTBENCH_URL, path.parent, path.name, runs.ROBUSTBENCH_MD5)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"cannot fetch {ROBUSTBENCH_URL} with md5 {runs.ROBUSTBENCH_MD5} ({error}):"
            " give a copy with --subset"
        ) from None
    return str(path)


def run_here(pending: list[list[Run]], out: Path) -> Outcomes:
    """A run that another worker has is put off to the end, and done then if that worker died."""
    from filelock import FileLock, Timeout

    queue = [(number, cells, False) for number, cells in enumerate(pending, 1)]
    for number, cells, waits in queue:
        run, place = cells[0], f"[{number}/{len(pending)}] {cells[0].label}"
        try:
            with FileLock(out / ".locks" / f"{run.file}.lock").acquire(blocking=waits):
                if fingerprint(out / run.file) != run.key and not failure(run, out):
                    print(place, flush=True)
                    attempt(cells, out)
                    gc.collect()  # models refer to themselves, and would outlive their run
        except Timeout:
            print(f"{place}: another worker has it", flush=True)
            queue.append((number, cells, True))
        else:
            yield run, failure(run, out)


def run_on_slurm(pending: list[list[Run]], out: Path, name: str, options: Values) -> Outcomes:
    calls = [partial(attempt, cells, out, progress=False) for cells in pending]
    for number, (index, log) in enumerate(slurm.run(calls, name, out / "slurm", options), 1):
        run = pending[index][0]
        print(f"[{number}/{len(pending)}] {run.label}", flush=True)
        lost = None if fingerprint(out / run.file) else f"its job ended early (see {log})"
        yield run, failure(run, out) or lost


def attempt(cells: list[Run], out: Path, progress: bool = True) -> None:
    """Do one run and save it for each of its cells, or else log what went wrong."""
    from .. import machine
    from ..run import evaluate

    machine.keep_freed_memory()
    try:
        settings, asked = cells[0].settings, cells[0].entry["request"]
        for key, value in runs.request(vars(settings), runs.file_md5).items():
            if value != asked[key]:  # its result would be filed under the old contents
                raise ValueError(f"{getattr(settings, key)} has changed since the sweep began")
        evaluate.run(settings, save=lambda r: save(r, cells, out), progress=progress)
    except Exception as error:
        with results.replacing(failure_log(cells[0], out)) as file:
            file.write(f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")


def failure_log(run: Run, out: Path) -> Path:
    return (out / run.file).with_suffix(".failed")


def failure(run: Run, out: Path) -> str | None:
    log = failure_log(run, out)
    return f"{log.read_text('utf-8').splitlines()[0]} (see {log})" if log.exists() else None


def save(result: Values, cells: list[Run], out: Path) -> None:
    for run in cells:
        results.write(out / run.file, result | {"sweep": run.entry})
