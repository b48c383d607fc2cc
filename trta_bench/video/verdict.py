"""Say whether adaptation helped, from a person's answers to the review that `trta video` wrote."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from . import answers
from .evidence import ENOUGH, evidence, interval

KEY, FORMAT = "review-key.json", 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --out of trta video")
    parser.add_argument(
        "answers", nargs="?", metavar="FILE", help="the saved answers (default: DIR/review.csv)"
    )


def main(args: argparse.Namespace) -> int:
    folder = Path(args.folder).expanduser()
    key = read_key(folder)
    if not key["differing"]:
        print(f"The two models never differ on these {key['frames']:,} frames: nothing to judge.")
        return 0
    path = Path(args.answers).expanduser() if args.answers else folder / "review.csv"
    if not path.is_file():
        raise ValueError(f"{path} is not a file: name the review.csv that the page saved")
    given = answers.read(path, key["rows"])
    counts = Counter(winner(answer, key["rows"][frame]) for frame, answer in given.items())
    print(describe(key, counts["adapted"], counts["source"], counts["neither"]))
    if not given:
        print(f"{path} has no answers. Give some in {folder / 'review.html'}, and save them.")
        print("Then put the saved file in its place, or name that file after the folder.")
    return 0


def read_key(folder: Path) -> dict[str, Any]:
    path = folder / KEY
    if not path.is_file():
        raise ValueError(f"{folder} has no {KEY}: name the folder that trta video wrote")
    try:
        key = json.loads(path.read_bytes())
        version = key["format"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged: the same trta video command restores it") from None
    if version != FORMAT:
        raise ValueError(f"{path} has format {version!r}; this trta reads {FORMAT}")
    return key


def winner(answer: str, row: dict[str, str]) -> str:
    if answer == "neither":
        return answer
    return "adapted" if answer == row["adapted"] else "source"


def describe(key: dict[str, Any], wins: int, losses: int, ties: int) -> str:
    for_adapted, for_source = evidence(wins, losses), evidence(losses, wins)
    if for_adapted >= ENOUGH:
        verdict = "the adapted model is better"
    elif for_source >= ENOUGH:
        verdict = "the source model is better"
    else:
        verdict = "undecided"
    answered, share = wins + losses + ties, key["differing"] / key["frames"]
    lines = [
        f"Verdict   {verdict} on this recording",
        f"Answers   {answered} of {len(key['rows'])}: adapted {wins}, source {losses},"
        f" neither {ties}",
        f"Evidence  {max(for_adapted, for_source):.3g}, where {ENOUGH} decides",
        f"Differ    on {key['differing']:,} of {key['frames']:,} frames ({share:.1%})",
    ]
    if answered and not key["maps"]:
        gain = 100 * share * (wins - losses) / answered
        low, high = (100 * share * edge for edge in interval(wins, losses, ties))
        lines.append(f"Gain      {gain:+.1f} points (90% interval {low:+.1f} to {high:+.1f})")
    if verdict == "undecided" and 0 < answered < len(key["rows"]):
        lines.append("More answers may decide it. You can stop and go on as often as you like.")
    return "\n".join(lines)
