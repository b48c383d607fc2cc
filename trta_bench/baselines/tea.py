"""TEA: treat the classifier as an energy model, and lower the energy of the test images.

Yuan et al., "TEA: Test-time Energy Adaptation", CVPR 2024.

An image's energy is minus the log-sum-exp of its logits. Persistent Langevin chains find images
of low energy; each step raises their energy and lowers the test batch's. Only the scales and
shifts of normalization layers are trained. Without resets, expect a long stream to collapse.

    model = tea.configure_model(model)
    params, names = tea.collect_params(model)
    method = tea.TEA(model, torch.optim.Adam(params, lr=1e-5))
    logits = method(x)  # adapts, then predicts

Departures from the authors' code (github.com/yuanyige/tea):
- It has no ImageNet setting, so the learning rate above is our choice.
- Its 10,000 chains would take 6 GB at 224x224. By default we keep as many as fit in 2 GB, each
  created on first use; `buffer_size=10_000` gives the full number. `reset()` forgets them too,
  and so does a change of image size.
- GroupNorm and LayerNorm are trained too, and dropout stays off.
- An empty batch, or one with non-finite logits, chains or gradients, is not learned from.
"""

from copy import deepcopy
from typing import Any
from warnings import warn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

__all__ = ["TEA", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
BUFFER_SLOTS, BUFFER_BYTES = 10_000, 2 * 10**9  # the default buffer stays within both


class TEA(nn.Module):
    """The chains wait in `buffer`, in main memory; `filled` tells which of its slots hold one."""

    buffer: Tensor
    filled: Tensor

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        langevin_steps: int = 20,
        step_size: float = 0.1,
        noise_std: float = 0.01,
        buffer_size: int | None = None,
        restart_probability: float = 0.05,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_configured(model)
        require_at_least(0, langevin_steps=langevin_steps, step_size=step_size, noise_std=noise_std)
        require_fractions(restart_probability=restart_probability)
        if buffer_size is not None:
            require_at_least(1, buffer_size=buffer_size)
        self.model, self.optimizer = model.eval(), optimizer
        self.langevin_steps, self.step_size, self.noise_std = langevin_steps, step_size, noise_std
        self.buffer_size, self.restart_probability = buffer_size, restart_probability
        self.seed, self.generator = seed, torch.Generator()
        self.model_state = copy_trained(model)
        self.optimizer_state = deepcopy(optimizer.state_dict())
        self.reset()

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """Logits from after the step."""
        logits = predict(self.model, x.clone())  # autograd cannot save an inference tensor
        if not usable(logits):
            return logits.detach()
        loss = energy(logits).mean() - energy(self.model(self.sample(x)).float()).mean()
        if backward(loss, self.optimizer):
            self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            return self.model(x).float()

    def sample(self, x: Tensor) -> Tensor:
        """Advance one stored chain for each image of `x`, and store them again."""
        self.allocate(x[0])
        slots = self.draw_slots(len(x))
        for slot, start in zip(slots, self.draw_starts(x.shape), strict=True):
            if not self.filled[slot]:
                self.buffer[slot], self.filled[slot] = start, True
        restart = torch.rand(len(x), generator=self.generator) < self.restart_probability
        restart = restart.view(-1, *[1] * (x.ndim - 1))
        chains = torch.where(restart, self.draw_starts(x.shape), self.buffer[slots]).to(x.device)

        generator = spawn(self.generator, x.device)
        for _ in range(self.langevin_steps):
            total = energy(self.model(chains.requires_grad_().to(x.dtype)).float()).sum()
            (slope,) = torch.autograd.grad(total, chains)
            noise = torch.randn(x.shape, generator=generator, device=x.device)
            chains = chains.detach() - self.step_size * slope + self.noise_std * noise

        if chains.isfinite().all():
            for slot, chain in zip(slots, chains.cpu(), strict=True):  # in order: slots may repeat
                self.buffer[slot] = chain
        return chains.to(x.dtype)

    def draw_slots(self, count: int) -> list[int]:
        return torch.randint(len(self.buffer), (count,), generator=self.generator).tolist()

    def draw_starts(self, shape: torch.Size) -> Tensor:
        return torch.empty(shape).uniform_(-1, 1, generator=self.generator)

    def allocate(self, image: Tensor) -> None:
        """A new buffer for each new image size. Its pages take no memory until they are written."""
        if not len(self.filled) or image.shape != self.buffer.shape[1:]:
            size = self.buffer_size or min(BUFFER_SLOTS, BUFFER_BYTES // (4 * image.numel()))
            self.buffer = torch.empty(size, *image.shape)
            self.filled = torch.zeros(size, dtype=torch.bool)

    def reset(self) -> None:
        """Forget everything that was learned, and the chains."""
        self.model.load_state_dict(self.model_state, strict=False)
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        self.buffer, self.filled = torch.empty(0), torch.empty(0, dtype=torch.bool)

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "optimizer": self.optimizer.state_dict(),
            "generator": self.generator.get_state(),
            "filled": self.filled.clone(),
            "chains": self.buffer[self.filled],
        }

    @torch.inference_mode(False)  # later updates write to these tensors
    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = checked(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())
        self.filled = state["filled"].cpu()
        self.buffer = torch.empty(len(self.filled), *state["chains"].shape[1:])
        self.buffer[self.filled] = state["chains"].cpu()


def energy(logits: Tensor) -> Tensor:
    """(B, C) -> (B,)."""
    return -per_class(logits).logsumexp(1)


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


def spawn(generator: torch.Generator, device: torch.device) -> torch.Generator:
    """A generator on `device` for large draws, seeded so that only its parent needs saving."""
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), generator=generator)))


def require_configured(model: nn.Module) -> None:
    """Fail unless something is trained and BatchNorm uses the batch's statistics."""
    stored = any(isinstance(m, nn.BatchNorm2d) and m.track_running_stats for m in model.modules())
    if stored or not any(p.requires_grad for p in model.parameters()):
        raise ValueError("the model is not ready to adapt: call configure_model(model) first")


def require_at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, not {value}")


def require_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be between 0 and 1, not {value}")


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


def backward(loss: Tensor, optimizer: Optimizer) -> bool:
    """Give the optimizer's parameters fresh gradients, and tell whether those are finite."""
    params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    eps = optimizer.param_groups[0].get("eps")
    if isinstance(eps, float) and eps < 6e-8 and any(p.dtype == torch.float16 for p in params):
        raise ValueError(f"eps={eps} is 0 in float16: use SGD, or float32 weights under autocast")
    optimizer.zero_grad()
    loss.backward(inputs=params)
    return bool(nn.utils.clip_grad_norm_(params, torch.inf).isfinite())  # clips nothing


def copy_trained(model: nn.Module) -> dict[str, Tensor]:
    """What a reset must restore. Frozen weights never change, so they need no copy."""
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A private copy of a saved state, if this file can read its format."""
    if state.get("format") != FORMAT:
        raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
    return deepcopy(state)
