"""What is measured on one domain of a stream. Labels go here, and never to a method."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import augr
from trta_runner import Update

CURVE_POINTS, TIMELINE_BATCHES, BINS = 200, 100, 10


class Meter:
    """Takes the served predictions from the server, and notes on each update from the adapter."""

    def __init__(self, images: int) -> None:
        self.labels, self.predictions = np.empty((2, images), np.int32)
        self.ends: list[int] = []  # for each batch, the images so far
        self.spans: list[tuple[float, float]] = []  # for each batch, its arrival and its answer
        self.curve: dict[str, list[Any]] = {"images": [], "accuracy": [], "pmi": []}
        self.probs_sum, self.entropy_sum = np.zeros(1), 0.0
        self.update_spans: list[tuple[float, float]] = []
        self.update_notes: list[np.ndarray] = []  # rows: prediction, entropy bin, agreement bin
        self.seen = 0

    def served(self, logits: Tensor, labels: Tensor, arrival: float, answer: float) -> None:
        start, self.seen = self.seen, self.seen + len(labels)
        logits = logits.cpu().nan_to_num()  # a collapsed model still gets a score
        self.labels[start : self.seen] = labels.numpy()
        self.predictions[start : self.seen] = logits.argmax(1).numpy()
        self.probs_sum = self.probs_sum + logits.softmax(1).sum(0).numpy()
        self.entropy_sum += augr.softmax_entropy(logits).nan_to_num().sum().item()
        self.ends.append(self.seen)
        self.spans.append((arrival, answer))
        if self.seen * CURVE_POINTS // len(self.labels) > start * CURVE_POINTS // len(self.labels):
            for key, value in zip(
                self.curve, (self.seen, self.accuracy(), self.pmi()), strict=True
            ):
                self.curve[key].append(value)

    def update_began(self, method: nn.Module, inputs: Any) -> None:
        self.began = time.perf_counter()

    def update_ended(self, method: Any, inputs: Any, logits: Tensor) -> None:
        rows = [augr.softmax_entropy(logits) / math.log(max(logits.shape[1], 2))]
        if (reference := getattr(method, "reference_logits", None)) is not None:
            rows.append(augr.agreement(logits, reference))
        bins = (torch.stack(rows).nan_to_num() * BINS).long().clamp(0, BINS - 1)
        self.update_notes.append(
            torch.cat([logits.argmax(1)[None], bins]).cpu().numpy().astype("i4")
        )
        self.update_spans.append((self.began, time.perf_counter()))

    def accuracy(self) -> float | None:
        labels, predictions = self.labels[: self.seen], self.predictions[: self.seen]
        return None if labels[0] < 0 else 100 * float(np.mean(labels == predictions))

    def pmi(self) -> float:
        """Predictive mutual information: high when predictions are both confident and varied."""
        mean = self.probs_sum[self.probs_sum > 0] / self.seen
        return float(-(mean * np.log(mean)).sum() - self.entropy_sum / self.seen)

    def summary(self, schedule: list[Update]) -> dict[str, Any]:
        """`schedule` holds this domain's updates, with calls counted from its first batch."""
        start, shown = self.spans[0][0], self.spans[:TIMELINE_BATCHES]
        updates = [span for span in self.update_spans if span[0] < shown[-1][1]] if schedule else []
        timeline = {"predictions": shown, "updates": updates}
        return {
            "accuracy": self.accuracy(),
            "images": self.seen,
            "updates": len(schedule),
            "seconds": self.spans[-1][1] - start,
            "pmi": self.pmi(),
            "curve": self.curve,
            "timeline": {k: (np.array(v) - start).round(5).tolist() for k, v in timeline.items()},
            **(self.grids(schedule) if schedule and self.labels[0] >= 0 else {}),
        }

    def grids(self, schedule: list[Update]) -> dict[str, Any]:
        """How often the samples adapted on were right, by entropy and by agreement."""
        cells = np.zeros((2, BINS, BINS), int)  # count and correct, by agreement and entropy
        for update, (predictions, *bins) in zip(schedule, self.update_notes, strict=True):
            labels = self.labels[: self.ends[update.batch]][-len(predictions) :]
            if len(labels) == len(predictions):  # gathered frames may reach back a domain
                where = bins[1] if bins[1:] else np.zeros_like(labels), bins[0]
                np.add.at(cells[0], where, 1)
                np.add.at(cells[1], where, labels == predictions)
        grids = {"entropy_grid": cells.sum(1)}
        if any(len(note) == 3 for note in self.update_notes):
            grids["agreement_grid"] = cells
        return {k: {"count": v[0].tolist(), "correct": v[1].tolist()} for k, v in grids.items()}


def percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{q}": 1000 * float(np.percentile(seconds, q)) for q in (50, 95, 99)}
