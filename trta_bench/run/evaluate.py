"""One run: stream -> runner -> metrics -> result."""

import csv
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, nullcontext
from copy import deepcopy
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import tent
from trta_runner import TRTA, Update

from .. import data, machine, methods, results
from ..settings import Settings
from .experiment import Experiment, doubts, prepare
from .metrics import Meter, percentiles

Result = dict[str, Any]


def run(
    settings: Settings,
    *,
    save: Callable[[Result], None] | None = None,
    predictions: str | None = None,
    progress: bool = True,
) -> Result:
    """`save` gets the result so far after each domain, so that a failure loses only the last."""
    experiment = prepare(settings)
    settings, segments = experiment.settings, experiment.segments
    comparisons = compare(experiment, progress) if settings.dataset == "demo" else {}
    method = methods.build(settings, experiment.base, experiment.reference, experiment.source)
    for doubt in doubts(experiment, method):
        print(f"trta: warning: {doubt}", file=sys.stderr)
    learns = methods.parse(settings.method)[0].learns
    meters: list[Meter] = []
    domains: list[Result] = []
    with ExitStack() as stack:
        # One loader for the whole run: its processes are forked before the adapter's thread starts.
        batches = stack.enter_context(closing(experiment.batches()))  # type: ignore[type-var]
        runner = stack.enter_context(start_runner(method, settings))
        bar = stack.enter_context(progress_bar(settings.method, experiment, progress))
        calls = 0
        for segment in segments:
            if segment.reset and meters:
                runner.reset()
                calls = 0
            meter, earlier = Meter(len(segment)), runner.updates
            with (
                method.register_forward_pre_hook(meter.update_began),
                method.register_forward_hook(meter.update_ended),
                nullcontext() if segment.adapt else runner.paused(),
            ):
                count = -(-len(segment) // (settings.batch_size or 1))
                # Frozen frames still need the statistics that the runner has published.
                direct = not (segment.adapt or settings.adapt_batch)
                predict = torch.no_grad()(method.model) if direct else runner
                for images in serve(predict, islice(batches, count), meter, settings):
                    bar.set_postfix(updates=runner.updates * learns, refresh=False)
                    bar.update(images)
                with runner.paused():  # the update in progress belongs to this domain
                    mine = runner.schedule[earlier:] if learns else []
                if segment is segments[-1]:
                    runner.close()  # a result is not complete if that update failed
            summary = meter.summary([Update(b - calls, s - calls) for b, s in mine])
            if settings.fps:  # the time that the first batch took to arrive
                summary["seconds"] += meter.ends[0] / settings.fps
            calls += count
            meters.append(meter)
            domains.append({"name": segment.name, "adapted": segment.adapt, **summary})
            result = summarize(experiment, meters, domains) | comparisons
            if predictions:
                write_predictions(predictions, experiment, meters)
            if save:
                save(result)
    return result


def start_runner(method: Any, settings: Settings) -> TRTA:
    if isinstance(method, methods.Source):
        return TRTA(method, delay=0)
    # At a fixed delay a CPU does both jobs sooner in turn than with two thread teams competing.
    in_turn = settings.delay is not None and settings.device == "cpu"
    priority = "server" if settings.fps or in_turn else "shared"
    return TRTA(method, settings.delay, priority, settings.adapt_batch)


def serve(
    predict: Callable[[Tensor], Tensor],
    batches: Iterable[data.Batch],
    meter: Meter,
    settings: Settings,
) -> Iterable[int]:
    """Predict each batch as it arrives. On a clock, a late answer delays the next batch's too."""
    device, clock = torch.device(settings.device), None
    for batch in batches:
        arrival = time.perf_counter()
        if settings.fps:  # a batch arrives with its last image
            arrival = clock = arrival if clock is None else clock + len(batch.images) / settings.fps
            time.sleep(max(arrival - time.perf_counter(), 0))
        logits = predict(batch.images.to(device))
        machine.synchronize(device)
        meter.served(logits, batch.labels, arrival, time.perf_counter())
        yield len(logits)


def compare(experiment: Experiment, progress: bool) -> Result:
    """Accuracy on the same images without adapting, and with batch statistics alone."""
    found = {}
    for name, prepare_model in {
        "source": lambda m: m,
        "batch_statistics": tent.configure_model,
    }.items():
        model, correct = prepare_model(deepcopy(experiment.base)), []
        with torch.no_grad(), progress_bar(name.replace("_", " "), experiment, progress) as bar:
            for batch in experiment.batches():
                logits = model(batch.images.to(experiment.settings.device))
                correct += (logits.argmax(1).cpu() == batch.labels).tolist()
                bar.update(len(logits))
        found[f"{name}_accuracy"] = 100 * float(np.mean(correct))
    return found


def progress_bar(name: str, experiment: Experiment, shown: bool) -> Any:
    total = sum(map(len, experiment.segments))
    return tqdm(desc=name, total=total, unit="image", disable=not shown, leave=False, mininterval=1)


def summarize(experiment: Experiment, meters: list[Meter], domains: list[Result]) -> Result:
    settings = experiment.settings
    scored = [d for d in domains if not d["adapted"]] or domains  # cross-domain scores the others

    def mean(key: str) -> float | None:
        values, weights = [d[key] for d in scored], [d["images"] for d in scored]
        return None if None in values else float(np.average(values, weights=weights))

    return {
        "format": results.FORMAT,
        "complete": len(domains) == len(experiment.segments),
        "settings": asdict(settings)
        | {"weights": experiment.weights()}
        | machine.describe(torch.device(settings.device)),
        "accuracy": mean("accuracy"),
        **({"source_accuracy": mean("accuracy")} if settings.method == "source" else {}),
        "pmi": mean("pmi"),
        **{key: sum(d[key] for d in domains) for key in ("images", "updates", "seconds")},
        "latency_ms": percentiles([end - start for m in meters for start, end in m.spans]),
        "domains": list(domains),
    }


def write_predictions(path: str, experiment: Experiment, meters: list[Meter]) -> None:
    """One row an image, with class names where there are any and class numbers otherwise."""
    dataset = experiment.dataset
    numbered = dataset.classes == list(map(str, range(len(dataset.classes))))
    names = {} if numbered else dict(enumerate(map(results.as_text, dataset.classes)))
    names[-1] = ""
    with results.replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(["domain", "file", "label", "prediction"])
        for segment, meter in zip(experiment.segments, meters, strict=False):
            rows = zip(segment.domain, segment.index, meter.labels, meter.predictions, strict=True)
            for number, index, *classes in rows:
                domain = dataset.domains[number]
                where = map(results.as_text, (domain.name, domain.files[index]))
                writer.writerow([*where, *(names.get(c, c) for c in classes)])
