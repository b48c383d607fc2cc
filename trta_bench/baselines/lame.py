"""LAME: correct a batch's predictions so that images with similar features agree.

Boudiaf et al., "Parameter-free Online Test-time Adaptation", CVPR 2022.

The network never changes. Each image is linked to its nearest neighbours in the batch, and a
fixed-point iteration trades staying near the network's output against agreeing with them.

    method = lame.LAME(lame.configure_model(model))
    log_probabilities = method(x)

This is the version in FOA's code (github.com/mr-eggplant/FOA), with a symmetric kNN affinity;
the authors' own (github.com/fiveai/LAME) defaults to an RBF kernel. Departures from the former:
- Log-probabilities are returned, so that they can be used as logits.
- In a batch under 32, neighbours are mostly of other classes, so it is left uncorrected.
  `configure_model(model, min_batch=1)` turns that off.
- An image is never its own neighbour, even beside a duplicate.
- An image with non-finite logits is left out, so it cannot spoil the rest of its batch.
"""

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
        self.min_batch, self.probed = min_batch_of(model), False
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        """ln Y, the logarithm of the corrected probabilities; for a single logit, the log-odds."""
        if not self.probed:
            probe(self.model, x)
            self.probed = True
        logits, features = logits_and_features(self.model, x)
        z = per_class(logits).cpu()  # each step's test for convergence would wait for a GPU
        finite = z.isfinite().all(1)
        if len(x) < self.min_batch:
            z = z.log_softmax(1)
        elif finite.any():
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
        """There is nothing to restore."""


def last_linear(model: nn.Module) -> nn.Linear:
    """The classifier's head."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not layers:
        raise ValueError("cannot find the features: use a model that ends in an nn.Linear")
    return layers[-1]


def require_at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, not {value}")


# Preparing the model.


def configure_model(model: nn.Module, min_batch: int = 32) -> nn.Module:
    """In place: freeze everything, with dropout off. BatchNorm keeps its source statistics.

    `min_batch=1` treats a small batch like any other, as the published method does.
    """
    model.min_batch = min_batch  # type: ignore[assignment]
    return model.eval().requires_grad_(False)


# Small batches.


def min_batch_of(model: nn.Module) -> int:
    """What `configure_model` was given, even if the model has been wrapped since."""
    return max(getattr(part, "min_batch", 1) for part in model.modules())


# Predictions and gradients.


def predict(model: nn.Module, x: Tensor) -> Tensor:
    """Logits in float32: (B, C), (B,), or a map (B, C, ...) that classifies each pixel."""
    try:
        output = model(x.clone())  # autograd cannot save a tensor made in inference mode
    except RuntimeError as error:
        if x.is_floating_point():
            raise
        raise ValueError(f"the images are {x.dtype}: convert them to floating point") from error
    if not isinstance(output, Tensor):
        raise ValueError(f"the model returned a {type(output).__name__}: return only its logits")
    if len(torch.atleast_1d(output)) != len(x):  # `squeeze()` makes a lone logit a scalar
        raise ValueError(f"the model returned shape {tuple(output.shape)} for {len(x)} images")
    if are_probabilities(output):
        raise ValueError("the model returned probabilities: remove its last softmax or sigmoid")
    return output.float()


def are_probabilities(output: Tensor) -> bool:
    """Logits can lie in [0, 1] too, so look at the last operations that autograd recorded."""
    operation = output.grad_fn
    while operation and len(operation.next_functions) == 1:
        if "Log" in operation.name():  # log-probabilities serve as logits
            return False
        if operation.name().startswith(("Softmax", "Sigmoid")):
            return True
        operation = operation.next_functions[0][0]  # look behind a reshape, a cast or a mean
    return False


def classify(model: nn.Module, x: Tensor) -> Tensor:
    """`predict`, for a rule that needs one prediction an image."""
    logits = predict(model, x)
    if logits.ndim > 2:
        raise ValueError(f"the model returned a map, {tuple(logits.shape)}, not (batch, classes)")
    return logits


@torch.inference_mode(False)  # also turns gradients on
def probe(model: nn.Module, x: Tensor) -> Tensor:
    """`classify` two of the images with autograd on, which `are_probabilities` needs."""
    return classify(model, x[:2].clone().requires_grad_(x.is_floating_point())).detach()


def logits_and_features(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """What leaves the model, (B, C), and what enters its head, (B, D)."""
    seen: list[Tensor] = []
    with last_linear(model).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = classify(model, x)
    return logits, seen[-1].flatten(1).float()


def per_class(logits: Tensor) -> Tensor:
    """A binary classifier's one logit z stands for two classes, [0, z]. Others are unchanged."""
    z = logits if logits.ndim > 1 else logits.reshape(-1, 1)
    return z if z.shape[1] > 1 else torch.cat([torch.zeros_like(z), z], 1)


# Copies and checkpoints.


def check_checkpoint(method: nn.Module, saved: dict[str, Any], prefix: str, *_: Any) -> None:
    """Runs before `load_state_dict` changes anything, and refuses another network's state."""
    found = saved.get(prefix + "_extra_state", {}).get("format")
    if found != FORMAT:
        raise ValueError(f"the checkpoint has format {found}; expected {FORMAT}")
    own = method.state_dict(prefix=prefix, keep_vars=True)
    for key in sorted(own.keys() | {key for key in saved if key.startswith(prefix)}):
        if key not in own and key.endswith(("running_mean", "running_var")):
            del saved[key]  # from all_batchnorm=False: this layer now uses batch statistics
        elif key not in own or key not in saved or differs(saved[key], own[key]):
            raise ValueError(f"the checkpoint is of another network or method: see {key}")


def differs(saved: Any, own: Any) -> bool:
    """Frozen weights must be equal, or loading would undo a retraining. The rest need only fit."""
    if isinstance(own, nn.Parameter) and not own.requires_grad:
        return not torch.equal(saved.to(own), own)
    return isinstance(own, Tensor) and saved.shape != own.shape
