"""Steady: correct a network's statistics, but only as far as the pictures' content cannot explain.

Our own method, unpublished. A stream's statistics differ from the source's for two reasons: the
conditions (dusk, noise, another camera) and the content (only cars, only this street). Batch
statistics remove both, which ruins video. Steady sees how much content moves each statistic, within
a frame and between frames, and corrects a channel only where its gap from the source is larger.
It takes no gradient, never reads the output and keeps no frame, so any network and stream will do.

    method = steady.Steady(network)  # leaves `network` as it is, and shares its weights
    method = steady.Steady(vit, clean=x)  # without BatchNorm: about 64 clean images
    output = method(x)  # whatever the network takes and returns, in batches of any size
    method.model  # a plain network with the present correction
    method.status["shift"]  # how large that correction is

At each BatchNorm in turn, a channel's *gap* is a pair, shape (2, C): the offset of its mean from
the source's, in the source's standard deviations, and the log of its scale over the source's.
*Content* is the variance of that gap between frames, plus its variance within a frame, among four
horizontal strips. The layer corrects the share 1 - (content / gap²)^¼, if that is positive.
The constants were chosen by experiment, once, for all networks.
"""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.utils._pytree import tree_flatten

__all__ = ["Steady"]

FORMAT = 1  # of state_dict()
HORIZON = 32  # the averages reach back about this many frames
ALLOWANCE = 1.6  # a frame's content moves it this many times as much as its own strips differ
STILL = 0.01  # frames that differ less than this, against their strips, are one still picture
GENTLE = 0.25  # the lower, the less each layer corrects, and the more it leaves to the next
CARRY = 0.5  # the least share that later layers correct, once an early one has proved a shift
REACH = 0.8  # the share of the layers that is corrected; the last ones mostly see the class
JUMP = 3.0  # a frame this many times too far from the averages starts them again
FLOOR = 0.02  # the share of the layer's mean variance that each channel is given
EARLY = 6  # this many layers see mostly the conditions, and can prove a shift for the others
WATCHED = 3  # this many layers are measured on every frame,
REST = 8  # and the others on one frame in this many, while nothing changes
GAP, WITHIN = 1, 3  # rows of what `Layer.measure` returns


