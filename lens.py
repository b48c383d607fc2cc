"""Lens: learn a filter for the input, in steps whose length is measured in predictions.

Our own method, unpublished. It needs no second network and no learning rate. Noise, blur and fog
mostly change an image's spectrum, so a small filter before the network can undo part of them, and
its few gains can be learned from a few batches. The normalization layers are trained with it.

    method = lens.Lens(model)  # prepares the model, in place
    logits = method(x)  # predicts, then adapts; images (B, C, H, W), normalized or not
    method.model  # the filter, then the network

A batch must mix classes, or the loss will spread one class over many. On a camera, use the guard.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any
from warnings import warn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector as flat

__all__ = ["Filter", "Lens", "collect_params", "configure_model", "softmax_entropy"]

FORMAT = 1  # of state_dict()
NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
SIDE, KNOTS = 7, 4  # the filter's taps; its gains, an octave apart up to 1/2 cycle a pixel
FIRST_LENGTH, LONGEST = 0.05, 10.0  # of a step, in the parameters
Loss = Callable[[Tensor], Tensor]


class Lens(nn.Module):
    """The defaults serve every model. In an ablation, 0 turns a part off.

    step: how far an update moves the batch's predictions, as a KL divergence in nats.
    filter_rate: how far it moves the filter's log gains.
    spread: the standard deviation that the loss gives the logits.
    leak: the share of what has been learned that each update forgets.
    """

    def __init__(
        self,
        model: nn.Module,
        step: float = 0.02,
        filter_rate: float = 0.1,
        spread: float = 1.5,
        leak: float = 0.05,
    ) -> None:
        super().__init__()
        if not (min(step, filter_rate, spread) >= 0 and 0 <= leak < 1):
            raise ValueError("step, filter_rate and spread must be at least 0, and leak in [0, 1)")
        self.step, self.spread, self.leak = step, spread, leak
        self.params = collect_params(configure_model(model))[0]
        self.source = flat(self.params).detach().float()
        self.filter = Filter().to(self.source.device)
        self.model = nn.Sequential(self.filter, model).eval()
        self.optimizer = torch.optim.Adam([self.filter.gains], filter_rate, betas=(0.5, 0.9))
        self.direction = torch.zeros_like(self.source)  # a running sum of unit gradients
        self.length = self.source.new_tensor(FIRST_LENGTH)  # of the last step

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor, extra_loss: Loss | None = None) -> Tensor:
        """Logits from before the update. `extra_loss(logits)` is added to the loss."""
        logits = predict(self.model, x.clone(), maps=False)
        if len(x) > 1 and usable(logits):  # one image has no PMI
            loss = -pmi(per_class(logits), self.spread) + (extra_loss(logits) if extra_loss else 0)
            trained = [self.filter.gains, *self.params]
            found = torch.autograd.grad(loss, trained, materialize_grads=True)
            gradient = flat(found[1:]).float()
            if (gradient.norm().log() + found[0].sum()).isfinite():  # and so not 0 either
                self.adapt(x, logits.detach(), gradient, found[0])
        return logits.detach()

    @torch.no_grad()
    def adapt(self, x: Tensor, logits: Tensor, gradient: Tensor, gains_gradient: Tensor) -> None:
        """Try a step of the last length, see how far the predictions move, and rescale it."""
        if self.step:
            self.direction = 0.9 * self.direction + gradient / gradient.norm()
            start, downhill = flat(self.params).float(), -F.normalize(self.direction, dim=0)
            self.move_to(start + self.length * downhill)
            moved = divergence(per_class(logits), per_class(self.model(x).float()))
            ratio = (self.step / moved.clamp(min=0)).sqrt()  # KL grows with the length squared
            self.length = (self.length * ratio.nan_to_num(0).clamp(0.01, 4)).clamp(1e-6, LONGEST)
            self.move_to((start + self.length * downhill).lerp(self.source, self.leak))
        self.filter.gains.grad = gains_gradient
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.filter.gains.mul_(1 - self.leak)

    def move_to(self, vector: Tensor) -> None:
        parts = vector.split([p.numel() for p in self.params])
        for parameter, part in zip(self.params, parts, strict=True):
            parameter.detach().copy_(part.view_as(parameter))

    @torch.inference_mode(False)
    def reset(self) -> None:
        """Forget everything that was learned."""
        self.move_to(self.source)
        self.filter.gains.detach().zero_()
        self.optimizer.state.clear()
        self.direction = torch.zeros_like(self.source)
        self.length = self.source.new_tensor(FIRST_LENGTH)

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        step = {"direction": self.direction, "length": self.length}
        return {"format": FORMAT, "optimizer": self.optimizer.state_dict(), **step}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = checked(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.direction, self.length = (state[k].to(self.source) for k in ("direction", "length"))


class Filter(nn.Module):
    """Scales each band of frequencies, alike in every channel. It keeps each channel's mean."""

    bands: Tensor
    waves: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.zeros(KNOTS))  # logarithms, from fine detail to coarse
        taps = torch.cartesian_prod(*[torch.arange(SIDE) - SIDE // 2.0] * 2)  # (SIDE², 2)
        octave = -((taps / SIDE).norm(dim=1).clamp(2**-KNOTS, 0.5).log2() + 1)
        bands = (1 - (octave[:, None] - torch.arange(KNOTS)).abs()).relu()  # linear between knots
        waves = (2 * torch.pi / SIDE * taps @ taps.T).cos() / SIDE**2  # the inverse DFT
        self.register_buffer("bands", bands, persistent=False)
        self.register_buffer("waves", waves, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise ValueError(f"Lens takes images (B, C, H, W), not shape {tuple(x.shape)}")
        change = (self.bands * self.gains).sum(1).exp() - 1  # so that gains of 0 leave x exact
        kernel = (self.waves * change).sum(1).view(SIDE, SIDE).to(x.dtype)
        detail = F.pad(x - x.mean((2, 3), keepdim=True), [SIDE // 2] * 4, "replicate")
        detail = detail.contiguous(memory_format=torch.channels_last)  # a CPU's fast path
        return x + F.conv2d(detail, kernel.expand(x.shape[1], 1, -1, -1), groups=x.shape[1])


def pmi(logits: Tensor, spread: float) -> Tensor:
    """High if each prediction is sure and they differ. Larger logits alone gain nothing."""
    z = logits - logits.mean(1, keepdim=True)
    z = spread * z / z.std() if spread else z
    return softmax_entropy(z.log_softmax(1).logsumexp(0)[None])[0] - softmax_entropy(z).mean()


def divergence(old: Tensor, new: Tensor) -> Tensor:
    return (old.softmax(1) * (old.log_softmax(1) - new.log_softmax(1))).sum(1).mean()


def softmax_entropy(logits: Tensor) -> Tensor:
    """Entropy of each prediction, in nats: (B, C) -> (B,)."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def configure_model(model: nn.Module, all_batchnorm: bool | None = None) -> nn.Module:
    """In place: train normalization layers only, on test-batch statistics, with dropout off."""
    if all_batchnorm is None and not any(isinstance(layer, NORMS) for layer in model.modules()):
        all_batchnorm = True  # the model has nothing else to adapt
    for layer in choose_batchnorms(model, all_batchnorm):
        layer.adapted = True
        if layer.track_running_stats:
            layer.register_buffer("source_mean", layer.running_mean, persistent=False)
            layer.register_buffer("source_var", layer.running_var, persistent=False)
            del layer.running_mean, layer.running_var  # from here on they are plain attributes
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
            layer.register_forward_pre_hook(choose_statistics)
    model.eval().requires_grad_(False)
    for layer in filter(adaptable, model.modules()):
        layer.requires_grad_(True)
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
    """The scales and shifts of the normalization layers, and their names."""
    found = {
        name: parameter
        for prefix, layer in model.named_modules()
        if adaptable(layer)
        for name, parameter in layer.named_parameters(prefix, recurse=False)
    }
    if not found:
        raise ValueError("nothing to adapt: use a model with BatchNorm, GroupNorm or LayerNorm")
    return list(found.values()), list(found)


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
