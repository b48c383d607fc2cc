"""Measure what adaptation costs predictions on this machine. Needs no data or weights."""

import argparse
from dataclasses import replace
from typing import Any

from .. import results
from ..settings import Settings, add_flags, given_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags = "method", "set", "base", "ref", "ref_mode", "image_size", "guard", "batch_size"
    add_flags(parser, *flags, "device", "precision")
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="interleaved repeats (default 3)")
    add("--seconds", type=float, default=6.0, help="least length of a paced trial (default 6)")
    add("--priority", choices=["server", "idle"], help="default server, or idle with --guard")
    add("--default-allocator", action="store_true", help="leave malloc alone, as pasted files do")
    add("--serving-only", action="store_true", help="time method.model against the bare network")
    add("--out", metavar="FILE", help="save the figures as JSON")


def main(args: argparse.Namespace) -> int:
    settings = Settings.from_dict({"batch_size": 8} | given_flags(args))
    if args.rounds < 1 or not 0 < args.seconds <= 3600:
        raise ValueError("--rounds must be at least 1, and --seconds above 0 and at most 3600")
    out = args.out and results.writable(args.out)
    from .. import methods  # slow to import
    from ..run import experiment  # slow to import
    from . import timing  # slow to import

    methods.check(replace(settings, delay=1))
    entry, _ = methods.parse(settings.method)
    if entry.needs_source or not (entry.learns or settings.guard) or settings.method == "source":
        raise ValueError(f"{settings.method} cannot be timed on random data: try --method tent")
    settings = experiment.with_defaults(settings)
    settings = replace(settings, delay=None, image_size=experiment.input_size(settings))
    if entry.takes("d_margin"):  # random weights are never confident, and nothing would be learned
        settings = replace(settings, set={"e_margin": 10.0, "d_margin": 2.0} | settings.set)
    keep_memory = not args.default_allocator
    if getattr(args, "serving_only", False):
        sizes = [args.batch_size] if "batch_size" in args else [1, 32]
        figures = timing.measure_serving(settings, sizes, args.rounds * args.seconds, keep_memory)
        print(describe_serving(figures))
    else:
        priority = getattr(args, "priority", None) or ("idle" if settings.guard else "server")
        figures = timing.measure(settings, args.rounds, args.seconds, keep_memory, priority)
        print(describe(figures))
    if out:
        results.write(out, figures)
    return 0


def title(settings: dict[str, Any]) -> str:
    method = settings["method"] + " under the guard" * settings.get("guard", False)
    return f"{method} on {settings['base']}, {settings['precision']}, {settings['hardware']}"


def describe_serving(figures: dict[str, Any]) -> str:
    lines = [title(figures["settings"])]
    for size, row in figures["serving_ms"].items():
        lines += ["", f"Batches of {size}, median:"]
        lines += [f"  {n:18}{ms:9.2f} ms {ms / row['bare network']:6.3f}x" for n, ms in row.items()]
    return "\n".join(lines)


def describe(figures: dict[str, Any]) -> str:
    settings, serving, updates = figures["settings"], figures["serving"], figures["update_seconds"]
    direct, official = next(iter(serving.values())), next(iter(updates.values()))
    lines = [
        f"{title(settings)}; batches of {settings['batch_size']}",
        "",
        f"{'':22}{'Arriving at half of what direct inference serves':56}{'Unpaced':22}Peak",
        f"{'':22}{'p50 ms':>16}{'p95 ms':>16}{'p99 ms':>10}{'updates/s':>11}"
        f"{'images/s':>11}{'updates/s':>11}{'MB':>7}",
    ]
    for name, row in serving.items():
        ms, base = row["latency_ms"], direct["latency_ms"]
        p50, p95 = (f"{ms[p]:.1f} ({ms[p] / base[p]:.2f}x)" for p in ("p50", "p95"))
        lines.append(
            f"{name:22}{p50:>16} {p95:>15} {ms['p99']:9.1f}{row['updates_per_second']:11.2f}"
            f"{row['unpaced_images_per_second']:11.1f}{row['unpaced_updates_per_second']:11.2f}"
            f"{row['peak_mb'] or '':>7}"
        )
    own = figures["runner_own_ms"]
    lines += [
        "",
        f"The runner made {figures['idle_share']:.0%} of the updates that idle time allowed.",
        f"Its own work on the serving thread: {own:.2f} ms a call"
        f" on average, {own / direct['latency_ms']['p50']:.2%} of a batch.",
        "",
        "One update, alone:",
        *(f"  {n:46}{1000 * s:8.0f} ms {official / s:6.2f}x" for n, s in updates.items()),
    ]
    return "\n".join(lines)
