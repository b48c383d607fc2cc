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
- `confidence_threshold` follows the class count, through the three values that they use.
- Batches under 32 are predicted with the source's statistics blended in, and learned from once
  they add up to 32. `configure_model(model, min_batch=1)` turns both off.
- An empty batch, or one with non-finite logits or gradients, is predicted but not learned from.
- `method.model` is the teacher without the averaging, which is what a serving copy answers with.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim import Optimizer
from torchvision.transforms.v2 import functional as vision

__all__ = ["CoTTA", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (BatchNorm, nn.GroupNorm, nn.LayerNorm)


class CoTTA(nn.Module):
    """The given model becomes `student`; `model` is the teacher and `anchor` the source model."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        confidence_threshold: float | None = None,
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
            confidence_threshold=confidence_threshold or 0,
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
        self.min_batch = min_batch_of(model)
        self.waiting: list[Tensor] = []  # the images of smaller batches
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """The teacher's logits from before the step."""
        if len(x) < self.min_batch:
            return gather(self, x)
        return self.forward_and_adapt(x)

    def forward_and_adapt(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            source_logits = per_class(predict(self.anchor, x))
            if not usable(source_logits):
                return self.model(x).float()
            if self.augment is None:
                require_unit_range(x)
            threshold = self.confidence_threshold
            if threshold is None:
                threshold = usual_threshold(classes=source_logits.shape[1])
            if source_logits.softmax(1).amax(1).mean() < threshold:
                views = [self.model(self.view(x)).float() for _ in range(self.views)]
                target = torch.stack(views).mean(0)
            else:
                target = self.model(x).float()
        self.adapt(x, target)
        return target

    def adapt(self, x: Tensor, target: Tensor) -> None:
        loss = symmetric_cross_entropy if self.symmetric else soft_cross_entropy
        if backward(loss(target, predict(self.student, x)).mean(), self.optimizer):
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

    @torch.inference_mode(False)
    def check(self, x: Tensor, output: Any = None) -> None:
        """Fail now on what an update would refuse. The runner calls this on its first batch."""
        predict(self.model, x[:2])
        if self.augment is None:
            require_unit_range(x)

    def reset(self) -> None:
        """Forget everything that was learned."""
        self.student.load_state_dict(self.anchor.state_dict())
        self.model.load_state_dict(self.anchor.state_dict())
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        torch.clear_autocast_cache()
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
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = deepcopy(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())


def usual_threshold(classes: int) -> float:
    """The authors' 0.92, 0.72 and 0.1 at 10, 100 and 1,000 classes, joined by lines in log C."""
    decades = min(max(math.log10(classes), 1), 3)
    if decades < 2:
        return 0.72 + (0.92 - 0.72) * (2 - decades)
    return 0.1 + (0.72 - 0.1) * (3 - decades)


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


def spawn(generator: torch.Generator, device: torch.device) -> torch.Generator:
    """A generator on `device` for large draws, seeded so that only its parent needs saving."""
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), generator=generator)))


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


# Preparing the model.


def configure_model(
    model: nn.Module, all_batchnorm: bool | None = None, min_batch: int = 32
) -> nn.Module:
    """In place: train every weight and bias, on test-batch statistics, with dropout off.

    `all_batchnorm=False` leaves the statistics of all but BatchNorm2d alone.
    `min_batch=1` treats a small batch like any other, as the published method does.
    """
    use_batch_statistics(find_batchnorms(model, all_batchnorm))
    model.eval().requires_grad_(False)
    for parameter in collect_params(model)[0]:
        parameter.requires_grad_(True)
    for part in model.modules():  # for `choose_statistics`, and for a method to read
        part.min_batch = min_batch  # type: ignore[assignment]
    return model


def collect_params(model: nn.Module) -> tuple[list[nn.Parameter], list[str]]:
    """Every weight and bias, and their names. A ViT's tokens and positions are not among them."""
    found = {n: p for n, p in model.named_parameters() if n.split(".")[-1] in ("weight", "bias")}
    if not found:
        raise ValueError("nothing to adapt: the model has no weights or biases")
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


def freeze_all_but_norms(model: nn.Module) -> None:
    """Leave only the normalization layers to be trained."""
    if not any(isinstance(layer, NORMS) for layer in model.modules()):
        raise ValueError("affine_only needs a model with BatchNorm, GroupNorm or LayerNorm")
    for layer in model.modules():
        if not isinstance(layer, NORMS):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)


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


def copy_sharing_frozen(model: nn.Module) -> nn.Module:
    """A copy that costs only the trained parameters and the buffers."""
    return copy_model(model, {id(p): p for p in model.parameters() if not p.requires_grad})


def copy_model(model: nn.Module, shared: dict[int, Any]) -> nn.Module:
    """A deep copy, in which the tensor whose id is `i` becomes `shared[i]`."""
    # deepcopy refuses the weights that weight_norm, spectral_norm and prune compute at each pass.
    attributes = [value for layer in model.modules() for value in vars(layer).values()]
    computed = {id(t): t.detach() for t in attributes if isinstance(t, Tensor) and t.grad_fn}
    copy = deepcopy(model, shared | computed)
    for old, new in zip(model.modules(), copy.modules(), strict=True):
        if "forward" in vars(old) and new.forward is old.forward:
            raise ValueError("a function assigned to `forward` cannot be copied: use a subclass")
    return copy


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
