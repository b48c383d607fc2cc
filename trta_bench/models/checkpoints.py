"""Weights files as people save them, read without running any pickled code."""

import math
import os
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

State = dict[str, Tensor]
NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module")
WRAPPERS = r"(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
STATISTICS = rf"({WRAPPERS}|model\.)*(mu|sigma)"  # of the input, as RobustBench's wrappers add them
SAVE = "save model.state_dict() alone with torch.save"
NOT_WEIGHTS = {  # by their first bytes
    rb"\s*$": "is empty, not a checkpoint: download it again in a browser",
    rb"(?i)\s*<(!doctype|html)": "is a web page, not a checkpoint: download it again in a browser",
    rb"version https://git-lfs": "is a Git LFS pointer, not a checkpoint: run git lfs pull",
    rb"\x80[\x04\x05]\x95": f"was written by pickle itself, and cannot be read safely: {SAVE}",
    rb"\x1f\x8b\x08": "is compressed with gzip: unpack it first",
}
# PyTorch's format before 1.6 cannot be asked which classes it holds. These are the usual ones.
OLD_CLASSES = [
    "argparse.Namespace",
    "numpy.dtype",
    *(f"numpy.{c}.multiarray.scalar" for c in ("core", "_core")),
]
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


class Inert:
    """Stands in for a pickled class or function, which is then neither imported nor called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def stand_in(name: str) -> Any:
    """PyTorch's restricted unpickler adds items only to plain containers."""
    if re.search(r"(?i)(dict|cfgnode|munch|deque|list)$", name):
        container = list if name.lower().endswith(("deque", "list")) else OrderedDict
        if not name.startswith("torch.nn."):
            return type("Container", (), {"__new__": lambda *arguments: container()})
    return Inert


def unpack(path: Path) -> Any:
    """What a file holds, with stand-ins for all but tensors and plain values."""
    with path.open("rb") as file:
        start = file.read(512)
        for pattern, cause in NOT_WEIGHTS.items():
            if re.match(pattern, start):
                raise ValueError(f"{path} {cause}")
        try:
            if start[8:9] == b"{":
                return load_file(path)
            zipped = start.startswith(b"PK")
            names = (
                torch.serialization.get_unsafe_globals_in_checkpoint(path)
                if zipped
                else OLD_CLASSES
            )
            file.seek(0)
            with torch.serialization.safe_globals([(stand_in(name), name) for name in names]):
                return torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # each format and kind of damage has its own type
            text = str(error)
    if "torchscript" in text.lower():
        raise ValueError(f"{path} is a TorchScript program, which is never run: {SAVE}")
    if zipfile.is_zipfile(path) and not re.match(rb"(?s).{30}[^\0]*/data\.pkl", start):
        raise ValueError(f"{path} is a zip of other files, not a checkpoint: unpack it, or {SAVE}")
    if start.startswith(b"PK") and "Unsupported operand" in text:
        raise ValueError(f"{path} has a pickle_protocol that cannot be read safely: {SAVE}")
    if re.search("GLOBAL|Can only|call reduce", text):
        raise ValueError(f"{path} holds more than weights, and cannot be read safely: {SAVE}")
    raise ValueError(
        f"{path} is truncated, or is no PyTorch or safetensors file: download it again, or {SAVE}"
    )


def tensors(value: Any) -> State:
    """The named tensors in a dict, or in what is left of a pickled module."""
    if isinstance(value, Inert) and isinstance(module := getattr(value, "state", None), dict):
        unsaved = module.get("_non_persistent_buffers_set", ())
        value = {**module.get("_parameters", {}), **module.get("_buffers", {})}
        value = {key: tensor for key, tensor in value.items() if key not in unsaved}
        for name, child in module.get("_modules", {}).items():
            value |= {f"{name}.{key}": tensor for key, tensor in tensors(child).items()}
    pairs = value.items() if isinstance(value, dict) else ()
    return {key: v for key, v in pairs if isinstance(key, str) and torch.is_tensor(v)}


def read(path: str | Path, *, statistics: bool = False) -> State:
    """The state dict in a file, out of any training checkpoint or wrapper module around it.

    `statistics` keeps RobustBench's `mu` and `sigma`, for a model that may have them too.
    """
    path = Path(path).expanduser()
    saved = unpack(path)
    saved = dict(enumerate(saved)) if isinstance(saved, list | tuple) else saved
    while isinstance(saved, dict):
        nests = [
            key for key in NESTS if isinstance(saved.get(key), dict) or tensors(saved.get(key))
        ]
        others = [key for key in saved if any(t.ndim > 1 for t in tensors(saved[key]).values())]
        if not nests + others:
            break
        saved = saved.pop(nests[0] if nests else choose(others, path))
    state = {
        k: v for k, v in tensors(saved).items() if statistics or not re.fullmatch(STATISTICS, k)
    }
    if not state:
        raise ValueError(f"{path} does not hold a state dict: {SAVE}")
    state = dict(zip(unwrapped(state), state.values(), strict=True))
    return from_transformers(state) if "vit.embeddings.cls_token" in state else state