class Steady(nn.Module):
    """Predicts with corrected statistics, which already take the batch into account."""

    frames: Tensor  # since the conditions last changed, up to HORIZON
    rested: Tensor  # frames since the later layers were measured
    skip_work = True  # False gives the same results with no branch on a value, for an export

    @torch.inference_mode(False)  # an inference tensor could not be written later
    @torch.no_grad()
    def __init__(self, model: nn.Module, clean: Any = None) -> None:
        super().__init__()
        self.model = frozen_copy(model)
        self.fingerprint = fingerprint(self.model)
        self.layers: Any = nn.ModuleList(layers_to_correct(self.model, clean))
        self.reach = max(int(REACH * len(self.layers)), 1)
        self.power = max(GENTLE, 1 / self.reach)  # a lone layer can leave nothing to the next
        self.register_buffer("frames", torch.zeros((), device=next(self.layers.buffers()).device))
        self.register_buffer("rested", torch.zeros_like(self.frames))

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        usable = shows_something((args, kwargs))
        if self.skip_work and not usable:
            return self.model(*args, **kwargs)
        now = Pass(usable.to(self.frames.device))
        with ExitStack() as hooks:
            for layer in self.layers:
                hook = partial(self.before_layer, layer, now)
                hooks.enter_context(layer.target.register_forward_pre_hook(hook))
            return self.model(*args, **kwargs)

    def learn(self, layer: "Layer", seen: Tensor, position: int, now: "Pass") -> None:
        """The rule. Average what was `seen`, and correct the part that content cannot explain."""
        averages = layer.averages.lerp(seen, now.rate)
        moments, frame_gap, frame_gap_squared, within = averages
        gap = pooled_gap(moments) if layer.has_scale else frame_gap
        between = (frame_gap_squared - frame_gap.square()).clamp(min=0)
        variety = between.sum() / (within.sum() + 1e-6)
        caution = (3 - 2 / STILL * variety).clamp(min=1)  # one picture may be an unusual one
        content = halfway_to_mean(between + ALLOWANCE * caution * within)
        ratio = halfway_to_mean(gap.square() / content)
        share = 1 - ratio.clamp(min=1) ** -self.power

        if position < EARLY:  # One picture can pass for a shift, so only varied frames prove one.
            proof = variety.clamp(max=1) * (1 - 1 / ratio.mean().clamp(min=1))
            now.proof = now.proof.maximum(proof)
        correction = share.maximum(CARRY * now.proof) * gap

        if position < WATCHED:  # Is the shift still there? Project this gap on the correction.
            direction = correction / content
            now.expected = now.expected + (direction * gap).sum()
            now.missing = now.missing + (direction * (frame_gap - seen[GAP])).sum()
            now.presence = (1 - now.missing / now.expected).clamp(0, 1)
        correction = now.presence * correction

        keep = now.learning & correction.sum().isfinite()
        layer.averages.copy_(averages.where(keep, layer.averages))
        layer.correction.copy_(correction.where(keep, layer.correction))
        layer.write(layer.correction)

    def before_layer(self, layer: "Layer", now: "Pass", _: nn.Module, inputs: Any) -> None:
        """Layers are corrected in the order in which they run, so each sees corrected input."""
        position = len(now.done)
        if now.finished or position >= self.reach or layer in now.done or not inputs[0].numel():
            return
        now.done.add(layer)
        if position == WATCHED:
            self.wake_or_rest(now)
            may_rest = self.skip_work and now.size < REST  # otherwise, spare a GPU this wait
            if may_rest and not now.learning:
                now.finished = True
                return
        seen = layer.measure(inputs[0])
        if position == 0:
            now.size = len(inputs[0])
            self.count_or_restart(layer, seen, now)
        self.learn(layer, seen, position, now)

    def count_or_restart(self, first: "Layer", seen: Tensor, now: "Pass") -> None:
        """Set the batch's weight in the averages. If conditions have changed, it replaces them."""
        _, frame_gap, frame_gap_squared, within = first.averages
        between = (frame_gap_squared - frame_gap.square()).clamp(min=0)
        content = halfway_to_mean(between + ALLOWANCE * (within + seen[WITHIN]) / 2)
        distance = ((seen[GAP] - frame_gap).square() / content).mean()
        # A larger batch strays less, and an average of few frames more.
        limit = JUMP * (max(now.size**-0.5, 0.5) + 4 / self.frames.clamp(min=1))
        frames = (self.frames * (distance < limit) + now.size).clamp(max=max(HORIZON, now.size))

        now.learning = now.learning & distance.isfinite()
        now.rate = now.size / frames
        self.frames.copy_(frames.where(now.learning, self.frames))

    def wake_or_rest(self, now: "Pass") -> None:
        """For speed, the later layers keep their correction for a while, if nothing has changed."""
        waiting = self.rested + now.size * now.learning
        changed = (self.frames <= HORIZON / 2) | (now.presence < 0.5)
        now.learning = now.learning & (changed | (waiting >= REST))
        now.rate = (waiting / self.frames).clamp(max=1)
        self.rested.copy_(waiting * ~now.learning)

    @property
    def status(self) -> dict[str, Any]:
        """`shift` is the size of the correction, in standard deviations: 0 if there is none."""
        sizes = torch.stack([layer.correction.square().mean() for layer in self.layers])
        shift, frames = torch.stack([sizes.sum().sqrt(), self.frames]).tolist()  # one GPU wait
        return {"shift": shift, "frames": int(frames)}

    def reset(self) -> None:
        """Forget everything that was seen."""
        self.restore({name: torch.zeros_like(t) for name, t in self.state().items()})

    def state(self) -> dict[str, Tensor]:
        """All that a batch can change, apart from `model`. Zeros are a fresh start."""
        state = {"frames": self.frames, "rested": self.rested}
        for i, layer in enumerate(self.layers):
            state[f"layers.{i}.averages"] = layer.averages
            state[f"layers.{i}.correction"] = layer.correction
        return state

    @torch.no_grad()
    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
        for layer in self.layers:
            layer.write(layer.correction)

    def state_dict(self, *_: Any, destination: Any = None, prefix: str = "", **__: Any) -> Any:
        """Only the statistics: no weights, and nothing from which a frame could be rebuilt."""
        saved = {name: tensor.clone() for name, tensor in self.state().items()}
        saved |= {"format": torch.tensor(FORMAT), "fingerprint": self.fingerprint}
        destination = {} if destination is None else destination
        destination.update({prefix + name: tensor for name, tensor in saved.items()})
        return destination

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        """Behind `load_state_dict`, which goes on to the children and must find their entries."""
        keys = [key for key in state_dict if key.startswith(prefix)]
        saved = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
        self.check_checkpoint(saved)
        self.restore(saved)
        for name, child in self.named_children():
            state_dict.update(child.state_dict(prefix=f"{prefix}{name}."))

    def check_checkpoint(self, saved: Any) -> None:
        if saved.get("format") != FORMAT:
            raise ValueError(f"the checkpoint has format {saved.get('format')}; expected {FORMAT}")
        shapes = [{name: t.shape for name, t in d.items()} for d in (saved, self.state_dict())]
        if shapes[0] != shapes[1] or not self.fingerprint.allclose(saved["fingerprint"].cpu()):
            raise ValueError("the checkpoint is of another network")

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def _apply(self, fn: Any, *_: Any, **__: Any) -> Any:
        """Behind `.to()`. The statistics follow the model's device, but stay in float32."""
        self.model._apply(fn)
        for owner in self, *self.layers:
            for name, tensor in owner.named_buffers(recurse=False):
                setattr(owner, name, tensor.to(fn(tensor).device))
        return self


