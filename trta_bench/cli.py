"""The `trta` command."""

import argparse
import re
import sys
from typing import NoReturn

from . import report, run, speed, sweep

COMMANDS = {"run": run, "sweep": sweep, "report": report, "speed": speed}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("trta", description="Test-time adaptation that never pauses.")
    commands = top.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
    return top


def main(argv: list[str] | None = None) -> NoReturn:
    args = parser().parse_args(argv)
    try:
        sys.exit(COMMANDS[args.command].main(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"trta: error: {error}", file=sys.stderr)
        sys.exit(1)
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory", str(error)):  # CUDA; the CPU
            raise
        print("trta: error: out of memory: use a smaller --batch-size", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("trta: interrupted", file=sys.stderr)
        sys.exit(130)
