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
- Batches under 32 are predicted with the source's statistics blended in, and learned from once
  they add up to 32. `configure_model(model, min_batch=1)` turns both off.
- An empty batch, or one with non-finite logits, chains or gradients, is not learned from.
"""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim import Optimizer

__all__ = ["TEA", "collect_params", "configure_model"]

FORMAT = 1  # of state_dict()
NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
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
        self.min_batch = min_batch_of(model)
        self.waiting: list[Tensor] = []  # the images of smaller batches
        self._register_load_state_dict_pre_hook(check_checkpoint, with_module=True)
        self.reset()

    @torch.inference_mode(False)  # also turns gradients on
    def forward(self, x: Tensor) -> Tensor:
        """Logits from after the step."""
        if len(x) < self.min_batch:
            return gather(self, x)
        return self.forward_and_adapt(x)

    def forward_and_adapt(self, x: Tensor) -> Tensor:
        logits = predict(self.model, x)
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

    @torch.inference_mode(False)
    def check(self, x: Tensor, output: Any = None) -> None:
        """Fail now on what an update would refuse. The runner calls this on its first batch."""
        predict(self.model, x[:2])

    def reset(self) -> None:
        """Forget everything that was learned, and the chains."""
        self.model.load_state_dict(self.model_state, strict=False)
        self.optimizer.load_state_dict(deepcopy(self.optimizer_state))
        self.generator.manual_seed(self.seed)
        self.buffer, self.filled = torch.empty(0), torch.empty(0, dtype=torch.bool)
        self.waiting = []

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode: dropout is always off, and adaptation always on."""
        return super().train(False)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Behind `.to()`. Reloading the optimizer's state moves it to its parameters."""
        super()._apply(*args, **kwargs)
        require_float32(self.model)
        self.optimizer.load_state_dict(self.optimizer.state_dict())
        return self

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
        state = deepcopy(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generator"].cpu())
        self.filled = state["filled"].cpu()
        self.buffer = torch.empty(len(self.filled), *state["chains"].shape[1:])
        self.buffer[self.filled] = state["chains"].cpu()


def energy(logits: Tensor) -> Tensor:
    """(B, C) -> (B,)."""
    return -per_class(logits).logsumexp(1)


def spawn(generator: torch.Generator, device: torch.device) -> torch.Generator:
    """A generator on `device` for large draws, seeded so that only its parent needs saving."""
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), generator=generator)))


def require_at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}, not {value}")


def require_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be between 0 and 1, not {value}")


# Preparing the model.


def configure_model(
    model: nn.Module, all_batchnorm: bool | None = None, min_batch: int = 32
) -> nn.Module:
    """In place: train normalization layers only, on test-batch statistics, with dropout off.

    Other BatchNorms than BatchNorm2d adapt their statistics, and are trained only if nothing else
    would be. `all_batchnorm=True` always trains them, and False leaves them alone.
    `min_batch=1` treats a small batch like any other, as the published method does.
    """
    batchnorms = find_batchnorms(model, all_batchnorm)
    use_batch_statistics(batchnorms)
    trained = [layer for layer in model.modules() if isinstance(layer, NORMS)]
    if all_batchnorm or not trained:
        trained += batchnorms
    model.eval().requires_grad_(False)
    for layer in trained:
        layer.requires_grad_(True)
    for part in model.modules():  # for `choose_statistics`, and for a method to read
        part.min_batch = min_batch  # type: ignore[assignment]
    return model


def collect_params(model: nn.Module) -> tuple[list[nn.Parameter], list[str]]:
    """The scales and shifts to be trained, and their names."""
    found = {
        name: parameter
        for prefix, layer in model.named_modules()
        if isinstance(layer, (BatchNorm, *NORMS))
        for name, parameter in layer.named_parameters(prefix, recurse=False)
        if parameter.requires_grad
    }
    if not found:
        raise ValueError(
            "nothing to adapt: configure a model with BatchNorm, GroupNorm or LayerNorm"
        )
    return list(found.values()), list(found)


def require_configured(model: nn.Module) -> None:
    """Fail unless something is trained and BatchNorm uses the batch's statistics."""
    stored = any(isinstance(m, nn.BatchNorm2d) and m.track_running_stats for m in model.modules())
    if stored or not any(p.requires_grad for p in model.parameters()):
        raise ValueError("the model is not ready to adapt: call configure_model(model) first")
    require_float32(model)


def require_float32(model: nn.Module) -> None:
    """In 16 bits, most steps would be rounded away."""
    for name, p in model.named_parameters():
        if p.requires_grad and p.element_size() < 4:
            raise ValueError(f"{name} is {p.dtype}: keep float32 weights, and use torch.autocast")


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


def use_batch_statistics(batchnorms: list[Any]) -> None:
    """Keep each layer's statistics aside, as `source_mean` and `source_var`."""
    for layer in batchnorms:
        if layer.track_running_stats:
            layer.register_buffer("source_mean", layer.running_mean, persistent=False)
            layer.register_buffer("source_var", layer.running_var, persistent=False)
            del layer.running_mean, layer.running_var  # from here on they are plain attributes
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
            layer.register_forward_pre_hook(choose_statistics)


# Small batches.


def choose_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
    """Before each pass. A small batch's statistics are noisy, so blend in the source's."""
    (x,) = inputs
    mean, var = None, None  # BatchNorm then uses the batch's own
    if x.numel() <= layer.num_features:  # one value a channel has no variance
        mean, var = layer.source_mean, layer.source_var
    elif len(x) < layer.min_batch:
        share = len(x) / (len(x) + layer.min_batch)  # the source counts as so many images
        mean, var = layer.source_mean.clone(), layer.source_var.clone()
        F.batch_norm(x.detach(), mean, var, training=True, momentum=share)  # blends in place
        var += (1 / share - 1) * (mean - layer.source_mean) ** 2  # the spread between the two
    layer.running_mean, layer.running_var = mean, var


def min_batch_of(model: nn.Module) -> int:
    """What `configure_model` was given, even if the model has been wrapped since."""
    return max(getattr(part, "min_batch", 1) for part in model.modules())


def gather(method: Any, x: Tensor, *extra_loss: Any) -> Tensor:
    """Steps on a few images collapse the model. Predict them now, and learn once they add up."""
    if not method.waiting:
        method.check(x)  # with gradients on, which `are_probabilities` needs
    with torch.no_grad():
        logits = predict(method.model, x)
    if logits.ndim > 2:  # each pixel is a sample, so one image is enough (and 32 may not fit)
        method.min_batch = 1
        return method.forward_and_adapt(x, *extra_loss)
    if usable(logits):
        if any(extra_loss):
            raise ValueError(f"extra_loss needs at least min_batch={method.min_batch} images")
        method.waiting.extend(x.detach().clone())
    if len(method.waiting) >= method.min_batch:
        images, method.waiting = method.waiting, []
        method.forward_and_adapt(stack(images, like=x))
    return logits


def stack(images: list[Tensor], like: Tensor) -> Tensor:
    """Stored images as one batch, with the size, type and device of the batch `like`."""
    size, rows = like.shape[2:], [image.to(like)[None] for image in images]
    return torch.cat(
        [x if x.shape[2:] == size else F.interpolate(x, size, mode="area") for x in rows]
    )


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
    optimizer.zero_grad()
    loss.backward(inputs=params)
    return bool(nn.utils.clip_grad_norm_(params, torch.inf).isfinite())  # clips nothing


# Copies and checkpoints.


def copy_trained(model: nn.Module) -> dict[str, Tensor]:
    """What a reset must restore. Frozen weights never change, so they need no copy."""
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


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