class Pass:
    """What the early layers tell the later ones, during one forward pass."""

    size: int  # of the batch
    rate: Tensor  # its weight in the averages

    def __init__(self, usable: Tensor) -> None:
        zero = torch.zeros_like(usable, dtype=torch.float32)
        self.learning = usable  # whether the layers from here on learn from this batch
        self.finished = False  # they do not, so they need not be measured
        self.done: set[Layer] = set()
        self.proof = zero  # from 0 to 1: how clearly varied frames have shown a shift
        self.presence = zero + 1  # from 0 to 1: how much of that shift this batch shows
        self.expected = zero + 1e-6  # the average frame's gap, along the correction
        self.missing = zero  # how much less than that this batch has


def mean_of_strips(strips: Tensor) -> Tensor:
    """From (B, C, 4, length) to (4, B, C). With C last, it is quick in every memory format."""
    return strips.permute(2, 0, 3, 1).mean(2)


def pooled_gap(moments: Tensor) -> Tensor:
    """From mean and mean square: the gap of the frames together, as BatchNorm pools them."""
    mean, square = moments
    return torch.stack([mean, floored(square - mean.square()).log() / 2])


def floored(variance: Tensor) -> Tensor:
    """A channel that blur has emptied holds only noise, and must not be amplified much."""
    variance = variance.clamp(min=1e-8)
    return variance.lerp(variance.mean(-1, keepdim=True), FLOOR)


def halfway_to_mean(estimates: Tensor) -> Tensor:
    """One channel's estimate is noisy, so it borrows from the others'."""
    return estimates.lerp(estimates.mean() + 1e-6, 0.5)


