"""One run, from its settings to its result and its files."""

import csv
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
from tqdm import tqdm

from .. import paired, results, userfiles
from ..settings import Settings
from .experiment import Contender, Experiment, prepare
from .metrics import Meter
from .score import Result, counted, score
from .stream import Stream


def run(
    settings: Settings,
    *,
    save: Callable[[Result], None] | None = None,
    predictions: str | None = None,
    progress: bool = True,
    save_model: str | None = None,
) -> Result:
    """`save` gets the result so far after each domain, so that a failure loses only the last."""
    with userfiles.blame(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        torch.manual_seed(settings.seed % 2**64)  # for users' files: ours have their own generators
        experiment = prepare(settings, stack, exports=bool(save_model))
        stream = experiment.stream
        rivals: dict[str, Result] = {}

        def keep(scores: Result, meters: list[Meter]) -> None:
            if predictions:
                write_predictions(predictions, stream, meters)
            if save:
                save(record(experiment, scores, rivals))

        if experiment.generates:  # off the clock, so that no time depends on what was cached
            with bar("generating", stream, progress) as shown:
                for batch in stream.batches():
                    shown.update(len(batch.images))
        for rival in experiment.rivals:
            rivals[rival.name] = play(rival, stream, progress)
        scores = play(experiment.contender, stream, progress, on_part=keep)
        if count := scores["non_finite"]:
            warning = f"the logits of {count:,} images were not finite: none counts as right"
            warnings.warn(warning, stacklevel=2)
        if experiment.export and save_model:
            experiment.export.save(save_model, stream.last_images())
    return record(experiment, scores, rivals)


def play(contender: Contender, stream: Stream, progress: bool, **options: Any) -> Result:
    with bar(contender.name, stream, progress) as shown, stream.parts() as parts:

        def tick(images: int, updates: int) -> None:
            shown.set_postfix(updates=updates, refresh=False)
            shown.update(images)

        _, method, schedule, learns = contender
        return score(method, parts, schedule, learns=learns, on_batch=tick, **options)


def bar(name: str, stream: Stream, shown: bool) -> Any:
    total = sum(map(len, stream.segments))
    return tqdm(desc=name, total=total, unit="image", disable=not shown, leave=False, mininterval=1)


def record(experiment: Experiment, scores: Result, rivals: dict[str, Result]) -> Result:
    """The scores as a result file holds them."""
    settings = asdict(experiment.settings) | experiment.provenance
    result = {"format": results.FORMAT, "settings": settings, "timed": experiment.timed, **scores}
    if not experiment.timed:
        result["adapt_seconds"] = None
        result["domains"] = [
            domain | {"adapt_seconds": None, "timeline": domain["timeline"] | {"updates": []}}
            for domain in scores["domains"]
        ]
    if settings["method"] == "source":
        result["source_accuracy"] = scores["accuracy"]
    for name, rival in rivals.items():
        theirs = {domain["name"]: domain for domain in rival["domains"]}
        gain = paired.gain((ours, theirs[ours["name"]]) for ours in counted(scores["domains"]))
        result[f"{name}_accuracy"] = rival["accuracy"]
        result.setdefault("compared", {})[name] = {
            "accuracy": rival["accuracy"],
            "pmi": rival["pmi"],
            **dict(zip(paired.Gain._fields, gain or (None, None), strict=True)),
        }
    return result


def write_predictions(path: str, stream: Stream, meters: list[Meter]) -> None:
    """One row an image, with class names where there are any and class numbers otherwise."""
    dataset = stream.dataset
    numbered = dataset.classes == list(map(str, range(len(dataset.classes))))
    names = {} if numbered else dict(enumerate(map(results.as_text, dataset.classes)))
    names[-1] = ""
    with results.replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(["domain", "file", "label", "prediction"])
        for segment, meter in zip(stream.segments, meters, strict=False):
            rows = zip(segment.domain, segment.index, meter.labels, meter.predictions, strict=True)
            for number, index, *classes in rows:
                domain = dataset.domains[number]
                where = map(results.as_text, (domain.name, domain.files[index]))
                writer.writerow([*where, *(names.get(c, c) for c in classes)])
