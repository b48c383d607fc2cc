"""LAME: correct a batch's predictions so that images with similar features agree.

Boudiaf et al., "Parameter-free Online Test-time Adaptation", CVPR 2022.

The network never changes. Each image is linked to its nearest neighbours in the batch, and a
fixed-point iteration trades staying near the network's output against agreeing with them.

    method = lame.LAME(lame.configure_model(model))
    log_probabilities = method(x)

This is the version in FOA's code (github.com/mr-eggplant/FOA), with a symmetric kNN affinity;
the authors' own (github.com/fiveai/LAME) defaults to an RBF kernel. Departures from the former:
- Log-probabilities are returned, so that they can be used as logits.
- An image is never its own neighbour, even beside a duplicate.
- An image with non-finite logits is left out, so it cannot spoil the rest of its batch.
"""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["LAME", "configure_model"]

FORMAT = 1  # of state_dict()


class LAME(nn.Module):
    """Has no state. `model` is the network without the correction."""

    inline_only = "it learns nothing, and its correction is part of each prediction"

    def __init__(self, model: nn.Module, *, neighbors: int = 5, max_steps: int = 100) -> None:
        super().__init__()
        require_at_least(1, neighbors=neighbors, max_steps=max_steps)
        last_linear(model)  # fail now, not on the first batch
        self.model, self.neighbors, self.max_steps = model.eval(), neighbors, max_steps

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        """ln Y, the logarithm of the corrected probabilities; for a single logit, the log-odds."""
        logits, features = logits_and_features(self.model, x)
        z = per_class(logits).cpu()  # each step's test for convergence would wait for a GPU
        finite = z.isfinite().all(1)
        if finite.any():
            with torch.autocast("cpu", enabled=False):
                z[finite] = self.correct(z[finite], self.affinity(features.cpu()[finite]))
        return (z if z.shape == logits.shape else z.diff().view(logits.shape)).to(logits)

    def affinity(self, features: Tensor) -> Tensor:
        """(B, B): 1 where two images choose each other as neighbours, 1/2 where only one does."""
        unit = F.normalize(features)
        similarity = (unit @ unit.T).fill_diagonal_(-torch.inf)
        nearest = similarity.topk(min(self.neighbors, len(unit) - 1)).indices
        links = torch.zeros_like(similarity).scatter_(1, nearest, 1.0)
        return (links + links.T) / 2

    def correct(self, logits: Tensor, affinity: Tensor) -> Tensor:
        prior = (logits.softmax(1) + 1e-10).log()
        y, previous = prior.softmax(1), 0.0
        for step in range(1, self.max_steps + 1):
            scores = prior + affinity @ y
            y = scores.softmax(1)
            energy = float((y * (y.clamp_min(1e-20).log() - scores)).sum())
            if step >= 3 and abs(energy - previous) <= 1e-8 * abs(previous):
                break
            previous = energy
        return scores.log_softmax(1)

    def reset(self) -> None:
        """There is nothing to forget."""

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": FORMAT}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        checked(state)


def configure_model(model: nn.Module) -> nn.Module:
    """In place: freeze everything, with dropout off. BatchNorm keeps its source statistics."""
    return model.eval().requires_grad_(False)


def last_linear(model: nn.Module) -> nn.Linear:
    """The classifier's head."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not layers:
        raise ValueError("cannot find the features: use a model that ends in an nn.Linear")
    return layers[-1]


def logits_and_features(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """What leaves the model, (B, C), and what enters its head, (B, D)."""
    seen: list[Tensor] = []
    with last_linear(model).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = predict(model, x, maps=False)
    return logits, seen[-1].flatten(1).float()


def require_at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, not {value}")


def predict(model: nn.Module, x: Tensor, maps: bool = True) -> Tensor:
    """Float32 logits: (B, C), (B,) or, if `maps`, (B, C, ...). Anything else is refused."""
    z = model(x)
    if isinstance(z, Tensor) and (z.numel() == len(x) if z.ndim < 2 else maps or z.ndim == 2):
        return z.float()
    found = f"shape {tuple(z.shape)}" if isinstance(z, Tensor) else f"a {type(z).__name__}"
    raise ValueError(
        f"the model returned {found}, not (batch, classes) logits. Wrap it as Logits(model):\n"
        "class Logits(torch.nn.Sequential):\n    def forward(self, x):\n"
        "        return self[0](x)[0]  # or, in place of the last [0]: ['logits'], .mean((2, 3))"
    )


def per_class(logits: Tensor) -> Tensor:
    """A binary classifier's one logit z stands for two classes, [0, z]. Others are unchanged."""
    z = logits if logits.ndim > 1 else logits.reshape(-1, 1)
    return z if z.shape[1] > 1 else torch.cat([torch.zeros_like(z), z], 1)


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A private copy of a saved state, if this file can read its format."""
    if state.get("format") != FORMAT:
        raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
    return deepcopy(state)
