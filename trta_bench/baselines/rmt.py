"""RMT: a mean teacher with a symmetric loss, tied to the source domain by prototypes and replay.

Döbler et al., "Robust Mean Teacher for Continual and Gradual Test-Time Adaptation", CVPR 2023.

The student matches the teacher on each image and an augmented view, pulls both features toward the
nearest source prototype, and rehearses a labelled source batch. Both networks predict together.
The constructor computes the prototypes and warms up on the source images. Images are in [0, 1].

    model = rmt.configure_model(model)
    params, names = rmt.collect_params(model)
    optimizer = torch.optim.SGD(params, lr=0.01, momentum=0.9, nesterov=True)
    method = rmt.RMT(model, optimizer, labelled_source_batches)
    logits = method(x)  # predicts, then adapts

Departures from the authors' code (github.com/mariodoebler/test-time-adaptation):
- Source batches come in the same order at every pass, so that a run can be reset and resumed.
- A class that the source lacks has no prototype, instead of a NaN one. Dropout stays off.
- Batches under 32 are predicted with the source's statistics blended in, and learned from once
  they add up to 32. `configure_model(model, min_batch=1)` turns both off.
- An empty batch, or one with non-finite logits or gradients, is predicted but not learned from.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim import Optimizer
from torchvision.transforms.v2 import functional as vision

__all__ = ["RMT", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (BatchNorm, nn.GroupNorm, nn.LayerNorm)
PROTOTYPE_IMAGES = 100_000  # prototypes stop at the batch that exceeds this


class RMT(nn.Module):
    """`source` holds (images, labels) batches of mixed classes: a list, or a DataLoader that does
    not reshuffle. The given model becomes `model.student`; the projector joins the optimizer.
    """

    prototypes: Tensor

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        source: Collection[Sequence[Tensor]] | None = None,
        *,
        lambda_self: float = 1.0,
        lambda_contrastive: float = 1.0,
        lambda_source: float = 1.0,  # LPR's copy: 0
        temperature: float = 0.1,
        teacher_momentum: float = 0.999,
        warmup_samples: int = 50_000,
        projection: int = 128,  # the projector's width; LPR's copy: 0, for none
        affine_only: bool = False,  # LPR's copy: True
        augment: Callable[[Tensor], Tensor] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_configured(model)
        require_fractions(teacher_momentum=teacher_momentum)
        require_at_least(0, lambda_self=lambda_self, lambda_contrastive=lambda_contrastive)
        require_at_least(0, lambda_source=lambda_source)
        require_at_least(0, warmup_samples=warmup_samples, projection=projection)
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, not {temperature}")
        if not isinstance(source, Sized) or not len(source):
            raise ValueError("RMT needs `source`: a list or DataLoader of clean, labelled batches")
        if affine_only:
            freeze_all_but_norms(model)
        self.model, self.optimizer = Ensemble(model).eval(), optimizer
        self.lambda_self, self.lambda_contrastive = lambda_self, lambda_contrastive
        self.lambda_source, self.temperature = lambda_source, temperature
        self.teacher_momentum, self.augment = teacher_momentum, augment
        self.generator = torch.Generator().manual_seed(seed)
        self.source = SourceStream(source)

        self.min_batch = min_batch_of(model)
        self.waiting: list[Tensor] = []  # the images of smaller batches
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)

        with unblended(model):
            self.register_buffer("prototypes", class_prototypes(model, source))
        self.projector = new_projector(self.prototypes.shape[1], projection, self.generator)
        self.projector.to(self.prototypes.device).eval()
        if projection:
            optimizer.add_param_group({"params": list(self.projector.parameters())})
        with unblended(self.model):
            self.warm_up(warmup_samples // len(next(iterate(source))[0]))
        self.trained_state, self.extra_state = copy_trained(self), deepcopy(self.get_extra_state())

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """The sum of the student's and the teacher's logits, from before the step."""
        if len(x) < self.min_batch:
            return gather(self, x)
        return self.forward_and_adapt(x)

    def forward_and_adapt(self, x: Tensor) -> Tensor:
        torch.clear_autocast_cache()  # weights that were cast under no_grad would get no gradient
        logits, features = logits_and_features(self.model.student, x)
        with torch.no_grad():
            target = self.model.teacher(x).float()
        prediction = logits.detach() + target
        if not usable(prediction):
            return prediction
        if self.augment is None:
            require_unit_range(x)

        view_logits, view_features = logits_and_features(self.model.student, self.view(x))
        both = symmetric_cross_entropy(target, logits) + symmetric_cross_entropy(
            target, view_logits
        )
        loss = self.lambda_self * both.mean() / 2
        with torch.autocast(x.device.type, enabled=False):
            loss = loss + self.lambda_contrastive * self.contrastive_loss(features, view_features)
        if self.lambda_source:
            images, labels = self.source.take(like=x)
            with unblended(self.model):
                source_logits = predict(self.model.student, images)
            replay = F.cross_entropy(per_class(source_logits), labels.long())
            loss = loss + self.lambda_source * replay
        self.step(loss)
        return prediction

    def contrastive_loss(self, features: Tensor, view_features: Tensor) -> Tensor:
        """An image, its view and its nearest prototype attract each other, and repel the rest."""
        features, view_features = features.to(self.prototypes), view_features.to(self.prototypes)
        nearest = (features.detach() @ F.normalize(self.prototypes).T).argmax(1)
        points = torch.cat([self.prototypes[nearest], features, view_features])  # (3B, D)
        points = F.normalize(self.projector(points))
        index = torch.arange(len(points), device=points.device)
        itself, owner = index[:, None] == index, index % len(features)
        similarity = (points @ points.T / self.temperature).masked_fill(itself, -torch.inf)
        return -similarity.log_softmax(1)[(owner[:, None] == owner) & ~itself].mean()

    def step(self, loss: Tensor) -> None:
        if backward(loss, self.optimizer):
            self.optimizer.step()
            follow(self.model.teacher, self.model.student, self.teacher_momentum)
        self.optimizer.zero_grad()
        torch.clear_autocast_cache()  # a caller's autocast would go on using the old weights

    @torch.inference_mode(False)
    def warm_up(self, steps: int) -> None:
        """Self-train on source images, while the learning rate climbs to its full value."""
        torch.clear_autocast_cache()
        rates = [group["lr"] for group in self.optimizer.param_groups]
        for step in range(1, steps + 1):
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (step / steps)
            images, _ = self.source.take(like=next(self.model.parameters()))
            with torch.no_grad():
                target = self.model.teacher(images).float()
            self.step(symmetric_cross_entropy(target, self.model.student(images).float()).mean())

    def view(self, x: Tensor) -> Tensor:
        return self.augment(x) if self.augment else random_view(x, self.generator)

    @torch.inference_mode(False)
    def check(self, x: Tensor, output: Any = None) -> None:
        """Fail now on what an update would refuse. The runner calls this on its first batch."""
        classify(self.model, x[:2])
        if self.augment is None:
            require_unit_range(x)

    def reset(self) -> None:
        """Return to the end of the warm-up."""
        for name, value in self.trained_state.items():
            self.get_parameter(name).detach().copy_(value)
        self.set_extra_state(self.extra_state)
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
            "source_position": self.source.position,
        }

    @torch.inference_mode(False)  # later updates write to the optimizer's tensors
    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = deepcopy(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())
        self.source = SourceStream(self.source.batches, state["source_position"])


class Ensemble(nn.Module):
    """Student and teacher, which predict together. In both, requires_grad marks what changes."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student, self.teacher = student, copy_sharing_frozen(student)

    def forward(self, x: Tensor) -> Tensor:
        return predict(self.student, x) + predict(self.teacher, x)