def shows_something(inputs: Any) -> Tensor:
    """False if the batch is empty or has a blank frame. The layers find a NaN for themselves."""
    x = next((t for t in tree_flatten(inputs)[0] if isinstance(t, Tensor)), None)
    if x is None or x.ndim < 3 or x.numel() == 0:  # no pictures
        return torch.tensor(x is None or x.numel() > 0)
    pixels = x.flatten(-2).contiguous()  # amax and amin are slow on channels-last
    return (pixels.amax(-1) > pixels.amin(-1)).any(-1).all()


# The layers that are corrected.


class Layer(nn.Module):
    """One BatchNorm layer's running averages, and its correction."""

    source: Tensor  # mean, variance, and the standard deviation that the layer divides by
    averages: Tensor  # of what `measure` returns
    correction: Tensor  # for the last batch
    target: Any  # the model's layer
    has_scale = True

    def __init__(self, target: nn.Module, mean: Tensor, variance: Tensor) -> None:
        super().__init__()
        vars(self)["target"] = target  # so that it stays the model's child, and not ours
        self.eps = getattr(target, "eps", 1e-5)
        mean, variance = mean.float(), variance.float()
        self.register_buffer("source", torch.stack([mean, variance, (variance + self.eps).sqrt()]))
        self.register_buffer("averages", mean.new_zeros(4, 2, len(mean)))
        self.register_buffer("correction", mean.new_zeros(2, len(mean)))

    def measure(self, x: Tensor) -> Tensor:
        """Means over the batch, (4, 2, C): moments, gap, gap², and variance among the strips."""
        mean, _, deviation = self.source
        x = x.float().reshape(*x.shape[:2], -1)
        length, left_over = divmod(x.shape[2], 4)
        if length == 0:
            return self.measure_vectors((x.mean(2) - mean) / deviation)
        strips = (x[..., :-left_over] if left_over else x).unflatten(2, (4, length))
        strip_mean = mean_of_strips(strips)
        strip_variance = mean_of_strips((strips - strip_mean.permute(1, 2, 0)[..., None]).square_())
        variance = (strip_variance + self.eps) / deviation.square()
        offset = (strip_mean - mean) / deviation

        frame_offset = offset.mean(0)
        offset_apart = (offset - frame_offset).square()
        spread = floored(variance + offset_apart)  # of each strip, about the frame's mean
        frame_spread = spread.mean(0)
        scale_apart = (spread / frame_spread - 1).square() / 4  # ½ log r is about ½ (r - 1)
        within = torch.stack([offset_apart, scale_apart], 2).mean(0)
        moments = torch.stack([frame_offset, (variance + offset.square()).mean(0)], 1)
        gap = torch.stack([frame_offset, frame_spread.log() / 2], 1)
        return torch.stack([moments, gap, gap.square(), within], 1).mean(0)

    def measure_vectors(self, offset: Tensor) -> Tensor:
        """Without positions there are no strips: take the source's whole variance for content."""
        self.has_scale = False  # nor has one vector a spread, so only the offset is corrected
        moments = torch.stack([offset, offset.square()], 1)
        gap = torch.stack([offset, torch.zeros_like(offset)], 1)
        return torch.stack([moments, gap, gap.square(), torch.ones_like(gap)], 1).mean(0)

    def write(self, correction: Tensor) -> None:
        mean, variance, deviation = self.source
        offset, log_scale = correction
        growth = deviation.square() * ((2 * log_scale).exp() - 1)  # 0 leaves the variance exact
        self.target.running_mean.copy_(mean + offset * deviation)
        self.target.running_var.copy_((variance + growth).clamp(min=0))


