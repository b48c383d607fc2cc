"""Blend: normalize each frame with a fixed mix of the source's statistics and its own.

The rule of Klingner et al., "Continual BatchNorm Adaptation (CBNA) for Semantic Segmentation",
2022. Nothing is learned or kept, and no frame affects another, even within a batch.

    method = blend.Blend(model)  # `model` is left as it is
    output = method(x)

A layer that sees a single value per channel keeps the source's statistics.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["Blend"]


class Blend(nn.Module):
    """`share` is the weight of a frame's own mean and variance."""

    inline_only = "it learns nothing, and its correction is part of each prediction"

    def __init__(self, model: nn.Module, share: float = 0.2) -> None:
        super().__init__()
        if not 0 <= share <= 1:
            raise ValueError(f"share must be from 0 to 1, not {share}")
        self.model = deepcopy(model).eval().requires_grad_(False)
        norms: list[Any] = [m for m in self.model.modules() if isinstance(m, BatchNorm)]
        layers = [layer for layer in norms if layer.running_mean is not None]
        if not layers:
            raise ValueError("nothing to adapt: Blend needs a model with BatchNorm")
        for layer in layers:
            layer.register_buffer("own_share", layer.running_mean.new_tensor(share))
            layer.register_forward_pre_hook(blend)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Any:
        return self.model(x)

    def reset(self) -> None:
        """There is nothing to forget."""

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)


def blend(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    """Move each frame from its mixed statistics to the source's, which the layer then removes."""
    (x,) = inputs
    if x.numel() == len(x) * layer.num_features:
        return x
    values = x.flatten(2).float()  # (B, C, positions)
    own_var, own_mean = torch.var_mean(values, 2, correction=0, keepdim=True)
    source_mean, source_var = (
        layer.running_mean.float()[:, None],
        layer.running_var.float()[:, None],
    )
    mean = source_mean + layer.own_share * (own_mean - source_mean)
    var = source_var + layer.own_share * (own_var - source_var)
    scale = ((source_var + layer.eps) / (var + layer.eps)).sqrt()
    return ((values - mean) * scale + source_mean).to(x.dtype).reshape(x.shape)
