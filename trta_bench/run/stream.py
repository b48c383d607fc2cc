"""The images of a run: from flags to a stream that can be played any number of times."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import data, streams
from ..settings import Settings
from . import corruptions, demo
from .cache import Cache
from .score import Part


@dataclass(frozen=True)
class Stream:
    dataset: data.Dataset
    segments: list[data.Segment]
    batch_size: int
    device: str
    workers: int = 0
    adapt_first: int | None = None

    def __len__(self) -> int:
        return sum(map(self.count, self.pieces()))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in self.batches():
            yield batch.images.to(self.device), batch.labels.to(self.device)

    def count(self, segment: data.Segment) -> int:
        return -(-len(segment) // self.batch_size)

    def pieces(self) -> list[data.Segment]:
        """Each segment's lead-in, which may be empty, and its rest. No batch straddles the two."""
        first = self.adapt_first or 0
        return [cut(s, rows) for s in self.segments for rows in (slice(first), slice(first, None))]

    def batches(self) -> Any:
        options: Any = {"workers": self.workers, "pin_memory": self.device.startswith("cuda")}
        return data.stream(self.dataset, self.pieces(), self.batch_size, **options)

    @contextmanager
    def parts(self) -> Iterator[list[Part]]:
        """One loader for them all: its processes are forked before the adapter's thread starts."""
        with closing(self.batches()) as batches:
            pieces, parts = (islice(batches, self.count(p)) for p in self.pieces()), []
            for segment, lead_in, rest in zip(self.segments, pieces, pieces, strict=True):
                part = Part(segment.name, rest, segment.reset, segment.adapt, None, segment.scenes)
                frozen = replace(part, adapt=False, lead_in=lead_in)
                parts.append(part if self.adapt_first is None else frozen)
            yield parts

    def last_images(self, count: int = 128) -> Tensor:
        """The end of the stream, less any glitches."""
        batches = [*data.stream(self.dataset, [cut(self.segments[-1], slice(-count, None))])]
        kept = [b.images[b.labels >= 0] if self.dataset.labelled else b.images for b in batches]
        return torch.cat(kept).to(self.device)


def cut(segment: data.Segment, rows: Any) -> data.Segment:
    return replace(segment, domain=segment.domain[rows], index=segment.index[rows])


def shifted_stream(settings: Settings, size: int, batch_size: int, cache: Cache) -> Stream:
    dataset, segments = streams.build(
        lambda severity: load(replace(settings, severity=severity), size, cache),
        settings.protocol,
        severity=settings.severity,
        seed=settings.seed,
        limit=settings.limit,
        keep_order=settings.order is not None,
        dirichlet=settings.dirichlet,
        scene_length=settings.scene_length,
    )
    if settings.dataset == "demo" and settings.protocol in ("reset", "continual", "mixed"):
        segments[0].index.sort()  # the photos take turns: shuffled, a few updates are mostly luck
    if (first := settings.adapt_first) is not None:
        if settings.protocol == "cross-domain":
            raise ValueError("cross-domain freezes the method itself: leave out --adapt-first")
        if first >= (fewest := min(map(len, segments))):
            raise ValueError(f"--adapt-first {first} leaves none of {fewest} images to score")
    return Stream(dataset, segments, batch_size, settings.device, settings.workers or 0, first)


def load(settings: Settings, size: int, cache: Cache) -> data.Dataset:
    kind, names, order = settings.dataset, settings.corruption, settings.order
    if kind == "demo":
        return demo.dataset(settings, size)
    if not settings.data_root:
        raise ValueError(f"--dataset {kind} needs --data-root DIR")
    if settings.protocol == "cross-domain" and len(names) == 1:  # adapt on it, evaluate the rest
        others = [name for name in data.corruption_names(kind, order) if name != names[0]]
        names, order = names + others, None
    files: Any = {"subset": settings.subset, "classes": settings.classes, "size": size}
    if kind != "folder":
        files |= {"corruptions": names, "severity": settings.severity, "order": order}
    dataset = data.load(kind, settings.data_root, **files)
    if kind == "folder" and (names or order is not None):
        names = data.corruption_names(kind, order, names)
        return corruptions.generate(dataset, names, settings.severity, settings.seed, cache)
    return dataset


def source_stream(settings: Settings, size: int, test: Stream, limit: int | None) -> Stream:
    """Clean batches, the same at every pass, labelled as the `test` stream is."""
    if not settings.source_images:
        raise ValueError(
            f"{settings.method} needs clean images like those the model was trained on:"
            " give --source-images DIR, with a folder for each class"
        )
    dataset = data.load("folder", settings.source_images, classes=settings.classes, size=size)
    (domain,), (segment,) = dataset.domains, data.plan(dataset, "reset", seed=settings.seed)
    if dataset.labelled and set(dataset.classes) & set(test.dataset.classes):
        label = {name: i for i, name in enumerate(test.dataset.classes)}  # ImageNet-R keeps some
        domain.labels = np.array([label.get(name, -1) for name in dataset.classes])[domain.labels]
        segment = cut(segment, domain.labels[segment.index] >= 0)
    batch_size = 64 if limit else test.batch_size  # the Fisher estimate's scale depends on it
    return Stream(dataset, [cut(segment, slice(limit))], batch_size, test.device)
