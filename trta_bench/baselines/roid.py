"""ROID: self-training weighted by diversity and certainty, tied to the source model's weights.

Marsden et al., "Universal Test-time Adaptation through Weight Ensembling, Diversity Weighting, and
Prior Correction", WACV 2024.

Samples that are unlike recent predictions, and confident, train the normalization layers with a
likelihood-ratio loss and agreement with an augmented view. After each step the parameters move a
little toward the source's. Logits are scaled by the batch's own class prior, which shrinks them
about C-fold: their softmax is no confidence. Images are in [0, 1].

    model = roid.configure_model(model)
    params, names = roid.collect_params(model)
    method = roid.ROID(model, torch.optim.SGD(params, lr=2.5e-4, momentum=0.9, nesterov=True))
    logits = method(x)  # predicts, then adapts

Departures from the authors' code (github.com/mariodoebler/test-time-adaptation):
- BatchNorm3d and SyncBatchNorm are adapted too.
- Batches under 32 are predicted with the source's statistics blended in, and learned from once
  they add up to 32. `configure_model(model, min_batch=1)` turns both off.
- One image, or identical ones, cannot be weighted, and are predicted but not learned from. Nor is
  an empty batch, or one with non-finite logits or gradients.
- When a single image is kept, a model with BatchNorm leaves out the augmented view.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim import Optimizer
from torchvision.transforms.v2 import functional as vision

__all__ = ["ROID", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (BatchNorm, nn.GroupNorm, nn.LayerNorm)


class ROID(nn.Module):
    """`model` predicts with the prior correction; `model.network` is the given model.

    The loss is a sum divided by `batch_size`, however many images a batch has.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        batch_size: int = 64,
        source_momentum: float = 0.99,  # the adapted weights' share, after each step
        probability_momentum: float = 0.9,
        temperature: float = 1 / 3,
        consistency: bool = True,
        prior_correction: bool = True,
        augment: Callable[[Tensor], Tensor] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_configured(model)
        require_at_least(1, batch_size=batch_size)
        require_fractions(
            source_momentum=source_momentum, probability_momentum=probability_momentum
        )
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, not {temperature}")
        self.model, self.optimizer = PriorCorrected(model, prior_correction).eval(), optimizer
        self.batch_size, self.temperature, self.consistency = batch_size, temperature, consistency
        self.source_momentum, self.probability_momentum = source_momentum, probability_momentum
        self.augment, self.seed = augment, seed
        self.generator = torch.Generator().manual_seed(seed)
        self.has_batchnorm = any(isinstance(layer, BatchNorm) for layer in model.modules())
        self.average: Tensor | None = None  # of the probabilities, (C,); None is uniform
        self.model_state = copy_trained(self.model)
        self.optimizer_state = deepcopy(optimizer.state_dict())
        self.min_batch = min_batch_of(model)
        self.waiting: list[Tensor] = []  # the images of smaller batches
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """Corrected logits from before the step."""
        if len(x) < self.min_batch:
            return gather(self, x)
        return self.forward_and_adapt(x)

    def forward_and_adapt(self, x: Tensor) -> Tensor:
        logits = classify(self.model.network, x)
        if usable(logits):
            if self.consistency and self.augment is None:
                require_unit_range(x)
            self.adapt(x, per_class(logits))
        return self.model.correct(logits.detach())

    def adapt(self, x: Tensor, logits: Tensor) -> None:
        probs = logits.detach().softmax(1)
        uniform = torch.full_like(probs[0], 1 / probs.shape[1])
        average = uniform if self.average is None else self.average.to(probs)
        diversity = stretch(1 - torch.cosine_similarity(average[None], probs))
        certainty = stretch(-softmax_entropy(logits.detach()))
        weight = torch.exp(diversity * certainty / self.temperature)
        if not usable(weight):  # nothing tells the images apart
            return
        (kept,) = torch.where(diversity >= diversity.mean())

        losses = soft_likelihood_ratio(logits[kept])
        if self.consistency and (len(kept) > 1 or not self.has_batchnorm):
            x = self.augment(x[kept]) if self.augment else reflected_view(x[kept], self.generator)
            with unblended(self.model):
                view_logits = predict(self.model.network, x)
            losses = losses + symmetric_cross_entropy(logits[kept], view_logits)
        if backward((weight[kept] * losses).sum() / self.batch_size, self.optimizer):
            self.optimizer.step()
            self.average = probs.mean(0).lerp(average, self.probability_momentum)
            for name, source in self.model_state.items():
                now = self.model.get_parameter(name).detach()
                now.lerp_(source.to(now), 1 - self.source_momentum)
        self.optimizer.zero_grad()

    @torch.inference_mode(False)
    def check(self, x: Tensor, output: Any = None) -> None:
        """Fail now on what an update would refuse. The runner calls this on its first batch."""
        classify(self.model, x[:2])
        if self.consistency and self.augment is None:
            require_unit_range(x)

    def reset(self) -> None:
        """Forget everything that was learned."""
        self.model.load_state_dict(self.model_state, strict=False)
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        self.average = None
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
            "average": self.average,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = deepcopy(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())
        self.average = state["average"]


