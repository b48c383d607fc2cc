"""Doing a sweep's runs, and the files that they leave. A job is the cells that share one run."""

import gc
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import results
from ..settings import FOLDERS
from ..values import Values
from . import runs, slurm
from .preset import ROBUSTBENCH, python_files
from .runs import Run, needs_weights
from .saved import holds

Outcomes = Iterator[tuple[Run, str | None]]  # each run as it ends, and what went wrong
ROBUSTBENCH_URL = (
    "https://raw.githubusercontent.com/RobustBench/robustbench/master/"
    "robustbench/helper_files/imagenet_test_image_ids.txt"
)


def check(runs: list[Run], run_files: bool) -> None:
    """Find now what would stop a run hours from now. To check a user's file is to run it."""
    from ..run import resolve

    for run in runs:
        settings, flags, lacks = run.settings, vars(run.settings), None
        specs = python_files(flags)
        for spec in specs.values() if run_files else ():
            spec.load()
        known = run_files or "method" not in specs
        if known and resolve.method(settings).needs_source and not settings.source_images:
            lacks = "--source-images"
        if needs_weights(flags) and not settings.base_weights:
            lacks = "--base-weights"
        if settings.dataset != "demo" and not settings.data_root:
            raise ValueError(f"give --data-root, the folder that holds {settings.dataset}")
        if lacks:
            raise ValueError(f"{run.label} needs {lacks}; or leave it out by --rows or --columns")
        for folder in filter(None, map(flags.get, FOLDERS)):
            if not Path(folder).is_dir():
                raise ValueError(f"{folder} is not a folder")


def with_image_list(pending: list[list[Run]]) -> list[list[Run]]:
    """With RobustBench's list fetched, for the runs that name it."""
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
                if not holds(out / run.file, run) and not failure(run, out):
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
        lost = None if holds(out / run.file, run) else f"its job ended early (see {log})"
        yield run, failure(run, out) or lost


def attempt(cells: list[Run], out: Path, progress: bool = True) -> None:
    """Do one run and save it for each of its cells, or else log what went wrong."""
    from .. import machine
    from ..run import evaluate
    from .inputs import require_unchanged

    def keep(result: Values) -> None:
        if result["complete"]:
            require_unchanged(cells[0], result)
        save(result, cells, out)

    machine.keep_freed_memory()
    try:
        require_unchanged(cells[0])
        evaluate.run(cells[0].settings, save=keep, progress=progress)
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
