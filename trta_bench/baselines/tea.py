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
  created on first use; `buffer_size=10_000` gives the full number. `reset()` forgets them too.
- GroupNorm and LayerNorm are trained too, and dropout stays off.
- An empty batch, or one with non-finite logits, chains or gradients, is not learned from.
"""

from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

__all__ = ["TEA", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
BUFFER_SLOTS, BUFFER_BYTES = 10_000, 2 * 10**9  # the default buffer stays within both


class TEA(nn.Module):
    """The chains wait in `buffer`, in main memory; `filled` tells which of its slots hold one."""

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
        logits = self.model(x.clone()).float()  # autograd cannot save an inference tensor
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
        restart = torch.rand(len(x), 1, 1, 1, generator=self.generator) < self.restart_probability
        chains = torch.where(restart, self.draw_starts(x.shape), self.buffer[slots]).to(x.device)

        generator = spawn(self.generator, x.device)
        for _ in range(self.langevin_steps):
            total = energy(self.model(chains.requires_grad_()).float()).sum()
            (slope,) = torch.autograd.grad(total, chains)
            noise = torch.randn(x.shape, generator=generator, device=x.device)
            chains = chains.detach() - self.step_size * slope + self.noise_std * noise

        if chains.isfinite().all():
            for slot, chain in zip(slots, chains.cpu(), strict=True):  # in order: slots may repeat
                self.buffer[slot] = chain
        return chains

    def draw_slots(self, count: int) -> list[int]:
        return torch.randint(len(self.buffer), (count,), generator=self.generator).tolist()

    def draw_starts(self, shape: torch.Size) -> Tensor:
        return torch.empty(shape).uniform_(-1, 1, generator=self.generator)

    def allocate(self, image: Tensor) -> None:
        """Size the buffer by the first image. Its pages take no memory until they are written."""
        if not len(self.buffer):
            size = self.buffer_size or min(BUFFER_SLOTS, BUFFER_BYTES // (4 * image.numel()))
            self.buffer: Tensor = torch.empty(size, *image.shape)
            self.filled: Tensor = torch.zeros(size, dtype=torch.bool)
        elif image.shape != self.buffer.shape[1:]:
            raise ValueError("the image size has changed: call reset() first")

    def reset(self) -> None:
        """Forget everything that was learned, and the chains."""
        self.model.load_state_dict(self.model_state, strict=False)
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        self.buffer, self.filled = torch.empty(0), torch.empty(0, dtype=torch.bool)

    def train(self, mode: bool = True) -> Self:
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
    return -logits.logsumexp(1)


def configure_model(model: nn.Module) -> nn.Module:
    """In place: train normalization layers only, on test-batch statistics, with dropout off."""
    model.eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, NORMS):
            layer.requires_grad_(True)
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


def collect_params(model: nn.Module) -> tuple[list[nn.Parameter], list[str]]:
    """The scales and shifts of the normalization layers, and their names."""
    found = {
        name: parameter
        for prefix, layer in model.named_modules()
        if isinstance(layer, NORMS)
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


def usable(logits: Tensor) -> bool:
    """Whether there is anything to learn from. One NaN would spoil every later prediction."""
    return len(logits) > 0 and bool(logits.isfinite().all())


def backward(loss: Tensor, optimizer: Optimizer) -> bool:
    """Give the optimizer's parameters fresh gradients, and tell whether those are finite."""
    params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=params)
    grads = [p.grad for p in params if p.grad is not None]
    return bool(nn.utils.get_total_norm(grads).isfinite())


def copy_trained(model: nn.Module) -> dict[str, Tensor]:
    """What a reset must restore. Frozen weights never change, so they need no copy."""
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A private copy of a saved state, if this file can read its format."""
    if state.get("format") != FORMAT:
        raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
    return deepcopy(state)