class PriorCorrected(nn.Module):
    """A network whose logits are scaled by the smoothed class frequencies of their own batch."""

    def __init__(self, network: nn.Module, enabled: bool) -> None:
        super().__init__()
        self.network, self.enabled = network, enabled

    def forward(self, x: Tensor) -> Tensor:
        return self.correct(classify(self.network, x))

    def correct(self, logits: Tensor) -> Tensor:
        if not (self.enabled and logits.numel()):
            return logits
        z = per_class(logits)
        prior = z.softmax(1).nanmean(0)
        smoothing = 1 / min(z.shape) / prior.max()
        prior = (prior + smoothing) / (1 + smoothing * len(prior))
        return logits * (prior if z.shape == logits.shape else prior[1])


def stretch(scores: Tensor) -> Tensor:
    """From the batch's lowest score at 0 to its highest at 1; NaN if all are equal."""
    return (scores - scores.min()) / (scores.max() - scores.min())


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    """Unlike entropy, it keeps a gradient on confident samples, up to 0.99: (B, C) -> (B,)."""
    probs = logits.softmax(1).clamp_max(0.99)
    return -(probs * (probs / (1 - probs) + 1e-5).log()).sum(1)


def reflected_view(x: Tensor, generator: torch.Generator) -> Tensor:
    """Colour jitter, a small warp that reflects the borders, and a flip; one draw for the batch."""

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
        view = vision.pad(view, [width // 2, height // 2], padding_mode="reflect")
        shift = [float(round(uniform(-side / 8, side / 8))) for side in (width, height)]
        bilinear = vision.InterpolationMode.BILINEAR
        view = vision.affine(view, uniform(-15, 15), shift, uniform(0.9, 1.1), [0, 0], bilinear)
        view = vision.center_crop(view, [height, width])
    return (view.flip(-1) if uniform(0, 1) < 0.5 else view).clamp(0, 1).to(x.dtype)


def soft_cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """Cross-entropy of each prediction against the softmax of `target`: (B, C) -> (B,)."""
    return -(per_class(target).softmax(1) * per_class(logits).log_softmax(1)).sum(1)


def symmetric_cross_entropy(a: Tensor, b: Tensor) -> Tensor:
    """The mean of both directions: (B, C) -> (B,)."""
    return (soft_cross_entropy(a, b) + soft_cross_entropy(b, a)) / 2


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
    """In place: train normalization layers only, on test-batch statistics, with dropout off.

    Other BatchNorms than BatchNorm2d adapt their statistics, and are trained only if nothing else
    would be. `all_batchnorm=True` always trains them, and False leaves them alone.
    `min_batch=1` treats a small batch like any other, as the published method does.
    """
    batchnorms = find_batchnorms(model, all_batchnorm)
    use_batch_statistics(batchnorms)
    trained = [layer for layer in model.modules() if isinstance(layer, NORMS)]
    if all_batchnorm or not trained:
        trained += batchnorms
    model.eval().requires_grad_(False)
    for layer in trained:
        layer.requires_grad_(True)
    for part in model.modules():  # for `choose_statistics`, and for a method to read
        part.min_batch = min_batch  # type: ignore[assignment]
    return model


def collect_params(model: nn.Module) -> tuple[list[nn.Parameter], list[str]]:
    """The scales and shifts to be trained, and their names."""
    found = {
        name: parameter
        for prefix, layer in model.named_modules()
        if isinstance(layer, (BatchNorm, *NORMS))
        for name, parameter in layer.named_parameters(prefix, recurse=False)
        if parameter.requires_grad
    }
    if not found:
        raise ValueError(
            "nothing to adapt: configure a model with BatchNorm, GroupNorm or LayerNorm"
        )
    return list(found.values()), list(found)


def require_configured(model: nn.Module) -> None:
    """Fail unless something is trained and BatchNorm uses the batch's statistics."""
    stored = any(isinstance(m, nn.BatchNorm2d) and m.track_running_stats for m in model.modules())
    if stored or not any(p.requires_grad for p in model.parameters()):
        raise ValueError("the model is not ready to adapt: call configure_model(model) first")
    require_float32(model)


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


def use_batch_statistics(batchnorms: list[Any]) -> None:
    """Keep each layer's statistics aside, as `source_mean` and `source_var`."""
    for layer in batchnorms:
        if layer.track_running_stats:
            layer.register_buffer("source_mean", layer.running_mean, persistent=False)
            layer.register_buffer("source_var", layer.running_var, persistent=False)
            del layer.running_mean, layer.running_var  # from here on they are plain attributes
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
            layer.register_forward_pre_hook(choose_statistics)


# Small batches.


def choose_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
    """Before each pass. A small batch's statistics are noisy, so blend in the source's."""
    (x,) = inputs
    mean, var = None, None  # BatchNorm then uses the batch's own
    if x.numel() <= layer.num_features:  # one value a channel has no variance
        mean, var = layer.source_mean, layer.source_var
    elif len(x) < layer.min_batch:
        share = len(x) / (len(x) + layer.min_batch)  # the source counts as so many images
        mean, var = layer.source_mean.clone(), layer.source_var.clone()
        F.batch_norm(x.detach(), mean, var, training=True, momentum=share)  # blends in place
        var += (1 / share - 1) * (mean - layer.source_mean) ** 2  # the spread between the two
    layer.running_mean, layer.running_var = mean, var


@contextmanager
def unblended(model: Any) -> Iterator[None]:
    """In this block BatchNorm uses the batch's own statistics, however small the batch."""
    sizes = {layer: layer.min_batch for layer in model.modules() if hasattr(layer, "source_mean")}
    try:
        for layer in sizes:
            layer.min_batch = 1
        yield
    finally:
        for layer, size in sizes.items():
            layer.min_batch = size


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
