"""Adapt one model on one stream. With no data set named, runs a short demonstration."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from .. import results, userfiles
from ..settings import Settings, add_flags, given_flags

RIVALS = {"source": "unadapted", "batch_statistics": "batch statistics"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.add_argument("--out", metavar="FILE", help="save the result as JSON")
    parser.add_argument("--predictions", metavar="FILE", help="save one CSV row for each image")
    parser.add_argument("--save-model", metavar="FILE", help="save weights for --base-weights")


def main(args: argparse.Namespace) -> int:
    settings = Settings.from_dict(given_flags(args))
    names = args.out, args.predictions, getattr(args, "save_model", None)
    outputs = [results.writable(name) for name in names if name]
    specs = map(userfiles.split, (settings.method, settings.base, settings.ref))
    inputs = [settings.base_weights, settings.ref_weights, settings.subset, settings.classes]
    inputs += [str(spec.path) for spec in specs if spec]
    for path in outputs:  # now, rather than after hours of work
        if [*outputs, *(Path(name).resolve() for name in inputs if name)].count(path) > 1:
            raise ValueError(f"{path} is named twice, and would be overwritten: choose another")
    from .. import machine  # slow to import
    from . import evaluate

    machine.keep_freed_memory()
    save = partial(results.write, args.out) if args.out else None
    print(describe(evaluate.run(settings, save=save, predictions=names[1], save_model=names[2])))
    return 0


def describe(result: dict[str, Any]) -> str:
    settings, ms = result["settings"], result["latency_ms"]
    domains, guarded = result["domains"], "guard" in result["domains"][0]
    schedules = {None: "live", 0: "in line"}
    schedule = schedules.get(settings["delay"], f"delay {settings['delay']}")
    rates = {"learning rate": settings["lr"], "reference's": settings["ref_lr"]}
    method = settings["method"] + " under the guard" * guarded
    details = [method, schedule, f"batches of {settings['batch_size']}"]
    details += [f"{name} {lr:g}" for name, lr in rates.items() if lr is not None]
    rows = [
        ("Method", ", ".join(details)),
        ("Weights", ", ".join(f"{name} ({role})" for role, name in settings["weights"].items())),
        ("Machine", f"{settings['hardware']}, {settings['precision']}"),
        ("Images", f"{result['images']:,}"),
    ]
    compared, labelled = result.get("compared", {}), result["accuracy"] is not None
    own = ", adapted" if compared else ""
    if labelled:
        rows += [(f"Accuracy, {RIVALS[k]}", f"{v['accuracy']:.2f}%") for k, v in compared.items()]
        rows.append((f"Accuracy{own}", f"{result['accuracy']:.2f}%"))
        scored = [d for d in domains if d["scored_images"] and settings["dataset"] != "demo"]
        rows += [(f"  {d['name']}", f"{d['accuracy']:.2f}%") for d in scored]
        rows += [(f"Gain over {RIVALS[k]}", gain(v)) for k, v in compared.items()]
    else:
        rows += [(f"PMI, {RIVALS[k]}", f"{v['pmi']:.2f} nats") for k, v in compared.items()]
    rows.append((f"PMI{own}", f"{result['pmi']:.2f} nats"))
    if result.get("non_finite"):
        rows.append(("Logits not finite", f"{result['non_finite']:,} images"))
    if guarded:
        adapted = sum(end - first for d in domains for first, end in d["adapted_spans"])
        rows.append(("Served adapted", f"{adapted / result['images']:.0%} of the images"))
        rows.append(("At the end", "{serving}: {reason}".format(**domains[-1]["guard"])))
    rows.append(("Updates finished", str(result["updates"])))
    if result["updates"] and result.get("adapt_seconds"):
        rows.append(("Time of an update", f"{result['adapt_seconds'] / result['updates']:.3f} s"))
    if result.get("timed", True):
        rows.append(("Throughput", f"{result['images'] / result['seconds']:.1f} images/s"))
        rows.append(("Latency of a batch", ", ".join(f"{k} {v:.0f} ms" for k, v in ms.items())))
    else:
        rows.append(("Times", "none, as the reference's logits are cached: add --timed"))
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:{width}}  {value}" for name, value in rows]
    if settings["dataset"] == "demo":
        lines.append("Pixelated crops of 20 photos are a demonstration, not a benchmark.")
    return "\n".join(lines)


def gain(rival: dict[str, Any]) -> str:
    error = rival["standard_error"]
    spread = "one scene, so no error" if error is None else f"paired standard error {error:.2f}"
    return f"{rival['gain']:+.2f} points ({spread})"
