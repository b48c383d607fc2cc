"""Adapt one model on one stream. With no data set named, runs a short demonstration."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from .. import results
from ..settings import Settings, add_flags, given_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.add_argument("--out", metavar="FILE", help="save the result as JSON")
    parser.add_argument("--predictions", metavar="FILE", help="save one CSV row for each image")


def main(args: argparse.Namespace) -> int:
    settings = Settings.from_dict(given_flags(args))
    outputs = [results.writable(name) for name in (args.out, args.predictions) if name]
    inputs = (settings.base_weights, settings.ref_weights, settings.subset, settings.classes)
    for path in outputs:  # now, rather than after hours of work
        if [*outputs, *(Path(name).resolve() for name in inputs if name)].count(path) > 1:
            raise ValueError(
                f"{path} is named twice, and would be overwritten: choose another file"
            )
    from .. import machine  # slow to import
    from . import evaluate  # slow to import

    machine.keep_freed_memory()
    save = partial(results.write, args.out) if args.out else None
    print(describe(evaluate.run(settings, save=save, predictions=args.predictions)))
    return 0


def describe(result: dict[str, Any]) -> str:
    settings, latency = result["settings"], result["latency_ms"]
    schedules = {None: "live", 0: "in line"}
    schedule = schedules.get(settings["delay"], f"delay {settings['delay']}")
    rates = {"learning rate": settings["lr"], "reference's": settings["ref_lr"]}
    details = [settings["method"], schedule, f"batches of {settings['batch_size']}"]
    details += [f"{name} {lr:g}" for name, lr in rates.items() if lr is not None]
    rows = [
        ("Method", ", ".join(details)),
        ("Weights", ", ".join(f"{name} ({role})" for role, name in settings["weights"].items())),
        ("Machine", f"{settings['hardware']}, {settings['precision']}"),
        ("Images", f"{result['images']:,}"),
    ]
    if "batch_statistics_accuracy" in result:
        rows.append(("Accuracy, unadapted", f"{result['source_accuracy']:.1f}%"))
        rows.append(("Accuracy, batch statistics", f"{result['batch_statistics_accuracy']:.1f}%"))
        rows.append(("Accuracy, adapted", f"{result['accuracy']:.1f}%"))
    elif result["accuracy"] is not None:
        rows.append(("Accuracy", f"{result['accuracy']:.2f}%"))
        rows += [(f"  {d['name']}", f"{d['accuracy']:.2f}%") for d in result["domains"]]
    rows += [
        ("PMI", f"{result['pmi']:.2f} nats"),
        ("Updates finished", str(result["updates"])),
        ("Throughput", f"{result['images'] / result['seconds']:.1f} images/s"),
        ("Latency of a batch", ", ".join(f"{name} {ms:.0f} ms" for name, ms in latency.items())),
    ]
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:{width}}  {value}" for name, value in rows]
    if settings["dataset"] == "demo":
        lines.append("Pixelated crops of 20 photos are a demonstration, not a benchmark.")
    return "\n".join(lines)