class FirstConvolution(Layer):
    """Without BatchNorm, this output is corrected, through the weights and bias that make it."""

    weight: Tensor
    bias: Tensor

    def __init__(self, target: Any, outputs: Tensor) -> None:
        variance, mean = torch.var_mean(outputs.float().transpose(0, 1).flatten(1), 1)
        super().__init__(target, mean, variance)
        bias = target.weight.new_zeros(len(mean)) if target.bias is None else target.bias
        self.register_buffer("weight", target.weight.float().clone())
        self.register_buffer("bias", bias.float().clone())
        # They become buffers of the copy, which the runner publishes and autocast does not cache.
        for name, tensor in ("weight", target.weight), ("bias", bias):
            delattr(target, name)
            target.register_buffer(name, tensor.clone())

    def measure(self, x: Tensor) -> Tensor:
        self.write(torch.zeros_like(self.correction))
        return super().measure(self.target.forward(x))

    def write(self, correction: Tensor) -> None:
        mean, _, deviation = self.source
        offset, log_scale = correction
        gain = (-log_scale).exp()
        self.target.weight.copy_(self.weight * gain.view(-1, *[1] * (self.weight.ndim - 1)))
        self.target.bias.copy_(gain * (self.bias - offset * deviation) + (1 - gain) * mean)


def layers_to_correct(model: nn.Module, clean: Any) -> list[Layer]:
    """Every BatchNorm, unless `clean` shows that none follows the first convolution."""
    batchnorms: list[Any] = [m for m in model.modules() if is_batchnorm(m)]
    if clean is not None:
        calls = first_calls(model, clean)
        if calls and not any(is_batchnorm(layer) for layer, _ in calls):
            convolution, x = calls[0]
            return [FirstConvolution(convolution, clean_outputs(convolution, x))]
    if not batchnorms:
        need = "it has no convolution either" if clean is not None else "pass clean=some_images"
        raise ValueError(f"the network has no BatchNorm to give the source's statistics: {need}")
    return [Layer(m, m.running_mean, m.running_var) for m in batchnorms]


def is_batchnorm(layer: nn.Module) -> bool:
    """Of any kind: the frozen ones of torchvision, timm and others share no base class."""
    return isinstance(getattr(layer, "running_var", None), Tensor)


def first_calls(model: nn.Module, x: Any) -> list[tuple[Any, Tensor]]:
    """The first two convolutions or BatchNorms that run on `x`, each with its input."""
    calls: list[tuple[Any, Tensor]] = []

    def record(layer: nn.Module, inputs: Any) -> None:
        if len(calls) < 2:
            calls.append((layer, inputs[0]))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, Convolution) or is_batchnorm(layer):
                hooks.enter_context(layer.register_forward_pre_hook(record))
        model(x)
    return calls


def clean_outputs(convolution: Any, x: Tensor) -> Tensor:
    if len(x) < 8 or not shows_something(x) or not x.isfinite().all():
        raise ValueError("clean must be 8 or more varied images (64 is good), none blank or NaN")
    name = type(convolution).__name__
    standardized = "Std" in name  # as timm's StdConv2d is
    if standardized or "weight" not in dict(convolution.named_parameters()):  # or weight_norm
        raise ValueError(f"the first convolution, a {name}, rescales its weights: it cannot adapt")
    return convolution(x)


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode, with buffers of its own, and new Parameters around the same memory."""
    check_copyable(model)
    shared: dict[int, Any] = {id(p): nn.Parameter(p.data, False) for p in model.parameters()}
    for layer in model.modules():
        # deepcopy refuses the weights that weight_norm and its like compute at each pass.
        shared |= {id(t): t.detach() for t in vars(layer).values() if getattr(t, "grad_fn", None)}
    return deepcopy(model, shared).eval()


def check_copyable(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        compiled = hasattr(layer, "_orig_mod") or vars(layer).get("_compiled_call_impl")
        if compiled or isinstance(layer, torch.jit.ScriptModule):
            raise ValueError(
                "torch.compile and TorchScript hide the layers: give the plain network"
            )
        if isinstance(vars(layer).get("forward"), FunctionType):
            raise ValueError(f"a copy of {name or 'the model'} would call the original's forward")


def fingerprint(model: nn.Module) -> Tensor:
    """The length of each tensor: enough to tell a retrained network, and the same on any device."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    return torch.tensor([float(t.detach().cpu().double().norm()) for t in tensors]).nan_to_num()