def unwrapped(keys: Iterable[str]) -> list[str]:
    """The keys, less the wrappers that all of them start with."""
    keys = list(keys)
    wrappers = re.match(rf"({WRAPPERS}|model\.)*", os.path.commonprefix(keys))
    return [key[wrappers.end() :] for key in keys] if wrappers else keys


def bare(key: str) -> str:
    return re.sub(rf"(?<![^.]){WRAPPERS}", "", key)


def choose(names: list[Any], path: str | Path) -> Any:
    """One of a file's networks. A moving average gives way to the network that it follows."""
    plain = [name for name in names if not re.search(r"(?<![a-z])ema(?![a-z])", str(name))]
    if len(plain := plain or names) > 1:
        found = ", ".join(sorted(str(name).rstrip(".") for name in plain))
        raise ValueError(f"{path} holds several networks ({found}): for the one to use, {SAVE}")
    return plain[0]


def classes(state: State, heads: list[str]) -> int | None:
    """The class count of a state dict, given the names that its last layer may have."""
    endings = tuple(f".{head}.weight" for head in heads)
    found = [key for key in state if f".{bare(key)}".endswith(endings)]
    return len(state[min(found, key=len)]) if found else None


def fit(model: nn.Module, state: State, path: str | Path, name: str) -> None:
    """Load the model's part of `state`, under whatever name it was saved, or say why not."""
    own = model.state_dict()
    keys = dict(zip(map(bare, unwrapped(own)), own, strict=True))
    state = {bare(key): value for key, value in state.items()}
    needed = [key for key in keys if not key.endswith("num_batches_tracked")]  # old files lack it
    starts = {key.removesuffix(needed[0]) for key in state if needed and key.endswith(needed[0])}
    copies = [start for start in starts if all(start + key in state for key in needed)]
    if copies and "" not in copies:  # as Lightning saves it
        prefix = "model." if "model." in copies else choose(copies, path)
        # Vectors beside the network, such as a loss's weights, can go. A layer may be its head.
        state = {
            key.removeprefix(prefix): value
            for key, value in state.items()
            if key.startswith(prefix)
            or not (key.startswith(tuple(copies)) or value.squeeze().ndim < 2)
        }
    state = {k: v for k, v in state.items() if k in keys or k not in ("mu", "sigma", "n_averaged")}
    shapes = {k: own[keys[k]].shape for k in state if k in keys}
    resized = [key for key, shape in shapes.items() if state[key].shape != shape]
    faults = [f"{key} is missing" for key in needed if key not in state]
    faults += [f"{key} is unexpected" for key in state if key not in keys]
    if not faults and resized and all(re.search("pos_embed|rel.*pos", key) for key in resized):
        raise ValueError(
            f"{path} is a {name} made for another image size:"
            f" give --image-size {made_for(model, state) or 'with that size'}"
        )
    faults += [f"{k} is {tuple(state[k].shape)}, not {tuple(shapes[k])}" for k in resized]
    if faults:
        remedy = "Name its architecture with --base or --ref (FILE.py:FUNCTION for a changed one)"
        last = needed[-1].rpartition(".")[0] if needed else ""
        if all(f.startswith(f"{last}.") and f.endswith("missing") for f in faults):
            remedy = "It lacks only the last layer: give a whole classifier, not a backbone"
        more = f", and {len(faults) - 1} more entries differ" if faults[1:] else ""
        raise ValueError(f"{path} does not fit {name}: {faults[0]}{more}. {remedy}")
    model.load_state_dict({keys[key]: value for key, value in state.items()}, strict=False)


def made_for(model: Any, state: State) -> int | None:
    """The image size that a ViT's position embedding was made for."""
    if "pos_embed" not in state or not hasattr(model, "patch_embed"):
        return None
    return math.isqrt(state["pos_embed"][0, ..., 0].numel()) * model.patch_embed.patch_size[0]


def from_transformers(state: State) -> State:
    renamed = {}
    for key, value in state.items():
        if ".query." in key:
            value = torch.cat([state[key.replace("query", p)] for p in ("query", "key", "value")])
        if pattern := next((p for p in VIT_NAMES if re.match(p, key)), None):
            renamed[re.sub(pattern, VIT_NAMES[pattern], key)] = value
    return renamed
