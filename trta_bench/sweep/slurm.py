"""Calls as a Slurm job array, through submitit."""

import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any


def require_idle(name: str) -> None:
    """Jobs outlive a killed sweep, and must not be submitted twice."""
    if not shutil.which("sbatch"):
        raise ValueError("--slurm needs a machine with Slurm, and sbatch is not on the PATH")
    if jobs := queued(name):
        raise ValueError(
            f"{len(jobs)} jobs of this sweep are still in the queue: let them finish,"
            f" or run scancel --name {name}"
        )


def run(
    calls: Sequence[Callable[[], Any]], name: str, logs: Path, options: dict[str, Any]
) -> Generator[tuple[int, Path], None, None]:
    """Yields each call's index and log as its job ends, however it ends. Ctrl-C cancels all."""
    try:
        import submitit
    except ImportError:
        raise ImportError('--slurm needs submitit: pip install ".[slurm]"') from None
    executor = submitit.SlurmExecutor(logs)
    checkout = shlex.quote(str(Path(__file__).parents[2]))
    executor.update_parameters(
        time=None,  # the partition's default, and not submitit's five minutes
        job_name=name,
        stderr_to_stdout=True,
        setup=[f"export PYTHONPATH={checkout}${{PYTHONPATH:+:$PYTHONPATH}}"],
        additional_parameters={key.replace("_", "-"): value for key, value in options.items()},
    )
    try:
        waiting = dict(enumerate(executor.map_array(work, calls)))
    except submitit.core.utils.FailedJobError as error:
        raise ValueError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
    print(f"Submitted {len(waiting)} jobs named {name}; their logs are in {logs}", flush=True)
    pause = 0.5
    try:
        while waiting:
            time.sleep(pause)
            pause = min(pause * 1.1, 30)
            alive = queued(name)  # submitit asks sacct, which needs an accounting database
            for index in [index for index, job in waiting.items() if job.job_id not in alive]:
                yield index, waiting.pop(index).paths.stdout
    except KeyboardInterrupt:
        subprocess.run(["scancel", "--me", "--name", name], check=False)
        raise


def work(call: Callable[[], Any]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit would ignore scancel
    call()


def queued(name: str) -> list[str]:
    command = ["squeue", "--me", "--all", "--noheader", "--array", "--format=%i", f"--name={name}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise OSError(f"squeue failed, and jobs already submitted go on: {answer.stderr.strip()}")
    return answer.stdout.split()
