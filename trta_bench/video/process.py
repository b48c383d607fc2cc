"""One pass over a recording, which writes everything in --out."""

import csv
import math
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from trta_runner import TRTA

from .. import results
from .comparison import Comparison, Framing, compare
from .film import Film
from .recording import Recording
from .review import Review, cell
from .timeline import Timeline

FILES = ("frames.csv", "compare.mp4", "timeline.png", "state.pt")  # besides the review's


@dataclass(frozen=True)
class Job:
    recording: Recording
    framing: Framing
    source: nn.Module
    method: Any
    names: list[str]  # of the classes
    maps: bool
    out: Path
    live: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Outcome:
    review: Review
    timeline: Timeline
    latencies: list[float]  # in seconds, if live
    not_finite: int  # frames
    earlier: Path | None  # where an earlier review went
    interrupted: bool


def process(job: Job) -> Outcome:
    title = job.recording.path.absolute().name.encode(errors="replace").decode()
    review, timeline = Review(job.names, job.maps, job.seed), Timeline()
    latencies, not_finite = [], 0
    with stop_requests() as stop:
        with ExitStack() as stack:
            file = stack.enter_context(results.replacing(job.out / "frames.csv"))
            table = csv.writer(file)
            draft = stack.enter_context(results.replacing(job.out / "compare.mp4"))
            size = job.framing.visible(job.recording.first).size
            film = stack.enter_context(closing(Film(Path(draft.name), size, job.names)))
            serve = stack.enter_context(TRTA(job.method)) if job.live else job.method
            frames = tqdm(job.recording, total=job.recording.length, unit=" frames", disable=None)
            stack.enter_context(frames)
            for frame in compare(frames, job.framing, job.source, job.method, serve, job.live):
                row = table_row(frame, job)
                if frame.number == 0:
                    table.writerow(row.keys())
                table.writerow(row.values())
                film.add(frame)
                review.add(frame)
                timeline.add(frame)
                not_finite += math.isnan(frame.confidence)
                if job.live:
                    latencies.append(frame.latency)
                if stop.is_set():
                    break
        earlier = review.save(job.out, title)
        with results.replacing(job.out / "state.pt") as file:
            torch.save(job.method.state_dict(), file.buffer)
        with results.replacing(job.out / "timeline.png") as file:
            timeline.save(file.buffer, title, job.maps)
    return Outcome(review, timeline, latencies, not_finite, earlier, stop.is_set())


def table_row(frame: Comparison, job: Job) -> dict[str, object]:
    row: dict[str, object] = {"frame": frame.number, "time": f"{frame.seconds:.3f}"}
    if job.maps:
        row["changed"] = f"{frame.changed:.7f}"
    else:
        row["source"] = cell(job.names[frame.source])
        row["adapted"] = cell(job.names[frame.adapted])
    row["confidence"] = f"{frame.confidence:.4f}"
    row["shift"] = f"{frame.shift:.4f}"
    if job.live:
        row["latency_ms"] = f"{1000 * frame.latency:.1f}"
    return row


@contextmanager
def stop_requests() -> Iterator[Event]:
    """The first Ctrl-C only sets the event, so that all files end on one frame. A second stops."""
    stop = Event()

    def request(*_: object) -> None:
        stop.set()
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, request)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, usual)
