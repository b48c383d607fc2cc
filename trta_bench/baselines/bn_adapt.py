"""BN Adapt: normalize each test batch with its own statistics, and learn nothing.

Nado et al., "Evaluating Prediction-Time Batch Normalization for Robustness under Covariate Shift",
2020, in the form that CoTTA's code uses as a baseline: the source statistics are not blended in.

    method = bn_adapt.BNAdapt(bn_adapt.configure_model(model))
    logits = method(x)

Departures from that code (github.com/qinenergy/cotta):
- The running statistics, which it updates and never reads, are left alone. Dropout stays off.
- A layer that sees a single value per channel falls back on the source statistics.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["BNAdapt", "configure_model"]

FORMAT = 1  # of state_dict()


class BNAdapt(nn.Module):
    """Has no state: a prediction depends on the other images of its batch, and on nothing else."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        layers = [layer for layer in model.modules() if isinstance(layer, BatchNorm)]
        if not layers:
            raise ValueError("nothing to adapt: BN Adapt needs a model with BatchNorm")
        stored = [layer for layer in layers if layer.track_running_stats]
        if stored == layers or any(isinstance(layer, nn.BatchNorm2d) for layer in stored):
            raise ValueError("nothing to adapt: call configure_model(model) first")
        self.model = model.eval()
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)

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
        """There is nothing to restore."""


# Preparing the model.


def configure_model(model: nn.Module, all_batchnorm: bool | None = None) -> nn.Module:
    """In place: freeze everything, and use test-batch statistics, with dropout off."""
    for layer in find_batchnorms(model, all_batchnorm):
        if layer.track_running_stats:
            layer.register_buffer("source_mean", layer.running_mean, persistent=False)
            layer.register_buffer("source_var", layer.running_var, persistent=False)
            del layer.running_mean, layer.running_var  # from here on they are plain attributes
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
            layer.register_forward_pre_hook(choose_statistics)
    return model.eval().requires_grad_(False)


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


def choose_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
    """The batch's own statistics (None), unless it has just one value a channel."""
    alone = inputs[0].numel() == layer.num_features
    layer.running_mean = layer.source_mean if alone else None
    layer.running_var = layer.source_var if alone else None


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


# Copies and checkpoints.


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
