"""The blind review: a random sample of the frames on which the two models differ."""

import base64
import csv
import hashlib
import heapq
import json
import random
import re
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .. import results
from . import evidence, pictures
from .comparison import Comparison
from .verdict import FORMAT, KEY

ROWS = 200
LONGEST = 640  # pixels, of a picture
LEGEND = 8  # classes named below a pair of masks
FILES = ("review.csv", "review.html", "review", KEY)


@dataclass(order=True)
class Question:
    ticket: float  # the highest tickets make the sample, in their order
    frame: int
    picture: bytes = field(compare=False)
    answers: dict[str, Any] = field(compare=False)  # by model: a class name, or a picture of masks
    disputed: list[int] = field(compare=False)  # the classes of the pixels that differ


class Review:
    def __init__(self, names: list[str], maps: bool, seed: int) -> None:
        self.names, self.maps, self.random = names, maps, random.Random(seed)
        self.sample: list[Question] = []
        self.frames = self.differing = 0

    def add(self, frame: Comparison) -> None:
        self.frames += 1
        if not frame.changed:
            return
        self.differing += 1
        ticket = self.random.random()
        if len(self.sample) < ROWS:
            heapq.heappush(self.sample, self.question(ticket, frame))
        elif ticket > self.sample[0].ticket:
            heapq.heapreplace(self.sample, self.question(ticket, frame))

    def question(self, ticket: float, frame: Comparison) -> Question:
        size = pictures.view_size(frame.image.size, LONGEST)
        view = frame.image.resize(size, Image.Resampling.BILINEAR)
        given = {"source": frame.source, "adapted": frame.adapted}
        if not self.maps:
            names = {model: self.names[label] for model, label in given.items()}
            return Question(ticket, frame.number, pictures.jpeg(view), names, [])
        differs = frame.source != frame.adapted
        masks = {
            model: pictures.jpeg(pictures.overlay(view, mask, differs))
            for model, mask in given.items()
        }
        pixels = np.bincount(np.concatenate([mask[differs] for mask in given.values()]))
        disputed = [int(label) for label in np.argsort(-pixels)[:LEGEND] if pixels[label]]
        return Question(ticket, frame.number, pictures.jpeg(view), masks, sorted(disputed))

    def save(self, folder: Path, title: str) -> Path | None:
        """Write the review. Returns the folder to which an earlier one was moved, if one was."""
        questions = sorted(self.sample, reverse=True)
        content = hashlib.sha256(repr((self.frames, self.differing)).encode())
        for question in questions:
            content.update(repr(question).encode())
        # Seeded by the content, the sides repeat for one recording and tell nothing of another's.
        sides, name = random.Random(content.digest()), content.hexdigest()[:12]
        key: dict[str, Any] = {
            "format": FORMAT,
            "review": name,
            "maps": self.maps,
            "frames": self.frames,
            "differing": self.differing,
            "rows": {},
        }
        files, shown = {}, []
        for question in questions:
            adapted = sides.choice("ab")
            row = {"adapted": adapted}
            item: dict[str, Any] = {"frame": question.frame, "picture": embed(question.picture)}
            files[f"review/{question.frame}.jpg"] = question.picture
            for side in "ab":
                answer = question.answers["adapted" if side == adapted else "source"]
                if self.maps:  # with the review's name, another run's answers cannot pass for ours
                    row[side] = f"review/{question.frame}-{side}-{name}.jpg"
                    files[row[side]] = answer
                else:
                    row[side] = cell(answer)
                item[side] = {"cell": row[side], "shown": embed(answer) if self.maps else answer}
            key["rows"][str(question.frame)] = row
            # All that the page knows: whether this A is from the same model as the first row's A.
            item["likeFirst"] = adapted == key["rows"][str(questions[0].frame)]["adapted"]
            item["legend"] = [(self.names[n], pictures.colour(n)) for n in question.disputed]
            shown.append(item)

        key_text = json.dumps(key, indent=1)
        earlier = put_aside(folder, name)
        with results.replacing(folder / KEY) as file:
            file.write(key_text)
        (folder / "review").mkdir(exist_ok=True)
        for path, picture in files.items():
            (folder / path).write_bytes(picture)
        with results.replacing(folder / "review.html") as file:
            file.write(page(title, name, self.maps, shown))
        if not (folder / "review.csv").exists():  # else it is this very review's, and has answers
            with results.replacing(folder / "review.csv") as file:
                table = csv.writer(file)
                table.writerow(["frame", "a", "b", "better"])
                table.writerows([n, row["a"], row["b"], ""] for n, row in key["rows"].items())
        return earlier


def put_aside(folder: Path, name: str) -> Path | None:
    """Move any other review, whole, to a new folder: its answers may still be in a browser."""
    present = [file for file in FILES if (folder / file).exists()]
    if not present or (KEY in present and name.encode() in (folder / KEY).read_bytes()):
        return None
    earlier = next(path for n in count(1) if not (path := folder / f"earlier-{n}").exists())
    earlier.mkdir()
    for file in present:
        (folder / file).rename(earlier / file)
    return earlier


def cell(name: str) -> str:
    """A class in a CSV file: its number, or a name that a spreadsheet will keep as text."""
    return name if re.fullmatch("0|[1-9][0-9]{0,8}", name) else results.as_text(name)


def embed(picture: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(picture).decode()


def page(title: str, name: str, maps: bool, rows: list[dict[str, Any]]) -> str:
    content = {"title": title, "name": name, "maps": maps, "rows": rows}
    rule = {"stakes": evidence.STAKES, "enough": evidence.ENOUGH}
    text = json.dumps(content | rule).replace("<", "\\u003c")  # so that no name can end the script
    return Path(__file__).with_name("review.html").read_text("utf-8").replace("__REVIEW__", text)
