"""What is measured on one domain of a stream. Labels go here, and never to a method."""

import hashlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

import augr
from trta_runner import Update

from .. import paired

CURVE_POINTS, TIMELINE_BATCHES, BINS = 200, 100, 10


class Meter:
    """Takes the served predictions from the server, and notes on each update from the adapter."""

    def __init__(self) -> None:
        self.labels: list[int] = []  # -1: not scored
        self.predictions: list[int] = []  # -1: the logits were not finite
        self.ends: list[int] = []  # for each batch: the images so far,
        self.spans: list[tuple[float, float]] = []  # its arrival and its answer,
        self.starts: list[float] = []  # and when it reached the network
        self.update_spans: list[tuple[float, float]] = []
        self.update_notes: list[np.ndarray] = []  # rows: prediction, entropy bin, agreement bin
        self.digest = hashlib.sha256()
        self.entered: float | None = None
        self.start_scoring()

    def start_scoring(self) -> None:
        """The images so far do not count."""
        self.labels = [-1] * len(self.labels)
        self.right = self.scored = 0
        self.probs_sum, self.entropy_sum = np.zeros(1), 0.0
        self.curve: list[tuple[int, float | None, float]] = []

    def saw(self, images: Tensor, labels: Tensor) -> None:
        """A few hundred values of each image tell streams apart, whatever the batch size."""
        sample = images.flatten(1)[:, :: images[0].numel() // 256 | 1].float().cpu()
        self.digest.update(torch.cat([sample, labels[:, None]], 1).numpy().tobytes())

    def served(self, logits: Tensor, labels: Tensor, arrival: float, answer: float) -> None:
        logits, scored = per_class(logits).cpu(), labels >= 0
        if scored.any() and not self.scored:
            self.start_scoring()
        finite = logits.isfinite().all(1)
        predictions = logits.argmax(1).where(finite, -1)
        self.labels += labels.tolist()
        self.predictions += predictions.tolist()
        self.right += int((scored & (predictions == labels)).sum())
        self.scored += int(scored.sum())
        logits = logits[finite & scored if self.scored else finite]
        self.probs_sum = self.probs_sum + logits.softmax(1).sum(0).numpy()
        self.entropy_sum += augr.softmax_entropy(logits).nan_to_num().sum().item()
        self.ends.append(len(self.labels))
        self.spans.append((arrival, answer))
        self.starts.append(arrival if self.entered is None else self.entered)
        self.curve.append((len(self.labels), self.accuracy(), self.pmi()))
        self.entered = None

    def learned_from(self, method: Any, logits: Any) -> None:
        logits = per_class(logits)
        rows = [augr.softmax_entropy(logits) / math.log(logits.shape[1])]
        if (reference := getattr(method, "reference_logits", None)) is not None:
            rows.append(augr.agreement(logits, per_class(reference)))
        bins = (torch.stack(rows).nan_to_num() * BINS).long().clamp(0, BINS - 1)
        predictions = logits.argmax(1).where(logits.isfinite().all(1), -1)
        self.update_notes.append(torch.cat([predictions[None], bins]).cpu().numpy().astype("i4"))

    def accuracy(self) -> float | None:
        return 100 * (self.right / self.scored) if self.scored else None

    def pmi(self) -> float:
        """Predictive mutual information: high when predictions are both confident and varied."""
        count = max(round(self.probs_sum.sum()), 1)
        mean = self.probs_sum[self.probs_sum > 0] / count
        return float(-(mean * np.log(mean)).sum() - self.entropy_sum / count)

    def adapt_seconds(self, gave_way: bool) -> float:
        """An adapter that `gave_way` stood still during predictions, and that time is left out."""
        updates = np.reshape(self.update_spans, (-1, 2))
        if gave_way:  # read the updates on a clock that stops during each prediction
            edges = np.column_stack([self.starts, np.array(self.spans)[:, 1]])
            stopped = np.cumsum((edges - edges[:, :1]).ravel())
            updates = updates - np.interp(updates, edges.ravel(), stopped)
        return float(np.diff(updates).sum())

    def summary(self, scenes: np.ndarray | None = None) -> dict[str, Any]:
        """`scenes` numbers the scene of each image. By default each is its own."""
        labels, predictions = np.array(self.labels), np.array(self.predictions)
        start, shown = self.spans[0][0], self.spans[:TIMELINE_BATCHES]
        timeline = {
            "predictions": shown,
            "starts": self.starts[:TIMELINE_BATCHES],
            "updates": [span for span in self.update_spans if span[0] < shown[-1][1]],
        }
        steps = np.diff([0] + [seen * CURVE_POINTS // len(labels) for seen, _, _ in self.curve])
        curve = zip(*(self.curve[i] for i in steps.nonzero()[0]), strict=True)
        scenes = np.arange(len(labels)) if scenes is None else np.asarray(scenes)
        if len(scenes) != len(labels):
            raise ValueError(f"there are {len(scenes)} scene numbers for {len(labels)} images")
        correct = (labels == predictions) & (labels >= 0)
        return {
            "accuracy": self.accuracy(),
            "images": len(labels),
            "scored_images": self.scored,
            "non_finite": self.predictions.count(-1),
            "seconds": self.spans[-1][1] - start,
            "pmi": self.pmi(),
            "stream": self.digest.hexdigest()[:16],
            **(paired.pack(correct, labels >= 0, scenes) if self.scored else {}),
            "curve": dict(zip(("images", "accuracy", "pmi"), map(list, curve), strict=True)),
            "timeline": {k: (np.array(v) - start).round(5).tolist() for k, v in timeline.items()},
        }

    def grids(self, schedule: list[Update]) -> dict[str, Any]:
        """How often the samples adapted on were right, by entropy and by agreement.

        `schedule` holds this domain's updates, with calls counted from its first batch.
        """
        cells = np.zeros((2, BINS, BINS), int)  # count and correct, by agreement and entropy
        for update, (predictions, *bins) in zip(schedule, self.update_notes, strict=True):
            end = self.ends[update.batch]
            if end >= len(predictions):  # gathered frames may reach back a domain
                labels = np.array(self.labels[end - len(predictions) : end])
                where = bins[1] if bins[1:] else np.zeros_like(labels), bins[0]
                np.add.at(cells[0], where, labels >= 0)
                np.add.at(cells[1], where, (labels == predictions) & (labels >= 0))
        grids = {"entropy_grid": cells.sum(1)} if cells.any() else {}
        if grids and any(len(note) == 3 for note in self.update_notes):
            grids["agreement_grid"] = cells
        return {k: {"count": v[0].tolist(), "correct": v[1].tolist()} for k, v in grids.items()}


def per_class(logits: Any) -> Tensor:
    """(B, C) in float32. One logit z stands for two classes, [0, z]."""
    if not isinstance(logits, Tensor) or logits.dim() not in (1, 2):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"a method and its model must return logits of shape (B, C), not {found}")
    return augr.per_class(logits.detach()).float()


def percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{q}": 1000 * float(np.percentile(seconds, q)) for q in (50, 95, 99)}
