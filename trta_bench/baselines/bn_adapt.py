"""BN Adapt: normalize each test batch with its own statistics, and learn nothing.

Nado et al., "Evaluating Prediction-Time Batch Normalization for Robustness under Covariate Shift",
2020, in the form that CoTTA's code uses as a baseline: the source statistics are not blended in.

    method = bn_adapt.BNAdapt(bn_adapt.configure_model(model))
    logits = method(x)

Departures from that code (github.com/qinenergy/cotta):
- The running statistics, which it updates and never reads, are left alone. Dropout stays off.
- A layer that sees a single value per channel falls back on the source statistics.
"""

from copy import deepcopy
from typing import Any
from warnings import warn

import torch
from torch import Tensor, nn

__all__ = ["BNAdapt", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (nn.BatchNorm2d,)
BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class BNAdapt(nn.Module):
    """Has no state: a prediction depends on the other images of its batch, and on nothing else."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        layers = [layer for layer in model.modules() if isinstance(layer, BATCHNORMS)]
        if not layers:
            raise ValueError("nothing to adapt: BN Adapt needs a model with BatchNorm")
        stored = [layer for layer in layers if layer.track_running_stats]
        if stored == layers or any(isinstance(layer, NORMS) for layer in stored):
            raise ValueError("nothing to adapt: call configure_model(model) first")
        self.model = model.eval()

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return predict(self.model, x)

    def reset(self) -> None:
        """There is nothing to forget."""

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": FORMAT}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        checked(state)


def configure_model(model: nn.Module, all_batchnorm: bool | None = None) -> nn.Module:
    """In place: freeze everything, and use test-batch statistics, with dropout off."""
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
    return model.eval().requires_grad_(False)


def choose_batchnorms(model: nn.Module, all_batchnorm: bool | None) -> list[Any]:
    """Each BatchNorm2d, and the other kinds if `all_batchnorm`. With None, warn of those left."""
    found = [layer for layer in model.modules() if isinstance(layer, BATCHNORMS)]
    chosen = [layer for layer in found if all_batchnorm or isinstance(layer, nn.BatchNorm2d)]
    left = {type(m).__name__ for m in found if m not in chosen and m.track_running_stats}
    if left and all_batchnorm is None:
        remedy = "to adapt them, call configure_model(model, all_batchnorm=True)"
        warn(f"{' and '.join(sorted(left))} layers keep source statistics: {remedy}", stacklevel=3)
    return chosen


def choose_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
    """Use the batch's statistics (None), unless one value per channel leaves it without any."""
    alone = inputs[0].numel() == layer.num_features
    layer.running_mean = layer.source_mean if alone else None
    layer.running_var = layer.source_var if alone else None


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


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A private copy of a saved state, if this file can read its format."""
    if state.get("format") != FORMAT:
        raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
    return deepcopy(state)
