"""TRIBE: self-training with BatchNorm statistics that weigh every class equally.

Su et al., "Towards Real-World Test-Time Adaptation: Tri-net Self-Training with Balanced
Normalization", AAAI 2024.

Each BatchNorm tracks a mean and variance for every predicted class and pools them evenly, so a
skewed stream cannot drag it along. On confident images a student learns the teacher's labels from
augmented views, while an anchor holds the teacher near the source model. Images are in [0, 1].

    model = tribe.configure_model(model)
    params, names = tribe.collect_params(model)
    method = tribe.TRIBE(model, torch.optim.Adam(params, lr=5e-4))
    logits = method(x)  # predicts, then adapts

Departures from the authors' code (github.com/Gorilla-Lab-SCUT/TRIBE):
- One network plays all three roles. The per-class tables stay outside it, so a serving copy gets
  only the teacher's pooled statistics.
- Dropout stays off, and an activation that timm has fused into a BatchNorm is kept.
- An empty batch, or one with non-finite logits, is predicted but not learned from. Non-finite
  statistics and gradients are not applied.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any
from warnings import warn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.transforms.v2 import functional as vision

__all__ = ["TRIBE", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (nn.BatchNorm2d,)
BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class TRIBE(nn.Module):
    """`tables[role, layer]` holds the class means and variances, each (classes, channels)."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        statistics_rate: float = 0.5,  # eta; CIFAR-100: 0.05
        shared_fraction: float = 0.5,  # gamma, the part of a move all classes make; CIFAR-100: 0.1
        entropy_fraction: float = 0.4,  # H0, in units of ln(classes); CIFAR-100: 0.2
        lambda_anchor: float = 0.5,
        augment: Callable[[Tensor], Tensor] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.layers = estimating_layers(model)
        require_at_least(0, lambda_anchor=lambda_anchor)
        require_fractions(
            statistics_rate=statistics_rate,
            shared_fraction=shared_fraction,
            entropy_fraction=entropy_fraction,
        )
        self.model, self.optimizer = model.eval(), optimizer
        self.statistics_rate, self.shared_fraction = statistics_rate, shared_fraction
        self.entropy_fraction, self.lambda_anchor = entropy_fraction, lambda_anchor
        self.augment, self.seed, self.generator = augment, seed, torch.Generator()
        self.model_state = copy_trained(model) | {n: b.clone() for n, b in model.named_buffers()}
        self.optimizer_state = deepcopy(optimizer.state_dict())
        self.reset()

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """The teacher's logits from before the step."""
        with torch.no_grad():
            logits = predict(self.model, x, maps=False)
        if usable(logits) and x.isfinite().all():
            if self.augment is None:
                require_unit_range(x)
            self.adapt(x.clone(), per_class(logits))  # autograd cannot save an inference tensor
        return logits

    def adapt(self, x: Tensor, logits: Tensor) -> None:
        with torch.no_grad():
            anchor = self.balanced_pass("anchor", x, logits)
        teacher = self.balanced_pass("teacher", x, logits)
        student = self.balanced_pass("student", self.view(x), logits)
        losses = F.cross_entropy(student, teacher.argmax(1), reduction="none")
        losses = losses + self.lambda_anchor * (teacher - anchor).square().mean(1)
        confident = softmax_entropy(teacher) < self.entropy_fraction * math.log(logits.shape[1])
        # With none confident the gradient is zero, and the optimizer still coasts on its momentum.
        loss = losses.where(confident, 0).sum() / confident.sum().clamp_min(1)
        if backward(loss, self.optimizer):
            self.optimizer.step()
        self.optimizer.zero_grad()

    def balanced_pass(self, role: str, x: Tensor, logits: Tensor) -> Tensor:
        """A pass that updates this role's statistics, filing each image as `logits` label it."""
        groups = logits.argmax(1).unique(return_inverse=True, return_counts=True)
        try:
            for name, layer in self.layers.items():
                layer.estimate = partial(self.balance, role, name, logits.shape[1], groups)
            if role == "anchor":
                source = {name: value.to(x.device) for name, value in self.model_state.items()}
                return per_class(torch.func.functional_call(self.model, source, (x,)).float())
            return per_class(self.model(x).float())
        finally:
            for layer in self.layers.values():
                layer.estimate = None

    def balance(
        self, role: str, name: str, classes: int, groups: tuple[Tensor, ...], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update one layer's tables with its input, and pool them. Gradients flow back to `x`."""
        present, group, counts = groups  # the batch's classes, each image's among them, their sizes
        source = [self.model_state[f"{name}.running_{kind}"] for kind in ("mean", "var")]
        tables = self.tables.get((role, name), source)
        means, variances = old = [table.to(x).expand(classes, -1) for table in tables]

        image_var, image_mean = torch.var_mean(x, 2, correction=0)  # (B, channels)
        offset = image_mean - means[present[group]]
        weight = (1 / counts).clamp_max(self.statistics_rate)[:, None]
        share, zeros = weight * counts[:, None], x.new_zeros(len(present), x.shape[1])
        drift = weight * zeros.index_add(0, group, offset)
        spread = weight * zeros.index_add(0, group, image_var + offset**2) - drift**2

        gamma = self.shared_fraction
        means = means.index_add(0, present, drift, alpha=1 - gamma) + gamma * drift.mean(0)
        change = spread - share * variances[present]
        variances = variances.index_add(0, present, change, alpha=1 - gamma)
        variances = (1 - gamma * share.mean()) * variances + gamma * spread.mean(0)
        mean, var = means.mean(0), variances.mean(0) + means.var(0)

        finite, layer = var.isfinite().all(), self.layers[name]  # an `if` would wait for the GPU
        with torch.no_grad():
            self.tables[role, name] = [means.where(finite, old[0]), variances.where(finite, old[1])]
            if role == "teacher":
                layer.running_mean.copy_(mean.where(finite, layer.running_mean))
                layer.running_var.copy_(var.where(finite, layer.running_var))
        return mean, var

    def view(self, x: Tensor) -> Tensor:
        return self.augment(x) if self.augment else random_view(x, self.generator)

    def reset(self) -> None:
        """Forget everything that was learned."""
        self.model.load_state_dict(self.model_state, strict=False)
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        self.tables: dict[tuple[str, str], list[Tensor]] = {}

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "optimizer": self.optimizer.state_dict(),
            "generator": self.generator.get_state(),
            "tables": dict(self.tables),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = checked(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())
        self.tables = state["tables"]


class EstimatingBN(nn.BatchNorm2d):
    """Any kind of BatchNorm. While `estimate` is set, it supplies the statistics."""

    running_mean: Tensor
    running_var: Tensor
    estimate: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None  # of (B, channels, places)

    def forward(self, x: Tensor) -> Tensor:
        act = getattr(self, "act", lambda y: y)  # timm fuses activations into some BatchNorms
        if self.estimate is None:
            stored = self.running_mean, self.running_var
            return act(F.batch_norm(x, *stored, self.weight, self.bias, eps=self.eps))
        mean, var = self.estimate(x[..., None].flatten(2).float())
        weight, bias = (self.weight, self.bias) if self.affine else (1.0, 0.0)
        scale = weight * (var + self.eps).rsqrt()  # F.batch_norm would pass these no gradient
        shift, shape = bias - mean * scale, [-1] + [1] * (x.ndim - 2)
        return act(torch.addcmul(shift.view(shape), x, scale.view(shape)).to(x.dtype))


def softmax_entropy(logits: Tensor) -> Tensor:
    """Entropy of each prediction, in nats: (B, C) -> (B,)."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def random_view(x: Tensor, generator: torch.Generator) -> Tensor:
    """Colour jitter, a small warp, blur, a mirror and noise; one draw serves the whole batch."""

    def uniform(low: float, high: float) -> float:
        return low + (high - low) * torch.rand((), generator=generator).item()

    jitters = [
        lambda x: vision.adjust_brightness(x, uniform(0.6, 1.4)),
        lambda x: vision.adjust_contrast(x, uniform(0.7, 1.3)),
        lambda x: vision.adjust_saturation(x, uniform(0.5, 1.5)),
        lambda x: vision.adjust_hue(x, uniform(-0.06, 0.06)),
        lambda x: vision.adjust_gamma(x.clamp(1e-8, 1), uniform(0.7, 1.3)),
    ]
    height, width = x.shape[-2:]
    with torch.autocast(x.device.type, enabled=False):  # a low-precision grid would tear the image
        view = x.float().clamp(0, 1)
        for index in torch.randperm(len(jitters), generator=generator).tolist():
            view = jitters[index](view)
        view = vision.pad(view, [width // 2, height // 2], padding_mode="edge")
        shift = [float(round(uniform(-side / 8, side / 8))) for side in (width, height)]
        bilinear = vision.InterpolationMode.BILINEAR
        view = vision.affine(view, uniform(-15, 15), shift, uniform(0.9, 1.1), [0, 0], bilinear)
        view = vision.center_crop(view, [height + 4, width + 4])  # all that the blur reaches
        view = vision.gaussian_blur(view, [5, 5], [uniform(0.001, 0.5)])[..., 2:-2, 2:-2]
    if uniform(0, 1) < 0.5:
        view = view.flip(-1)
    noise_generator = torch.Generator(x.device).manual_seed(int(uniform(0, 2**31)))
    noise = torch.randn(view.shape, generator=noise_generator, device=x.device)
    return (view + 0.005 * noise).clamp(0, 1).to(x.dtype)


def configure_model(model: nn.Module, all_batchnorm: bool | None = None) -> nn.Module:
    """In place: convert each BatchNorm, train only its scale and shift, and turn dropout off."""
    if all_batchnorm is None and not any(isinstance(layer, NORMS) for layer in model.modules()):
        all_batchnorm = True  # the model has nothing else to adapt
    layers = choose_batchnorms(model, all_batchnorm)
    if not layers:
        raise ValueError("nothing to adapt: this method needs a model with BatchNorm")
    if not all(layer.track_running_stats for layer in layers):
        raise ValueError("BatchNorm has lost its source statistics: use a freshly loaded model")
    model.eval().requires_grad_(False)
    for layer in layers:
        layer.requires_grad_(True).__class__ = EstimatingBN  # keeps its name, tensors and hooks
    return model


def choose_batchnorms(model: nn.Module, all_batchnorm: bool | None) -> list[Any]:
    """Each BatchNorm2d, and the other kinds if `all_batchnorm`. With None, warn of those left."""
    found = [layer for layer in model.modules() if isinstance(layer, BATCHNORMS)]
    chosen = [layer for layer in found if all_batchnorm or isinstance(layer, nn.BatchNorm2d)]
    left = {type(m).__name__ for m in found if m not in chosen and m.track_running_stats}
    if left and all_batchnorm is None:
        remedy = "to adapt them, call configure_model(model, all_batchnorm=True)"
        warn(f"{' and '.join(sorted(left))} layers keep source statistics: {remedy}", stacklevel=3)
    return chosen


def collect_params(model: nn.Module) -> tuple[list[nn.Parameter], list[str]]:
    """The scales and shifts of the BatchNorm layers, and their names."""
    found = {
        name: parameter
        for prefix, layer in model.named_modules()
        if isinstance(layer, nn.BatchNorm2d)
        for name, parameter in layer.named_parameters(prefix, recurse=False)
    }
    if not found:
        raise ValueError("nothing to adapt: this method needs a model with BatchNorm")
    return list(found.values()), list(found)


def estimating_layers(model: nn.Module) -> dict[str, EstimatingBN]:
    layers = {name: m for name, m in model.named_modules() if isinstance(m, EstimatingBN)}
    if not layers:
        raise ValueError("nothing to adapt: use a model with BatchNorm, after configure_model")
    return layers


def require_at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, not {value}")


def require_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be between 0 and 1, not {value}")


def require_unit_range(x: Tensor) -> None:
    """The augmentation would clamp other images without a word."""
    if ((x < -0.1) | (x > 1.1)).any():
        raise ValueError("images must be in [0, 1]: normalize inside the model, or pass `augment`")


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


def usable(logits: Tensor) -> bool:
    """Whether there is anything to learn from. One NaN would spoil every later prediction."""
    return logits.numel() > 0 and bool(logits.isfinite().all())


def backward(loss: Tensor, optimizer: Optimizer) -> bool:
    """Give the optimizer's parameters fresh gradients, and tell whether those are finite."""
    params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    eps = optimizer.param_groups[0].get("eps")
    if isinstance(eps, float) and eps < 6e-8 and any(p.dtype == torch.float16 for p in params):
        raise ValueError(f"eps={eps} is 0 in float16: use SGD, or float32 weights under autocast")
    optimizer.zero_grad()
    loss.backward(inputs=params)
    return bool(nn.utils.clip_grad_norm_(params, torch.inf).isfinite())  # clips nothing


def copy_trained(model: nn.Module) -> dict[str, Tensor]:
    """What a reset must restore. Frozen weights never change, so they need no copy."""
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A private copy of a saved state, if this file can read its format."""
    if state.get("format") != FORMAT:
        raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
    return deepcopy(state)
