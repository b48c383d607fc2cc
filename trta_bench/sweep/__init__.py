"""Run every experiment of a preset, here or on Slurm, and skip those that are already done."""

import argparse
import gc
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from .. import results
from ..settings import Settings, add_flags, assignment, given_flags, option
from . import preset, slurm
from .preset import ROBUSTBENCH, Values
from .runs import ROBUSTBENCH_MD5, Run, digest, expand, needs_weights

Outcomes = Iterator[tuple[Run, str | None]]  # each run as it ends, and what went wrong
ROBUSTBENCH_URL = (
    "https://raw.githubusercontent.com/RobustBench/robustbench/master/"
    "robustbench/helper_files/imagenet_test_image_ids.txt"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("preset", nargs="?", help="a name from --list, or your own .toml file")
    add("--out", type=Path, metavar="DIR", help="the folder for the results")
    add("--list", action="store_true", help="name the presets")
    add("--dry-run", action="store_true", help="list the runs and start none")
    add("--rows", nargs="+", action="extend", default=[], metavar="NAME", help="only these rows")
    add("--columns", nargs="+", action="extend", default=[], metavar="NAME", help="likewise")
    add("--seeds", nargs="+", action="extend", default=[], type=int, metavar="N", help="instead")
    add(
        "--slurm",
        nargs="*",
        action="extend",
        type=assignment,
        metavar="NAME=VALUE",
        help="run on Slurm, with sbatch options such as partition=gpu gres=gpu:1 time=600",
    )
    add_flags(parser)


def main(args: argparse.Namespace) -> int:
    if args.list:
        for name in preset.names():
            print(f"{name:24}{preset.load(name).title}")
        return 0
    if not args.preset or not (args.out or args.dry_run):
        raise ValueError("give a preset and a folder: trta sweep PRESET --out DIR (see --list)")
    chosen = preset.load(args.preset)
    runs = expand(chosen, given_flags(args), args.rows, args.columns, args.seeds)
    out = args.out and args.out.expanduser().resolve()
    job_name = f"trta-{digest(f'{out} {chosen.name}')[:8]}"
    if args.slurm is not None and not args.dry_run:
        slurm.require_idle(job_name)
    done = {fingerprint(path): path for path in out.glob("*.json")} if out else {}
    twins: dict[str, list[Run]] = {}  # cells with equal settings share one run
    for run in runs:
        twins.setdefault(run.key, []).append(run)
    pending = [cells for key, cells in twins.items() if key not in done]
    print(f"{chosen.name}: {len(twins)} runs, {len(twins) - len(pending)} done", flush=True)
    if args.dry_run:
        for run in runs:
            print(f"{'done' if run.key in done else 'to do':7}{run.label}: {flags(run.settings)}")
        return 0

    pending = prepare(pending)
    out.mkdir(parents=True, exist_ok=True)
    for key in twins.keys() & done.keys():
        save(results.read(done[key]), twins[key], out)
    for run in runs:
        failure_log(run, out).unlink(missing_ok=True)
    failed = 0
    outcomes = run_here(pending, out)
    if args.slurm is not None and pending:
        outcomes = run_on_slurm(pending, out, job_name, dict(args.slurm))
    for run, error in outcomes:
        if error:
            failed += 1
            print(f"{run.label} failed: {error}", file=sys.stderr, flush=True)
    if failed:
        print(f"{failed} of {len(twins)} runs failed; the same command tries those again")
    print(f"For tables and plots: trta report {shlex.quote(str(args.out))}")
    return int(failed > 0)


def fingerprint(path: Path) -> str | None:
    """Of the settings that a sweep asked for, if the file holds their complete result."""
    with suppress(ValueError, OSError, KeyError, TypeError):  # `trta report` names such files
        result = results.read(path)
        if result["complete"] is True:
            return Run(Settings(), result["sweep"]).key
    return None


def prepare(pending: list[list[Run]]) -> list[list[Run]]:
    """Find now what would stop a run hours from now, and fetch RobustBench's list if needed."""
    for run, *_ in pending:
        settings, lacks = run.settings, None
        if settings.method.partition("+")[0] in ("rmt", "foa") and not settings.source_images:
            lacks = "--source-images"
        if needs_weights(asdict(settings)) and not settings.base_weights:
            lacks = "--base-weights"
        if settings.dataset != "demo" and not settings.data_root:
            raise ValueError(f"give --data-root, the folder that holds {settings.dataset}")
        if lacks:
            raise ValueError(f"{run.label} needs {lacks}; or leave it out by --rows or --columns")
        for folder in filter(None, [settings.data_root, settings.source_images]):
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
        download_url(ROBUSTBENCH_URL, path.parent, path.name, ROBUSTBENCH_MD5)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"cannot fetch {ROBUSTBENCH_URL} with md5 {ROBUSTBENCH_MD5} ({error}):"
            " give a copy with --subset"
        ) from None
    return str(path)


def run_here(pending: list[list[Run]], out: Path) -> Outcomes:
    for number, cells in enumerate(pending, 1):
        print(f"[{number}/{len(pending)}] {cells[0].label}", flush=True)
        attempt(cells, out)
        gc.collect()  # models refer to themselves, and would outlive their run
        yield cells[0], failure(cells[0], out)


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
        evaluate.run(cells[0].settings, save=lambda r: save(r, cells, out), progress=progress)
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


def flags(settings: Settings) -> str:
    """The flags that make `trta run` do this run."""
    words = ["--method", settings.method]
    for key, value in preset.without(asdict(settings), "method").items():
        if key == "set":
            words += [word for name in value for word in ("--set", f"{name}={value[name]}")]
        elif value != getattr(Settings(), key):
            values = value if isinstance(value, list) else [] if value is True else [value]
            words += [option(key), *map(str, values)]
    return shlex.join(words)
