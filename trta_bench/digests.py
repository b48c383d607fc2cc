"""Digests of weights and files: equal only if the contents are."""

import hashlib
from pathlib import Path
from typing import Any


def of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def of_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return "md5:" + hashlib.file_digest(file, "md5").hexdigest()


def of_weights(network: Any) -> str:
    """Of every tensor that the network's layers hold, whether or not `state_dict` saves it."""
    import torch  # slow to import

    digest = hashlib.sha256()
    for layer in network.modules():
        for value in [*layer.parameters(False), *layer.buffers(False), *vars(layer).values()]:
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
                digest.update(f"{plain.dtype} {tuple(plain.shape)}".encode())
                digest.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return "sha256:" + digest.hexdigest()
