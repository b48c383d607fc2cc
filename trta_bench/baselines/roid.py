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
- One image, or identical ones, cannot be weighted, and are predicted but not learned from. Nor is
  an empty batch, or one with non-finite logits or gradients.
- When a single image is kept, a model with BatchNorm leaves out the augmented view.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.transforms.v2 import functional as vision

__all__ = ["ROID", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
NORMS = (*BATCHNORMS, nn.GroupNorm, nn.LayerNorm)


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
        self.has_batchnorm = any(isinstance(layer, BATCHNORMS) for layer in model.modules())
        self.average: Tensor | None = None  # of the probabilities, (C,); None is uniform
        self.model_state = copy_trained(self.model)
        self.optimizer_state = deepcopy(optimizer.state_dict())

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """Corrected logits from before the step."""
        x = x.clone()  # autograd cannot save an inference tensor
        logits = predict(self.model.network, x, maps=False)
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
            losses = losses + symmetric_cross_entropy(logits[kept], self.model.network(x).float())
        if backward((weight[kept] * losses).sum() / self.batch_size, self.optimizer):
            self.optimizer.step()
            self.average = probs.mean(0).lerp(average, self.probability_momentum)
            for name, source in self.model_state.items():
                now = self.model.get_parameter(name).detach()
                now.lerp_(source.to(now), 1 - self.source_momentum)
        self.optimizer.zero_grad()

    def reset(self) -> None:
        """Forget everything that was learned."""
        self.model.load_state_dict(self.model_state, strict=False)
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        self.average = None

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "optimizer": self.optimizer.state_dict(),
            "generator": self.generator.get_state(),
            "average": self.average,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = checked(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())
        self.average = state["average"]


class PriorCorrected(nn.Module):
    """A network whose logits are scaled by the smoothed class frequencies of their own batch."""

    def __init__(self, network: nn.Module, enabled: bool) -> None:
        super().__init__()
        self.network, self.enabled = network, enabled

    def forward(self, x: Tensor) -> Tensor:
        return self.correct(predict(self.network, x, maps=False))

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


def softmax_entropy(logits: Tensor) -> Tensor:
    """Entropy of each prediction, in nats: (B, C) -> (B,)."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def configure_model(model: nn.Module) -> nn.Module:
    """In place: train normalization layers only, on test-batch statistics, with dropout off."""
    model.eval().requires_grad_(False)
    layer: Any
    for layer in model.modules():
        if isinstance(layer, NORMS):
            layer.requires_grad_(True)
        if isinstance(layer, BATCHNORMS) and layer.track_running_stats:
            layer.register_buffer("source_mean", layer.running_mean, persistent=False)
            layer.register_buffer("source_var", layer.running_var, persistent=False)
            del layer.running_mean, layer.running_var  # from here on they are plain attributes
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
            layer.register_forward_pre_hook(choose_statistics)
    return model


def choose_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
    """Use the batch's statistics (None), unless one value per channel leaves it without any."""
    alone = inputs[0].numel() == layer.num_features
    layer.running_mean = layer.source_mean if alone else None
    layer.running_var = layer.source_var if alone else None


def collect_params(model: nn.Module) -> tuple[list[nn.Parameter], list[str]]:
    """The scales and shifts of the normalization layers, and their names."""
    found = {
        name: parameter
        for prefix, layer in model.named_modules()
        if isinstance(layer, NORMS)
        for name, parameter in layer.named_parameters(prefix, recurse=False)
    }
    if not found:
        raise ValueError("nothing to adapt: use a model with BatchNorm, GroupNorm or LayerNorm")
    return list(found.values()), list(found)


def require_configured(model: nn.Module) -> None:
    """Fail unless something is trained and BatchNorm uses the batch's statistics."""
    stored = any(isinstance(m, nn.BatchNorm2d) and m.track_running_stats for m in model.modules())
    if stored or not any(p.requires_grad for p in model.parameters()):
        raise ValueError("the model is not ready to adapt: call configure_model(model) first")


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
