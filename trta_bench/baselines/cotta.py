"""CoTTA: a student learns from a slowly moving teacher, and is kept near its source weights.

Wang et al., "Continual Test-Time Domain Adaptation", CVPR 2022.

The teacher predicts, averaging over augmented views whenever the source model is unsure of the
batch. The student takes a step toward that prediction, the teacher follows the student, and a few
of the student's weights, picked at random, return to their source values. Images are in [0, 1].

    model = cotta.configure_model(model)
    params, names = cotta.collect_params(model)
    method = cotta.CoTTA(model, torch.optim.SGD(params, lr=0.01, momentum=0.9, nesterov=True))
    logits = method(x)  # predicts, then adapts

Departures from the authors' code (github.com/qinenergy/cotta):
- Views are computed only when they are used, and dropout stays off.
- An empty batch, or one with non-finite logits or gradients, is predicted but not learned from.
- `method.model` is the teacher without the averaging, which is what a serving copy answers with.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any
from warnings import warn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.transforms.v2 import functional as vision

__all__ = ["CoTTA", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class CoTTA(nn.Module):
    """The given model becomes `student`; `model` is the teacher and `anchor` the source model."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        confidence_threshold: float = 0.1,  # CIFAR-100: 0.72
        restore_probability: float = 0.001,  # CIFAR-100: 0.01
        teacher_momentum: float = 0.999,
        views: int = 32,
        symmetric: bool = True,  # CIFAR-100: False
        affine_only: bool = False,  # LPR's copy: True
        augment: Callable[[Tensor], Tensor] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_configured(model)
        require_at_least(1, views=views)
        require_fractions(
            confidence_threshold=confidence_threshold,
            restore_probability=restore_probability,
            teacher_momentum=teacher_momentum,
        )
        if affine_only:
            freeze_all_but_norms(model)
        self.student, self.optimizer = model.eval(), optimizer
        self.model = copy_sharing_frozen(model)  # its requires_grad marks what changes
        self.anchor = copy_sharing_frozen(model).requires_grad_(False)
        self.confidence_threshold, self.views = confidence_threshold, views
        self.restore_probability, self.teacher_momentum = restore_probability, teacher_momentum
        self.symmetric, self.augment = symmetric, augment
        self.seed, self.generator = seed, torch.Generator().manual_seed(seed)
        self.optimizer_state = deepcopy(optimizer.state_dict())

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """The teacher's logits from before the step."""
        with torch.no_grad():
            source_logits = per_class(predict(self.anchor, x))
            if not usable(source_logits):
                return self.model(x).float()
            if self.augment is None:
                require_unit_range(x)
            if source_logits.softmax(1).amax(1).mean() < self.confidence_threshold:
                views = [self.model(self.view(x)).float() for _ in range(self.views)]
                target = torch.stack(views).mean(0)
            else:
                target = self.model(x).float()
        self.adapt(x.clone(), target)  # autograd cannot save an inference tensor
        return target

    def adapt(self, x: Tensor, target: Tensor) -> None:
        loss = symmetric_cross_entropy if self.symmetric else soft_cross_entropy
        if backward(loss(target, self.student(x).float()).mean(), self.optimizer):
            self.optimizer.step()
            follow(self.model, self.student, self.teacher_momentum)
            self.restore()
        self.optimizer.zero_grad()
        torch.clear_autocast_cache()  # a caller's autocast would go on using the old weights

    @torch.no_grad()
    def restore(self) -> None:
        """Return each trained scalar of the student to its source value, with a small chance."""
        for now, source in zip(self.student.parameters(), self.anchor.parameters(), strict=True):
            if now.requires_grad:
                generator = spawn(self.generator, now.device)
                draws = torch.rand(now.shape, generator=generator, device=now.device)
                now.copy_(torch.where(draws < self.restore_probability, source, now))

    def view(self, x: Tensor) -> Tensor:
        return self.augment(x) if self.augment else random_view(x, self.generator)

    def reset(self) -> None:
        """Forget everything that was learned."""
        self.student.load_state_dict(self.anchor.state_dict())
        self.model.load_state_dict(self.anchor.state_dict())
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        torch.clear_autocast_cache()

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "optimizer": self.optimizer.state_dict(),
            "generator": self.generator.get_state(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = checked(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())


def soft_cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """Cross-entropy of each prediction against the softmax of `target`: (B, C) -> (B,)."""
    return -(per_class(target).softmax(1) * per_class(logits).log_softmax(1)).sum(1)


def symmetric_cross_entropy(a: Tensor, b: Tensor) -> Tensor:
    """The mean of both directions: (B, C) -> (B,)."""
    return (soft_cross_entropy(a, b) + soft_cross_entropy(b, a)) / 2


def follow(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """Move the teacher's trained parameters toward the student's: a moving average."""
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        if fast.requires_grad:
            slow.detach().lerp_(fast.detach(), 1 - momentum)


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
    """In place: train every weight and bias, on test-batch statistics, with dropout off."""
    model.eval().requires_grad_(False)
    for parameter in collect_params(model)[0]:
        parameter.requires_grad_(True)
    for layer in choose_batchnorms(model, all_batchnorm):
        layer.adapted = True
        if layer.track_running_stats:
            layer.register_buffer("source_mean", layer.running_mean, persistent=False)
            layer.register_buffer("source_var", layer.running_var, persistent=False)
            del layer.running_mean, layer.running_var  # from here on they are plain attributes
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
            layer.register_forward_pre_hook(choose_statistics)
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


def adaptable(layer: nn.Module) -> bool:
    return isinstance(layer, NORMS) or isinstance(layer, BATCHNORMS) and hasattr(layer, "adapted")


def choose_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
    """Use the batch's statistics (None), unless one value per channel leaves it without any."""
    alone = inputs[0].numel() == layer.num_features
    layer.running_mean = layer.source_mean if alone else None
    layer.running_var = layer.source_var if alone else None


def collect_params(model: nn.Module) -> tuple[list[nn.Parameter], list[str]]:
    """Every weight and bias, and their names. A ViT's tokens and positions are not among them."""
    found = {n: p for n, p in model.named_parameters() if n.split(".")[-1] in ("weight", "bias")}
    if not found:
        raise ValueError("nothing to adapt: the model has no weights or biases")
    return list(found.values()), list(found)


def freeze_all_but_norms(model: nn.Module) -> None:
    """Leave only the normalization layers to be trained."""
    if not any(map(adaptable, model.modules())):
        raise ValueError("affine_only needs BatchNorm2d, GroupNorm, LayerNorm or `all_batchnorm`")
    for layer in model.modules():
        if not adaptable(layer):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)


def spawn(generator: torch.Generator, device: torch.device) -> torch.Generator:
    """A generator on `device` for large draws, seeded so that only its parent needs saving."""
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), generator=generator)))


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


def copy_sharing_frozen(model: nn.Module) -> nn.Module:
    """A copy that costs only the trained parameters and the buffers."""
    shared: dict[int, Tensor] = {id(p): p for p in model.parameters() if not p.requires_grad}
    # deepcopy refuses the weights that weight_norm, spectral_norm and prune compute at each pass.
    attributes = [value for layer in model.modules() for value in vars(layer).values()]
    shared |= {id(t): t.detach() for t in attributes if isinstance(t, Tensor) and t.grad_fn}
    return deepcopy(model, shared)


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


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A private copy of a saved state, if this file can read its format."""
    if state.get("format") != FORMAT:
        raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
    return deepcopy(state)
