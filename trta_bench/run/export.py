"""The served model as weights that `--base-weights` loads."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from .. import results


class Export:
    """`plain` is a copy of the base from before the method changed it."""

    def __init__(self, method: Any, plain: nn.Module) -> None:
        self.method, self.plain = method, plain
        self.refusal = ValueError(
            "this method serves more than the base model's weights can hold: leave out --save-model"
        )
        inside = {id(tensor) for tensor in self.network().state_dict(keep_vars=True).values()}
        if not inside.issuperset(map(id, method.model.state_dict(keep_vars=True).values())):
            raise self.refusal
        if not plain.state_dict().keys() >= self.network().state_dict().keys():
            raise self.refusal

    def network(self) -> Any:
        """The base model, inside whatever the method has put around it."""
        found = [layer for layer in self.method.model.modules() if hasattr(layer, "trta_forward")]
        if not found:
            raise self.refusal
        return found[0]

    @torch.no_grad()
    def save(self, path: str, x: Tensor) -> None:
        """A BatchNorm layer that has no statistics of its own gets those of the images `x`."""
        network, state = self.network(), self.plain.state_dict()
        # A frozen weight that was cast to bfloat16 keeps its float32 original.
        state |= {k: v for k, v in network.state_dict().items() if v.dtype == state[k].dtype}

        def note(name: str, layer: Any, inputs: tuple[Tensor]) -> None:
            var, mean = layer.running_var, layer.running_mean
            if layer.training or mean is None:
                channels = inputs[0].float().transpose(0, 1).flatten(1)
                var, mean = torch.var_mean(channels, 1, correction=0)
            state.update({f"{name}.running_mean": mean, f"{name}.running_var": var})

        with ExitStack() as hooks:
            for name, layer in network.named_modules():
                if isinstance(layer, BatchNorm) and f"{name}.running_mean" in state:
                    hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
            served = network(x)
        self.plain.load_state_dict(state)
        if not served.isfinite().all():
            raise ValueError(f"the adapted model's logits are not finite: {path} was not written")
        if not (self.plain(x) - served).norm() <= 0.1 * served.norm():  # room for bfloat16
            raise self.refusal
        write(path, {key: value.cpu().contiguous().clone() for key, value in state.items()})


def write(path: str, state: dict[str, Tensor]) -> None:
    with results.replacing(path) as file:
        if path.lower().endswith(".safetensors"):
            file.buffer.write(safetensors.torch.save(state))
        else:
            torch.save(state, file.buffer)
