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
    add(
        "--priority",
        choices=["server", "idle"],
        help="the runner's (default server, or idle with --guard; without it, steady runs in line)",
    )
    add("--default-allocator", action="store_true", help="leave malloc alone, as pasted files do")
    add("--serving-only", action="store_true", help="time method.model against the bare network")
    add("--out", metavar="FILE", help="save the figures as JSON")


def main(args: argparse.Namespace) -> int:
    given = given_flags(args)
    settings = Settings.from_dict({"batch_size": 8} | given)
    if args.rounds < 1 or not 0 < args.seconds <= 3600:
        raise ValueError("--rounds must be at least 1, and --seconds above 0 and at most 3600")
    out = args.out and results.writable(args.out)
    from .. import methods  # slow to import
    from ..run import resolve
    from . import timing

    if not settings.guard:  # or most calls would only gather their images, and look like updates
        settings = replace(settings, set=methods.EVERY_BATCH | settings.set)
    choice = resolve.method(settings)
    if choice.needs_source or choice.name == "source":
        raise ValueError(f"{choice.name} cannot be timed on random data: try --method tent")
    if choice.entry.takes("d_margin"):  # random weights are never confident, and would not learn
        settings = replace(settings, set={"e_margin": 10.0, "d_margin": 2.0} | settings.set)
    background = settings.guard or (choice.entry.learns and not choice.inline_only)
    in_line = not background or (choice.entry.in_line and not (settings.guard or args.priority))
    if in_line and "batch_size" not in given:
        settings = replace(settings, batch_size=1)
    plan, count = resolve.plan(settings), resolve.batch_size(settings)
    setup = timing.Setup(plan, count, keep_memory=not args.default_allocator)
    figures: dict[str, Any] = {"format": 1, "settings": resolve.record(settings, plan)}

    seconds = args.rounds * args.seconds
    if args.serving_only:
        counts = [count] if "batch_size" in given else [1, 32]
        rows = {str(n): timing.serving(replace(setup, batch_size=n), seconds) for n in counts}
        figures["serving_ms"] = rows
        print(describe_passes(figures["settings"], rows))
    elif in_line:
        figures["in_line_ms"] = rows = {str(count): timing.in_line(setup, seconds)}
        print(describe_passes(figures["settings"], rows))
    else:
        priority = args.priority or ("idle" if settings.guard else "server")
        figures |= timing.measure(setup, args.rounds, args.seconds, priority)
        print(describe(figures))
    if out:
        results.write(out, figures)
    return 0


def title(record: dict[str, Any]) -> str:
    method = record["method"] + (" under the guard" if record["guard"] else "")
    return f"{method} on {record['base']}, {record['precision']}, {record['hardware']}"


def describe_passes(record: dict[str, Any], rows: dict[str, dict[str, float]]) -> str:
    """For each batch size, the times as multiples of the first."""
    lines = [title(record)]
    for count, row in rows.items():
        first, width = next(iter(row.values())), max(map(len, row))
        lines += ["", f"A batch of {count}:"]
        lines += [f"  {name:{width}}{ms:10.2f} ms {ms / first:6.3f}x" for name, ms in row.items()]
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
