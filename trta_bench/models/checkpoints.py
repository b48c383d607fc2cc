"""Weights files as people save them, read without running any pickled code."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

# From the Transformers layout of a ViT to timm's.
VIT_NAMES = {
    r"vit\.embeddings\.cls_token": "cls_token",
    r"vit\.embeddings\.position_embeddings": "pos_embed",
    r"vit\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"vit\.encoder\.layer\.(\d+)\.attention\.attention\.query": r"blocks.\1.attn.qkv",
    r"vit\.encoder\.layer\.(\d+)\.attention\.output\.dense": r"blocks.\1.attn.proj",
    r"vit\.encoder\.layer\.(\d+)\.intermediate\.dense": r"blocks.\1.mlp.fc1",
    r"vit\.encoder\.layer\.(\d+)\.output\.dense": r"blocks.\1.mlp.fc2",
    r"vit\.encoder\.layer\.(\d+)\.layernorm_before": r"blocks.\1.norm1",
    r"vit\.encoder\.layer\.(\d+)\.layernorm_after": r"blocks.\1.norm2",
    r"vit\.layernorm": "norm",
    r"classifier": "head",
}


def read(path: str | Path) -> dict[str, Tensor]:
    """The state dict in a file, out of any training checkpoint or wrapper module around it."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        start = file.read(512).strip()
    if not start or start.lower().startswith((b"<!doctype", b"<html")):
        found = "a web page" if start else "empty"
        raise ValueError(f"{path} is {found}, not a checkpoint: download it again in a browser")
    try:
        if path.suffix.lower() == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each format and kind of damage has its own type
        raise ValueError(
            f"{path} is truncated, damaged or holds more than weights ({type(error).__name__}):"
            " download it again, or save model.state_dict() alone"
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]  # type: ignore[assignment]
    if not (isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))):
        raise ValueError(f"{path} does not hold a state dict: save model.state_dict() alone")
    # RobustBench's wrappers add the input statistics, which here belong to the architecture.
    state = {
        k: v for k, v in state.items() if not re.fullmatch(r"(module\.|model\.)*(mu|sigma)", k)
    }
    for prefix in ("_orig_mod.", "module.", "model."):
        if all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return from_transformers(state) if "vit.embeddings.cls_token" in state else state


def from_transformers(state: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, value in state.items():
        if ".query." in key:
            value = torch.cat([state[key.replace("query", p)] for p in ("query", "key", "value")])
        if pattern := next((p for p in VIT_NAMES if re.match(p, key)), None):
            renamed[re.sub(pattern, VIT_NAMES[pattern], key)] = value
    return renamed
