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
- Batches under 32 are predicted at once, and learned from once they add up to 32.
  `configure_model(model, min_batch=1)` turns that off.
- An empty batch, or one with non-finite logits, is predicted but not learned from. Non-finite
  statistics and gradients are not applied.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim import Optimizer
from torchvision.transforms.v2 import functional as vision

__all__ = ["TRIBE", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()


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
        self.min_batch = min_batch_of(model)
        self.waiting: list[Tensor] = []  # the images of smaller batches
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)
        self.reset()

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """The teacher's logits from before the step."""
        if len(x) < self.min_batch:
            return gather(self, x)
        return self.forward_and_adapt(x)

    def forward_and_adapt(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            logits = classify(self.model, x)
        if usable(logits) and x.isfinite().all():
            if self.augment is None:
                require_unit_range(x)
            self.adapt(x, per_class(logits))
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
                now = self.model.state_dict()  # tells where each tensor has been moved to
                source = {
                    name: value.to(now.get(name, x)) for name, value in self.model_state.items()
                }
                return per_class(torch.func.functional_call(self.model, source, (x,)).float())
            return per_class(predict(self.model, x))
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

    @torch.inference_mode(False)
    def check(self, x: Tensor, output: Any = None) -> None:
        """Fail now on what an update would refuse. The runner calls this on its first batch."""
        classify(self.model, x[:2])
        if self.augment is None:
            require_unit_range(x)

    def reset(self) -> None:
        """Forget everything that was learned."""
        self.model.load_state_dict(self.model_state, strict=False)
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        self.tables: dict[tuple[str, str], list[Tensor]] = {}
        self.waiting = []

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Behind `.to()`. Reloading the optimizer's state moves it to its parameters."""
        super()._apply(*args, **kwargs)
        require_float32(self.model)
        self.optimizer.load_state_dict(self.optimizer.state_dict())
        return self

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "optimizer": self.optimizer.state_dict(),
            "generator": self.generator.get_state(),
            "tables": dict(self.tables),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = deepcopy(state)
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


def estimating_layers(model: nn.Module) -> dict[str, EstimatingBN]:
    layers = {name: m for name, m in model.named_modules() if isinstance(m, EstimatingBN)}
    if not layers:
        raise ValueError("nothing to adapt: use a model with BatchNorm, after configure_model")
    require_float32(model)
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
    if (x.isfinite() & ((x < -0.1) | (x > 1.1))).any():
        raise ValueError("images must be in [0, 1]: normalize inside the model, or pass `augment`")


def softmax_entropy(logits: Tensor) -> Tensor:
    """Entropy of each prediction, in nats: (B, C) -> (B,)."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


# Preparing the model.


def configure_model(
    model: nn.Module, all_batchnorm: bool | None = None, min_batch: int = 32
) -> nn.Module:
    """In place: convert each BatchNorm, train only scales and shifts, and turn dropout off.

    Other BatchNorms than BatchNorm2d adapt their statistics, and are trained only if nothing else
    would be. `all_batchnorm=True` always trains them, and False leaves them alone.
    `min_batch=1` treats a small batch like any other, as the published method does.
    """
    layers = find_batchnorms(model, all_batchnorm)
    if not layers:
        raise ValueError("nothing to adapt: this method needs a model with BatchNorm")
    if not all(layer.track_running_stats for layer in layers):
        raise ValueError("BatchNorm has lost its source statistics: use a freshly loaded model")
    trained = [layer for layer in layers if all_batchnorm or isinstance(layer, nn.BatchNorm2d)]
    model.eval().requires_grad_(False)
    for layer in trained or layers:
        layer.requires_grad_(True)
    for layer in layers:
        layer.__class__ = EstimatingBN  # keeps its name, tensors and hooks
    model.min_batch = min_batch  # type: ignore[assignment]
    return model


def collect_params(model: nn.Module) -> tuple[list[nn.Parameter], list[str]]:
    """The scales and shifts of the BatchNorm layers, and their names."""
    found = {
        name: parameter
        for prefix, layer in model.named_modules()
        if isinstance(layer, nn.BatchNorm2d)
        for name, parameter in layer.named_parameters(prefix, recurse=False)
        if parameter.requires_grad
    }
    if not found:
        raise ValueError("nothing to adapt: this method needs a model with BatchNorm")
    return list(found.values()), list(found)


def require_float32(model: nn.Module) -> None:
    """In 16 bits, most steps would be rounded away."""
    for name, p in model.named_parameters():
        if p.requires_grad and p.element_size() < 4:
            raise ValueError(f"{name} is {p.dtype}: keep float32 weights, and use torch.autocast")


def find_batchnorms(model: nn.Module, all_batchnorm: bool | None) -> list[Any]:
    """The BatchNorm layers whose statistics will adapt."""
    if all_batchnorm is False:
        return [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for name, layer in model.named_modules():
        if "FrozenBatchNorm" in type(layer).__name__:
            raise ValueError(
                f"{name} is a {type(layer).__name__}, which cannot adapt: replace it with"
                " nn.BatchNorm2d, or leave it frozen with all_batchnorm=False"
            )
    return [layer for layer in model.modules() if isinstance(layer, BatchNorm)]


# Small batches.


def min_batch_of(model: nn.Module) -> int:
    """What `configure_model` was given, even if the model has been wrapped since."""
    return max(getattr(part, "min_batch", 1) for part in model.modules())


def gather(method: Any, x: Tensor, *extra_loss: Any) -> Tensor:
    """Steps on a few images collapse the model. Predict them now, and learn once they add up."""
    if not method.waiting:
        method.check(x)  # with gradients on, which `are_probabilities` needs
    with torch.no_grad():
        logits = predict(method.model, x)
    if logits.ndim > 2:  # each pixel is a sample, so one image is enough (and 32 may not fit)
        method.min_batch = 1
        return method.forward_and_adapt(x, *extra_loss)
    if usable(logits):
        if any(extra_loss):
            raise ValueError(f"extra_loss needs at least min_batch={method.min_batch} images")
        method.waiting.extend(x.detach().clone())
    if len(method.waiting) >= method.min_batch:
        images, method.waiting = method.waiting, []
        method.forward_and_adapt(stack(images, like=x))
    return logits


def stack(images: list[Tensor], like: Tensor) -> Tensor:
    """Stored images as one batch, with the size, type and device of the batch `like`."""
    size, rows = like.shape[2:], [image.to(like)[None] for image in images]
    return torch.cat(
        [x if x.shape[2:] == size else F.interpolate(x, size, mode="area") for x in rows]
    )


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
    optimizer.zero_grad()
    loss.backward(inputs=params)
    return bool(nn.utils.clip_grad_norm_(params, torch.inf).isfinite())  # clips nothing


# Copies and checkpoints.


def copy_trained(model: nn.Module) -> dict[str, Tensor]:
    """What a reset must restore. Frozen weights never change, so they need no copy."""
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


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