class SourceStream:
    """Cycles through `batches`, starting at `position`."""

    def __init__(self, batches: Collection[Sequence[Tensor]], position: int = 0) -> None:
        self.batches, self.position = batches, position
        self.iterator: Iterator[Sequence[Tensor]] | None = None

    def take(self, like: Tensor) -> tuple[Tensor, Tensor]:
        if self.iterator is None or self.position == 0:
            self.iterator = iterate(self.batches)
            for _ in range(self.position):  # a DataLoader cannot seek
                next(self.iterator)
        batch = next(self.iterator)
        self.position = (self.position + 1) % len(self.batches)
        return batch[0].to(like), batch[1].to(like.device)


@torch.no_grad()
def class_prototypes(model: nn.Module, source: Iterable[Sequence[Tensor]]) -> Tensor:
    """The mean feature of each class that occurs in `source`: (classes found, D)."""
    head, device = last_linear(model), next(model.parameters()).device
    classes = max(len(head.weight), 2)
    sums = torch.zeros(classes, head.in_features, device=device)
    counts = torch.zeros(classes, device=device)
    for batch in iterate(source):
        if isinstance(batch, Tensor) or len(batch) < 2 or not len(batch[0]):
            raise ValueError("RMT needs labels: each source batch is (images, labels), not empty")
        images, labels = batch[0].to(device), batch[1].to(device).long()
        if labels.min() < 0 or labels.max() >= classes:
            raise ValueError(f"source labels must be between 0 and {classes - 1}")
        sums.index_add_(0, labels, logits_and_features(model, images)[1])
        counts += labels.bincount(minlength=classes)
        if counts.sum() > PROTOTYPE_IMAGES:
            break
    if not sums.isfinite().all():
        raise ValueError("the source images must be finite")
    return (sums / counts[:, None])[counts > 0]


def new_projector(inputs: int, width: int, generator: torch.Generator) -> nn.Module:
    """Two layers, initialized as PyTorch would but from `generator`; none if `width` is 0."""
    if not width:
        return nn.Identity()
    first, second = (nn.utils.skip_init(nn.Linear, fan_in, width) for fan_in in (inputs, width))
    for layer in (first, second):
        bound = layer.in_features**-0.5
        for parameter in layer.parameters():
            parameter.detach().uniform_(-bound, bound, generator=generator)
    return nn.Sequential(first, nn.ReLU(), second)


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


def iterate(source: Iterable[Any]) -> Iterator[Any]:
    """Start a pass over `source`. Unguarded, a DataLoader would draw from the global generator."""
    with torch.random.fork_rng(devices=[]):
        return iter(source)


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
