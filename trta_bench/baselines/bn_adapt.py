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
from typing import Any, Self

import torch
from torch import Tensor, nn

__all__ = ["BNAdapt", "configure_model"]

FORMAT = 1  # of state_dict()


class BNAdapt(nn.Module):
    """Has no state: a prediction depends on the other images of its batch, and on nothing else."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        layers = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
        if not layers:
            raise ValueError("nothing to adapt: BN Adapt needs a model with BatchNorm")
        if any(layer.track_running_stats for layer in layers):
            raise ValueError("nothing to adapt: call configure_model(model) first")
        self.model = model.eval()

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).float()

    def reset(self) -> None:
        """There is nothing to forget."""

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": FORMAT}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        checked(state)


def configure_model(model: nn.Module) -> nn.Module:
    """In place: freeze everything, and use test-batch statistics, with dropout off."""
    model.eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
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


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A private copy of a saved state, if this file can read its format."""
    if state.get("format") != FORMAT:
        raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
    return deepcopy(state)
