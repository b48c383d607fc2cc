"""Lens: learn a filter for the input, in steps whose length is measured in predictions.

Our own method, unpublished. It needs no second network and no learning rate. Noise, blur and fog
mostly change an image's spectrum, so a small filter before the network can undo part of them, and
its 8 gains can be learned from a few batches. The normalization layers are trained with it.

    method = lens.Lens(model)  # prepares the model in place, on its device
    logits = method(x)  # predicts, then adapts; images (B, C, H, W), normalized or not
    method.model  # the filter, then the network, with fixed statistics

A batch must mix classes, or the loss will spread one class over many. On a camera, use the guard.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["Filter", "Lens"]

FORMAT = 1  # of state_dict()
NORMS = (BatchNorm, nn.GroupNorm, nn.LayerNorm)
SIDE, KNOTS = 7, 4  # the filter's taps; its gains, an octave apart up to 1/2 cycle a pixel
Loss = Callable[[Tensor], Tensor]


class Lens(nn.Module):
    """The defaults serve every model. The arguments are for ablations, where 0 turns a part off."""

    updates: int
    direction: Tensor  # a fading sum of unit gradients
    length: Tensor  # of the last step

    def __init__(
        self,
        model: nn.Module,
        step: float = 0.02,  # how far an update moves the predictions, as a KL divergence
        filter_rate: float = 0.1,  # how far it moves the filter's log gains
        spread: float = 1.5,  # the standard deviation that the loss gives the logits
        leak: float = 0.03,  # the share of what has been learned that an update forgets
        memory: float = 0.85,  # the share of BatchNorm's statistics that comes from earlier batches
    ) -> None:
        super().__init__()
        given = step, filter_rate, spread, leak, memory
        if not all(value >= 0 for value in given) or max(leak, memory) >= 1:
            raise ValueError("no argument may be negative, and leak and memory must be under 1")
        self.step, self.filter_rate, self.spread, self.leak, self.memory = given
        norms: list[Any] = [m for m in model.modules() if isinstance(m, NORMS)]
        self.params = [p for layer in norms for p in layer.parameters(recurse=False)]
        if not self.params:
            raise ValueError("nothing to adapt: use a model with BatchNorm, GroupNorm or LayerNorm")
        self.batchnorms = [layer for layer in norms if getattr(layer, "track_running_stats", False)]
        self.filter = Filter().to(self.params[0].device)
        self.model = nn.Sequential(self.filter, model.requires_grad_(False)).eval()
        for parameter in self.params:
            parameter.requires_grad_(True)
        self.source, self.source_statistics = flat(self.params), flat(self.statistics())
        self.optimizer = torch.optim.Adam([self.filter.gains], filter_rate, betas=(0.5, 0.9))
        self.reset()

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor, extra_loss: Loss | None = None) -> Tensor:
        """Logits from before the update. `extra_loss(logits)` is added to the loss."""
        if len(x) < 2:  # one image has neither PMI nor statistics
            return torch.no_grad()(predict)(self.model, x, maps=False)
        logits, before = self.measure(x.clone())  # autograd cannot save an inference tensor
        if usable(logits):
            loss = -pmi(per_class(logits), self.spread) + (extra_loss(logits) if extra_loss else 0)
            trained = [self.filter.gains, *self.params]
            for_gains, *others = torch.autograd.grad(loss, trained, materialize_grads=True)
            gradient = flat(others) / flat(others).norm()
            if (gradient.sum() + for_gains.sum()).isfinite():
                self.descend(x, logits.detach(), gradient, for_gains)
                self.update_statistics(x, before)
        return logits.detach()

    @torch.no_grad()
    def descend(self, x: Tensor, logits: Tensor, gradient: Tensor, for_gains: Tensor) -> None:
        """Try a step of the last length, see how far the predictions move, and rescale it."""
        self.updates += 1
        pace = min(max(12 / self.updates, 1 / 3), 1)  # later steps are shorter, or they would drift
        if self.step:
            self.direction = 0.9 * self.direction + gradient
            start, downhill = flat(self.params), -F.normalize(self.direction, dim=0)
            assign(self.params, start + self.length * downhill)
            old, new = (per_class(z).log_softmax(1) for z in (logits, self.measure(x)[0]))
            moved = (old.exp() * (old - new)).sum(1).mean().abs()  # grows with the length squared
            ratio = (self.step / moved).sqrt().nan_to_num(0).clamp(0.01, 4)
            self.length = (self.length * ratio).clamp(1e-6, 10)
            end = start + pace * self.length * downhill
            assign(self.params, end.lerp(self.source, self.leak))
        self.filter.gains.grad = for_gains
        self.optimizer.param_groups[0]["lr"] = pace * self.filter_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.filter.gains.mul_(1 - self.leak)

    @torch.no_grad()
    def update_statistics(self, x: Tensor, before: Tensor) -> None:
        """Averaged statistics would lag behind the steps. So average only how far this batch's lay
        from the served ones before the step, and add that to this batch's after it."""
        if self.batchnorms:
            served, after = flat(self.statistics()), self.measure(x)[1]
            (mean, var), (mean0, var0), (mean1, var1) = (
                (s[: len(s) // 2], s[len(s) // 2 :] + 1e-8) for s in (served, before, after)
            )
            share = min(self.memory, 1 - 1 / self.updates)
            noise = 1.5 / len(x) ** 0.5  # a wider gap than this is a new shift
            shift = ((mean - mean0) / var0.sqrt()).clamp(-noise, noise) * var1.sqrt()
            scale = (var / var0).log().clamp(-2 * noise, 2 * noise)
            new = torch.cat([mean1 + share * shift, var1 * (share * scale).exp()])
            assign(self.statistics(), new.where(new.isfinite(), served))

    def measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits under the batch's own BatchNorm statistics, and those statistics."""
        names = "running_mean", "running_var", "num_batches_tracked", "momentum", "training"
        kept = [(m, name, getattr(m, name)) for m in self.batchnorms for name in names]
        try:
            for m in self.batchnorms:
                m.running_mean, m.running_var = m.running_mean.clone(), m.running_var.clone()
                m.num_batches_tracked, m.momentum, m.training = None, 1.0, True
            return predict(self.model, x, maps=False), flat(self.statistics())
        finally:
            for layer, name, value in kept:
                setattr(layer, name, value)

    def statistics(self) -> list[Tensor]:
        return [m.running_mean for m in self.batchnorms] + [m.running_var for m in self.batchnorms]

    @torch.inference_mode(False)
    def reset(self) -> None:
        """Forget everything that was learned."""
        assign(self.params, self.source)
        assign(self.statistics(), self.source_statistics)
        self.filter.gains.detach().zero_()
        self.optimizer.state.clear()
        self.optimizer.param_groups[0]["lr"] = self.filter_rate
        self.direction = torch.zeros_like(self.source)
        self.updates, self.length = 0, self.source.new_full((), 0.05)

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        step = {"updates": self.updates, "direction": self.direction, "length": self.length}
        return {"format": FORMAT, "optimizer": self.optimizer.state_dict(), **step}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict((state := checked(state))["optimizer"])
        self.direction, self.length = (state[k].to(self.source) for k in ("direction", "length"))
        self.updates = state["updates"]


class Filter(nn.Module):
    """Scales each band of frequencies, in grey and in colour. It keeps each channel's mean."""

    bands: Tensor
    waves: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.zeros(2, KNOTS))  # logs; grey, colour; fine to coarse
        taps = torch.cartesian_prod(*[torch.arange(SIDE) - SIDE // 2.0] * 2)  # (SIDE², 2)
        octave = -((taps / SIDE).norm(dim=1).clamp(2**-KNOTS, 0.5).log2() + 1)
        bands = (1 - (octave[:, None] - torch.arange(KNOTS)).abs()).relu()  # linear between knots
        waves = (2 * torch.pi / SIDE * taps @ taps.T).cos() / SIDE**2  # the inverse DFT
        self.register_buffer("bands", bands, persistent=False)
        self.register_buffer("waves", waves, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise ValueError(f"Lens takes images (B, C, H, W), not shape {tuple(x.shape)}")
        change = (self.bands * self.gains[:, None]).sum(2).exp() - 1  # gains of 0 leave x exact
        kernels = (self.waves * change[:, None]).sum(2).view(2, 1, SIDE, SIDE).to(x.dtype)
        detail = F.pad(x - x.mean((2, 3), keepdim=True), [SIDE // 2] * 4, "replicate")
        grey = detail.mean(1, keepdim=True)
        parts = torch.cat([grey, detail - grey], 1).contiguous(memory_format=torch.channels_last)
        weight = torch.cat([kernels[:1], *[kernels[1:]] * x.shape[1]])
        added = F.conv2d(parts, weight, groups=len(weight))
        return x + added[:, :1] + added[:, 1:]


def pmi(logits: Tensor, spread: float) -> Tensor:
    """High if each prediction is sure and they differ. Larger logits alone gain nothing."""
    z = logits - logits.mean(1, keepdim=True)
    z = spread * z / z.std() if spread else z
    return softmax_entropy(z.log_softmax(1).logsumexp(0)[None])[0] - softmax_entropy(z).mean()


def flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([t.detach().flatten().float() for t in tensors] or [torch.empty(0)])


def assign(tensors: list[Tensor], vector: Tensor) -> None:
    for tensor, part in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        tensor.detach().copy_(part.view_as(tensor))


def softmax_entropy(logits: Tensor) -> Tensor:
    """Entropy of each prediction, in nats: (B, C) -> (B,)."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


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


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A private copy of a saved state, if this file can read its format."""
    if state.get("format") != FORMAT:
        raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
    return deepcopy(state)
