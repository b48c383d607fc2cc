"""T3A: replace the classifier's head with prototypes of confidently predicted test images.

Iwasawa and Matsuo, "Test-Time Classifier Adjustment Module for Model-Agnostic Domain
Generalization", NeurIPS 2021.

The frozen head labels each feature, and each class keeps its lowest-entropy features as supports,
starting from the head's own rows. An image is scored against the mean direction of each class.

    method = t3a.T3A(t3a.configure_model(model))
    logits = method(x)  # adapts, then predicts

Departures from the version in FOA's code (github.com/mr-eggplant/FOA):
- Supports are chosen by two sorts, not a loop over classes, so timings are not comparable.
- `supports_per_class=None` keeps everything. Of two equal entropies the older support stays.
- The caller's network keeps its head.
- An empty batch, or one with non-finite logits, is predicted but not learned from.
"""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["T3A", "configure_model"]

FORMAT = 1  # of state_dict()


class T3A(nn.Module):
    """`model` predicts with the present prototypes; `model.network` is the original."""

    supports: Tensor  # (N, D), of unit length
    labels: Tensor
    entropies: Tensor

    def __init__(self, model: nn.Module, *, supports_per_class: int | None = 20) -> None:
        super().__init__()
        if supports_per_class is not None:
            require_at_least(1, supports_per_class=supports_per_class)
        self.model = PrototypeClassifier(model).eval()
        self.supports_per_class = supports_per_class
        self.probed = False
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)
        self.reset()

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        """Logits from after the update: a batch helps to classify itself."""
        if not self.probed:
            self.check(x)
            self.probed = True
        logits, features = logits_and_features(self.model.network, x)
        if usable(logits):
            self.adapt(per_class(logits), features)
        return self.model.score(logits, features)

    def adapt(self, logits: Tensor, features: Tensor) -> None:
        supports = torch.cat([self.supports.to(features.device), F.normalize(features)])
        labels = torch.cat([self.labels.to(features.device), logits.argmax(1)])
        entropies = torch.cat([self.entropies.to(features.device), softmax_entropy(logits)])
        keep = most_confident(labels, entropies, self.supports_per_class or len(labels))
        self.supports, self.labels, self.entropies = supports[keep], labels[keep], entropies[keep]
        sums = supports.new_zeros(max(len(self.model.prototypes), 2), supports.shape[1])
        means = F.normalize(sums.index_add_(0, self.labels, self.supports))  # 0 without supports
        self.model.prototypes.copy_(means if len(self.model.prototypes) > 1 else means.diff(dim=0))

    @torch.inference_mode(False)
    def check(self, x: Tensor, output: Any = None) -> None:
        """Fail now on what an update would refuse. The runner calls this on its first batch."""
        probe(self.model.network, x)

    @torch.no_grad()
    def reset(self) -> None:
        """Start again from the head's rows, each filed under the class the head gives it."""
        head = last_linear(self.model.network)
        self.supports = torch.empty(0, head.in_features)
        self.labels = torch.empty(0, dtype=torch.long)
        self.entropies = torch.empty(0)
        with torch.autocast(self.model.prototypes.device.type, enabled=False):
            head(next(head.parameters()).new_zeros(head.in_features))  # renews a computed weight
            rows = head.weight if len(head.weight) > 1 else torch.cat([-head.weight, head.weight])
            self.adapt(per_class(head(rows).float()), rows.float())

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": FORMAT, "supports": [self.supports, self.labels, self.entropies]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.supports, self.labels, self.entropies = deepcopy(state)["supports"]


class PrototypeClassifier(nn.Module):
    """A frozen network whose features are scored against one prototype for each class.

    For a single logit, `prototypes` holds the difference of the two.
    """

    prototypes: Tensor

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, head = network, last_linear(network)
        device = next(head.parameters()).device
        self.register_buffer("prototypes", torch.zeros(head.weight.shape, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return self.score(*logits_and_features(self.network, x))

    def score(self, logits: Tensor, features: Tensor) -> Tensor:
        """What takes the place of the head's `logits`."""
        with torch.autocast(features.device.type, enabled=False):
            scores = features @ self.prototypes.float().T
        return scores if logits.ndim == 2 else scores.view_as(logits)


def most_confident(labels: Tensor, entropies: Tensor, limit: int) -> Tensor:
    """Indices of each label's `limit` lowest entropies. The earlier entry wins a tie."""
    order = entropies.argsort(stable=True)
    grouped, regroup = labels[order].sort(stable=True)
    rank = torch.arange(len(labels), device=labels.device) - torch.searchsorted(grouped, grouped)
    return order[regroup][rank < limit]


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


def softmax_entropy(logits: Tensor) -> Tensor:
    """Entropy of each prediction, in nats: (B, C) -> (B,)."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


# Preparing the model.


def configure_model(model: nn.Module) -> nn.Module:
    """In place: freeze everything, with dropout off. BatchNorm keeps its source statistics."""
    return model.eval().requires_grad_(False)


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


def usable(logits: Tensor) -> bool:
    """Whether there is anything to learn from. One NaN would spoil every later prediction."""
    return logits.numel() > 0 and bool(logits.isfinite().all())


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
