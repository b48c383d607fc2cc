"""A network made ready to serve: RGB images in [0, 1] go in, and float32 logits come out."""

from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import lens

from .. import userfiles

FILTERS = "trta_filters."  # in a file of --save-model, the keys of Lens's filters
LOGITS = "logits of shape (B, C), or (B, C, H, W) for a segmenter"


class Output(NamedTuple):
    classes: int
    maps: bool  # a prediction for each pixel


def deploy(
    model: Any,
    device: torch.device,
    precision: str = "fp32",
    *,
    normalize: bool = True,
    layout: torch.memory_format = torch.channels_last,
    own: bool = False,
) -> nn.Module:
    """Give the model its input statistics, layout and precision, in place.

    A wrapper module would rename every layer, and SAR chooses layers by name. A user's `own` model
    normalizes for itself and keeps its layout, since a `view` in it would fail on another.
    """
    for key, neutral in {"mean": 0.0, "std": 1.0}.items():
        value = torch.tensor(model.pretrained_cfg[key] if normalize and not own else [neutral])
        model.register_buffer(f"trta_{key}", value.view(-1, 1, 1), persistent=False)
    model.trta_precision, model.trta_own, model.trta_columns = precision, own, None
    model.trta_layout = torch.contiguous_format if own else layout
    vars(model).setdefault("trta_filters", nn.Sequential()).to(device)
    model.trta_forward = getattr(model, "trta_forward", model.forward)
    model.forward = MethodType(forward, model)
    return model.to(device) if own else model.to(device, memory_format=layout)


def forward(model: Any, x: Tensor) -> Tensor:
    x = (model.trta_filters(x) - model.trta_mean) / model.trta_std
    x = x.contiguous(memory_format=model.trta_layout)
    # The cache of cast weights is common to all threads, and would go stale at a step.
    autocast = partial(torch.autocast, x.device.type, torch.bfloat16, cache_enabled=False)
    with autocast() if model.trta_precision == "bf16" else nullcontext():
        logits = model.trta_forward(x)
    logits = as_logits(logits, x)
    return logits[:, model.trta_columns] if model.trta_columns else logits


def as_logits(found: Any, x: Tensor) -> Tensor:
    """Float32, with two classes or more, and at the size of the images `x` if it is a map."""
    if not isinstance(found, Tensor):
        raise TypeError(f"it returns a {type(found).__name__}, not {LOGITS}")
    logits = found.float() if found.dim() > 1 else found.float().reshape(-1, 1)
    is_map = logits.dim() == 4 and logits.shape[2:] != (1, 1)
    if len(logits) != len(x) or not (logits.dim() == 2 or is_map):
        raise TypeError(f"it returns the shape {tuple(found.shape)}, not {LOGITS}")
    if logits.shape[1] == 1:  # one logit z stands for two classes, [0, z]
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    if is_map and logits.shape[2:] != x.shape[2:]:
        logits = nn.functional.interpolate(logits, x.shape[2:], mode="bilinear")
    return logits


def probe(model: Any, name: str, x: Tensor) -> None:
    """Try a deployed model on a batch, and note what it returns."""
    try:
        with userfiles.blame(), torch.no_grad():
            logits = model(x)
    except (RuntimeError, TypeError, AssertionError) as error:
        cause = " ".join(str(error).split())
        if userfiles.OUT_OF_MEMORY.search(cause):
            raise
        raise ValueError(f"{name} fails on images of shape {tuple(x.shape)}: {cause}") from None
    model.trta_output = Output(logits.shape[1], logits.dim() == 4)


def output(model: Any) -> Output:
    """What `probe` found."""
    return model.trta_output


def put_filters(model: nn.Module, state: dict[str, Tensor], path: str) -> None:
    """For `deploy` to run first. They are no layers of the model, so no method trains them."""
    state = {key.removeprefix(FILTERS): value for key, value in state.items()}
    count = len({key.partition(".")[0] for key in state})
    filters = nn.Sequential(*(lens.Filter() for _ in range(count)))
    try:
        filters.load_state_dict(state)
    except RuntimeError:
        raise ValueError(f"{path} holds a filter that is not Lens's") from None
    vars(model)["trta_filters"] = filters.requires_grad_(False)


def heads(found: dict[str, Any]) -> list[str]:
    names = found.get("classifier") or []
    return [names] if isinstance(names, str) else list(names)


def keep_classes(model: Any, columns: list[int]) -> None:
    """Cut the head down, so that no method ever sees the other classes."""
    model.trta_output = output(model)._replace(classes=len(columns))
    if model.trta_own:  # whose head is unknown
        model.trta_columns = columns
        return
    for name in heads(model.pretrained_cfg):
        head = model.get_submodule(name)
        for key, parameter in list(head.named_parameters()):
            setattr(head, key, nn.Parameter(parameter.detach()[columns]))
        head.out_features = len(columns)
    model.num_classes = len(columns)


def store_frozen_in_bfloat16(model: nn.Module) -> None:
    """Cast once what autocast would cast on every pass. Results stay the same, bit for bit."""
    layer: Any
    for layer in model.modules():
        if type(layer) in (nn.Conv2d, nn.Linear) and not layer.weight.requires_grad:
            layer.bfloat16()


def unfuse_attention(model: nn.Module) -> None:
    """On a CPU in bfloat16, fused attention gains less going forward than it loses going back."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = False
