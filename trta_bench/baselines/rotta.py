"""RoTTA: adapt on a class-balanced memory, so that a stream may dwell on a few classes.

Yuan et al., "Robust Test-Time Adaptation in Dynamic Scenarios", CVPR 2023.

A small memory keeps recent, confidently predicted images of many classes. At intervals a student
learns to match a teacher on them, and BatchNorm's statistics move a little toward theirs. The
teacher predicts with those stored statistics, so any batch size will do. Images are in [0, 1].

    model = rotta.configure_model(model)
    params, names = rotta.collect_params(model)
    method = rotta.RoTTA(model, torch.optim.Adam(params, lr=1e-3))
    logits = method(x)  # predicts, then adapts

With at least as many classes as memory slots, no class gets a second slot, and a stream of few
classes leaves the memory almost empty. The authors' code (github.com/BIT-DA/RoTTA) does the same.
Departures from it:
- Dropout stays off, and an activation that timm has fused into a BatchNorm is kept.
- Blocks are recomputed during backward, which saves memory and changes no result.
- Stored images are resized when the stream's size changes.
- An empty batch, or one with non-finite logits, is predicted but not remembered. Non-finite
  statistics and gradients are not applied.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint
from torchvision.transforms.v2 import functional as vision

__all__ = ["RoTTA", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()


class Entry(NamedTuple):
    image: Tensor
    label: int
    uncertainty: float  # entropy, as a share of its maximum
    born: int  # how many images came before it


class RoTTA(nn.Module):
    """The given model becomes `student`; `model` is the teacher. Each has its own statistics."""

    memory: list[Entry]

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        memory_size: int = 64,  # N
        update_every: int = 64,  # images, not batches
        teacher_momentum: float = 0.999,  # 1 - nu
        statistics_rate: float = 0.05,  # alpha
        lambda_age: float = 1.0,
        lambda_uncertainty: float = 1.0,
        augment: Callable[[Tensor], Tensor] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        estimating_layers(model)  # fail now, not on the first update
        require_at_least(1, memory_size=memory_size, update_every=update_every)
        require_at_least(0, lambda_age=lambda_age, lambda_uncertainty=lambda_uncertainty)
        require_fractions(teacher_momentum=teacher_momentum, statistics_rate=statistics_rate)
        self.student, self.optimizer = model.eval(), optimizer
        self.model = copy_sharing_frozen(model)  # its requires_grad marks what changes
        self.memory_size, self.update_every = memory_size, update_every
        self.teacher_momentum, self.statistics_rate = teacher_momentum, statistics_rate
        self.lambda_age, self.lambda_uncertainty = lambda_age, lambda_uncertainty
        self.augment, self.seed, self.generator = augment, seed, torch.Generator()
        self.model_state = copy_trained(model) | {n: b.clone() for n, b in model.named_buffers()}
        self.optimizer_state = deepcopy(optimizer.state_dict())
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)
        self.reset()

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """The teacher's logits from before any update that this batch brings about."""
        if not self.seen:  # with autograd on, this refuses probabilities
            classify(self.model, x[:2])
        with torch.no_grad():
            logits = classify(self.model, x)
        if not (usable(logits) and x.isfinite().all()):
            return logits
        if self.augment is None:
            require_unit_range(x)
        p = per_class(logits).softmax(1)
        classes = p.shape[1]
        labels, entropies = p.argmax(1).tolist(), (-p * (p + 1e-6).log()).sum(1).tolist()
        for image, label, entropy in zip(x.detach(), labels, entropies, strict=True):
            entry = Entry(image.clone(), label, entropy / math.log(classes), self.seen)
            self.remember(entry, quota=self.memory_size / classes)
            self.seen += 1
            if self.seen % self.update_every == 0:
                self.adapt(like=x)
        return logits

    def remember(self, new: Entry, quota: float) -> None:
        """Store `new` if there is room for its class, or if it beats the worst of its rivals."""
        counts = Counter(entry.label for entry in self.memory)
        if counts[new.label] >= quota:
            rivals = [entry for entry in self.memory if entry.label == new.label]
        elif len(self.memory) >= self.memory_size:
            most = max(counts.values())
            rivals = [entry for entry in self.memory if counts[entry.label] == most]
        else:
            self.memory.append(new)
            return
        worst = max(rivals, key=lambda entry: (self.badness(entry), entry.label, entry.born))
        if self.badness(worst) > self.badness(new):
            self.memory = [entry for entry in self.memory if entry is not worst] + [new]

    def badness(self, entry: Entry) -> float:
        staleness = 1 / (1 + math.exp((entry.born - self.seen) / self.memory_size))
        return self.lambda_age * staleness + self.lambda_uncertainty * entry.uncertainty

    def adapt(self, like: Tensor) -> None:
        images = stack([entry.image for entry in self.memory], like)
        ages = torch.tensor([self.seen - entry.born for entry in self.memory], device=like.device)
        with torch.no_grad(), self.robust_pass(self.model):
            target = self.model(images).float()
        with self.robust_pass(self.student), recomputing(self.student):
            losses = soft_cross_entropy(target, self.student(self.view(images)).float())
            timeliness = (-ages / self.memory_size).sigmoid()
            finite = backward((timeliness * losses).mean(), self.optimizer)
        if finite:
            self.optimizer.step()
            follow(self.model, self.student, self.teacher_momentum)
        self.optimizer.zero_grad()

    @contextmanager
    def robust_pass(self, network: nn.Module) -> Iterator[None]:
        """A pass in this block moves the network's statistics toward its input's, just once."""
        layers = estimating_layers(network).values()
        try:
            for layer in layers:
                before = layer.running_mean.clone(), layer.running_var.clone()
                layer.estimate = partial(self.robust_statistics, layer, *before)
            yield
        finally:
            for layer in layers:
                layer.estimate = None

    def robust_statistics(
        self, layer: "EstimatingBN", old_mean: Tensor, old_var: Tensor, x: Tensor
    ) -> tuple[Tensor, Tensor]:
        rate = self.statistics_rate
        var, mean = torch.var_mean(x, (0, 2), correction=0)
        mean = (1 - rate) * old_mean + rate * mean
        var = (1 - rate) * old_var + rate * var
        layer.running_mean.copy_(mean.detach().where(var.isfinite(), layer.running_mean))
        layer.running_var.copy_(var.detach().where(var.isfinite(), layer.running_var))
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
        """Forget everything that was learned, and empty the memory."""
        self.student.load_state_dict(self.model_state, strict=False)
        self.model.load_state_dict(self.model_state, strict=False)
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        self.memory = []
        self.seen = 0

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
            "memory": [tuple(entry) for entry in self.memory],
            "seen": self.seen,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = deepcopy(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())
        self.memory, self.seen = [Entry(*entry) for entry in state["memory"]], state["seen"]

    @staticmethod
    def without_frames(state: dict[str, Any]) -> dict[str, Any]:
        """What `get_extra_state` gave, less the stored images. It still loads."""
        return state | {"memory": []}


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


@contextmanager
def recomputing(network: nn.Module) -> Iterator[None]:
    """Recompute each stage's blocks during backward: 64 images' activations take 6 GB otherwise."""
    stages = [stage for stage in network.children() if isinstance(stage, nn.Sequential)]
    blocks = {block for stage in stages for block in stage if list(block.children())}
    try:
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        yield
    finally:
        for block in blocks:
            del block.forward


def soft_cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """Cross-entropy of each prediction against the softmax of `target`: (B, C) -> (B,)."""
    return -(per_class(target).softmax(1) * per_class(logits).log_softmax(1)).sum(1)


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


# Preparing the model.


def configure_model(model: nn.Module, all_batchnorm: bool | None = None) -> nn.Module:
    """In place: convert each BatchNorm, train only scales and shifts, and turn dropout off.

    Other BatchNorms than BatchNorm2d adapt their statistics, and are trained only if nothing else
    would be. `all_batchnorm=True` always trains them, and False leaves them alone.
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
