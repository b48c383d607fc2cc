"""Models by name. Each takes RGB images in [0, 1] and returns float32 logits."""

import inspect
from contextlib import nullcontext
from difflib import get_close_matches
from functools import partial
from types import MethodType
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

import lens

from .. import userfiles
from . import checkpoints
from .resnext import ResNeXt29

# The papers' checkpoints. Without a tag, timm would pick newer and different weights.
PINNED = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.tv_in1k",
    "resnet101": "resnet101.tv_in1k",
    "wide_resnet50": "wide_resnet50_2.tv_in1k",
    "resnext50": "resnext50_32x4d.tv_in1k",
    "resnet50_gn": "resnet50_gn.a1h_in1k",
    "vit_base": "vit_base_patch16_224.augreg_in21k_ft_in1k",
    "efficientvit_b1": "efficientvit_b1.r224_in1k",
    "vit_base_google": "vit_base_patch16_224.orig_in21k_ft_in1k",
}
HUB_FILES = {"vit_base_google": "google/vit-base-patch16-224"}  # in the Transformers layout
RESNEXT29 = "https://drive.google.com/uc?id=1ocnHbvDdOBLvgNr6K7vEYL08hUdkD1Rv"
FILTERS = "trta_filters."  # in a file of --save-model, the keys of Lens's filters


class Unavailable(OSError):
    """Weights could not be fetched."""


def config(name: str) -> dict[str, Any]:
    """What is known of a model without building it. Refuses an unknown name."""
    if spec := userfiles.split(name):
        spec.source()
        return {"architecture": "own", "input_size": [None], "fixed_input_size": False}
    if name == "resnext29":
        shape = {"input_size": (3, 32, 32), "fixed_input_size": True}
        return {"architecture": name, **shape, **ResNeXt29.pretrained_cfg}
    full = PINNED.get(name, name)
    architecture = full.partition(".")[0]
    try:
        found = timm.models.get_pretrained_cfg(full) if timm.is_model(full) else None
    except RuntimeError:  # an unknown tag
        found = None
    if found is None:
        close = get_close_matches(name, [*PINNED, *timm.list_pretrained()], n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        known = ", ".join([*PINNED, "resnext29", "any timm name or FILE.py:FUNCTION"])
        raise ValueError(f"unknown model {name!r}: {hint}choose from {known}")
    return found.to_dict() | {"architecture": architecture, "name": full}


def image_size(name: str) -> int | None:
    return config(name)["input_size"][-1]


def describe(name: str, weights: str | None) -> str:
    """Which weights a name stands for."""
    if userfiles.split(name):
        return weights or name
    found = config(name)
    tagged = ".".join(filter(None, [found["architecture"], found.get("tag")]))
    return weights or HUB_FILES.get(name) or found.get("hf_hub_id") or tagged


def build(name: str, size: int | None = None, **options: Any) -> Any:
    """The architecture, with random weights unless `pretrained=True` or it is a user's own."""
    if spec := userfiles.split(name):
        return build_own(spec)
    if name == "resnext29":
        return ResNeXt29(**options).eval()
    if size and config(name)["fixed_input_size"]:
        options["img_size"] = size
    return timm.create_model(config(name)["name"], **options).eval()


def build_own(spec: userfiles.Spec) -> nn.Module:
    function = spec.load()
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ValueError(f"{spec} must take no arguments: {error}") from None
    with userfiles.blame():
        model = function()
    if not isinstance(model, nn.Module):
        raise ValueError(f"{spec} must return an nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError(f"{spec} returns TorchScript, which cannot adapt: return the plain module")
    return getattr(model, "_orig_mod", model).eval()  # torch.compile's wrapper cannot be copied


def load(name: str, weights: str | None = None, size: int | None = None) -> Any:
    """The architecture with the weights that it names, or those of a file. Never any others."""
    if userfiles.split(name) and not weights:
        return build(name)
    if name == "resnext29" and not weights:
        raise ValueError(f"resnext29 needs a weights file: give --base-weights, from {RESNEXT29}")
    sized: Any = {"size": size} if size else {}
    described = describe(name, weights)
    if not weights:
        try:
            if name not in HUB_FILES:
                return build(name, pretrained=True, **sized)
            weights = hf_hub_download(HUB_FILES[name], "model.safetensors")
        except Exception as error:  # the hub's client and timm raise many types
            raise Unavailable(
                f"cannot fetch the weights {described} ({type(error).__name__}): check the"
                " connection to huggingface.co, or give a file with --base-weights or --ref-weights"
            ) from None
    try:
        state = checkpoints.read(weights, statistics=True)
        filters = {key: state.pop(key) for key in [*state] if key.startswith(FILTERS)}
        count = checkpoints.classes(state, heads(config(name)))
        model = build(name, **sized, **({"num_classes": count} if count else {}))
        checkpoints.fit(model, state, weights, name)
        put_filters(model, filters, weights)
    except ValueError as error:
        if name == "resnext29":
            raise ValueError(f"{error}. The published weights are at {RESNEXT29}") from None
        raise
    return model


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
    if getattr(model, "trta_own", False):  # whose head is unknown
        model.trta_columns = columns
        return
    for name in heads(model.pretrained_cfg):
        head = model.get_submodule(name)
        for key, parameter in list(head.named_parameters()):
            setattr(head, key, nn.Parameter(parameter.detach()[columns]))
        head.out_features = len(columns)
    model.num_classes = len(columns)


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
    if not isinstance(logits, Tensor):
        raise TypeError(f"it returns a {type(logits).__name__}, not logits of shape (B, C)")
    if logits.shape[1:] in ((), (1,)):  # one logit z stands for two classes, [0, z]
        logits = nn.functional.pad(logits.reshape(-1, 1), (1, 0))
    if logits.dim() != 2 or len(logits) != len(x):
        raise TypeError(f"it returns the shape {tuple(logits.shape)}, not logits of shape (B, C)")
    return (logits[:, model.trta_columns] if model.trta_columns else logits).float()


def count_classes(model: nn.Module, name: str, x: Tensor) -> int:
    """By trying a deployed model on a batch."""
    try:
        with userfiles.blame(), torch.no_grad():
            return model(x).shape[1]
    except (RuntimeError, TypeError, AssertionError) as error:
        if userfiles.OUT_OF_MEMORY.search(cause := " ".join(str(error).split())):
            raise
        raise ValueError(f"{name} fails on images of shape {tuple(x.shape)}: {cause}") from None


def store_frozen_in_bfloat16(model: nn.Module) -> None:
    """Cast once what autocast would cast on every pass. Results stay the same, bit for bit."""
    for layer in model.modules():
        if (
            type(layer) in (nn.Conv2d, nn.Linear)
            and not layer.get_parameter("weight").requires_grad
        ):
            layer.bfloat16()


def unfuse_attention(model: nn.Module) -> None:
    """On a CPU in bfloat16, fused attention gains less going forward than it loses going back."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = False
