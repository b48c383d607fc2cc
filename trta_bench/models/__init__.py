"""Models by name. Each takes RGB images in [0, 1] and returns float32 logits."""

from difflib import get_close_matches
from types import MethodType
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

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


class Unavailable(OSError):
    """Weights could not be fetched."""


def config(name: str) -> dict[str, Any]:
    """What is known of a model without building it. Refuses an unknown name."""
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
        known = ", ".join([*PINNED, "resnext29"])
        raise ValueError(f"unknown model {name!r}: {hint}choose from {known}, or any timm name")
    return found.to_dict() | {"architecture": architecture, "name": full}


def image_size(name: str) -> int:
    return config(name)["input_size"][-1]


def describe(name: str, weights: str | None) -> str:
    """Which weights a name stands for."""
    found = config(name)
    tagged = ".".join(filter(None, [found["architecture"], found.get("tag")]))
    return weights or HUB_FILES.get(name) or found.get("hf_hub_id") or tagged


def build(name: str, **options: Any) -> Any:
    """The architecture, with random weights unless `pretrained=True`."""
    if name == "resnext29":
        return ResNeXt29(**options).eval()
    return timm.create_model(config(name)["name"], **options).eval()


def load(name: str, weights: str | None = None) -> Any:
    """The architecture with the weights that it names, or those of a file. Never any others."""
    if name == "resnext29" and not weights:
        raise ValueError(f"resnext29 needs a weights file: give --base-weights, from {RESNEXT29}")
    described = describe(name, weights)
    if not weights:
        try:
            if name not in HUB_FILES:
                return build(name, pretrained=True)
            weights = hf_hub_download(HUB_FILES[name], "model.safetensors")
        except Exception as error:  # the hub's client and timm raise many types
            raise Unavailable(
                f"cannot fetch the weights {described} ({type(error).__name__}): check the"
                " connection to huggingface.co, or give a file with --base-weights or --ref-weights"
            ) from None
    state = checkpoints.read(weights)
    head = next((state[k] for h in heads(config(name)) if (k := f"{h}.weight") in state), None)
    model = build(name) if head is None else build(name, num_classes=len(head))
    wanted = model.state_dict()
    wrong = [k for k in wanted | state if k not in wanted or k not in state]
    wrong = [k for k in wrong if not k.endswith("num_batches_tracked")]  # older files lack it
    wrong += [k for k in wanted if k in state and wanted[k].shape != state[k].shape]
    if wrong:
        raise ValueError(
            f"{weights} does not fit {name}: {len(wrong)} entries are missing, unexpected or of"
            f" another shape, first {wrong[0]}. Name its architecture with --base or --ref"
        )
    model.load_state_dict(state, strict=False)
    return model


def heads(found: dict[str, Any]) -> list[str]:
    names = found.get("classifier") or []
    return [names] if isinstance(names, str) else list(names)


def keep_classes(model: Any, columns: list[int]) -> None:
    """Cut the head down, so that no method ever sees the other classes."""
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
) -> nn.Module:
    """Give the model its input statistics, layout and precision, in place.

    A wrapper module would rename every layer, and SAR chooses layers by name.
    """
    for key, neutral in {"mean": 0.0, "std": 1.0}.items():
        value = torch.tensor(model.pretrained_cfg[key] if normalize else [neutral])
        model.register_buffer(f"input_{key}", value.view(-1, 1, 1), persistent=False)
    model.precision, model.input_layout = precision, layout
    model.forward = MethodType(forward, model)
    return model.to(device, memory_format=layout)


def forward(model: Any, x: Tensor) -> Tensor:
    x = ((x - model.input_mean) / model.input_std).contiguous(memory_format=model.input_layout)
    if model.precision == "fp32":
        return type(model).forward(model, x)
    # The cache of cast weights is common to all threads, and would go stale at a step.
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        return type(model).forward(model, x).float()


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
