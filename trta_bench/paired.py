"""Per-image scores as results hold them, and the standard error of a gain on the same images."""

import base64
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

Domain = dict[str, Any]  # one of a result's "domains"


class Gain(NamedTuple):
    """In points of accuracy. One scene alone has no standard error."""

    gain: float
    standard_error: float | None


def pack(correct: np.ndarray, scored: np.ndarray, scenes: np.ndarray) -> dict[str, str]:
    """A domain's entries, from three arrays with a value for each image served."""
    packed = {
        "correct": np.packbits(correct).tobytes(),
        **({} if scored.all() else {"scored": np.packbits(scored).tobytes()}),
        "scenes": zlib.compress(scenes.astype("<u4").tobytes()),
    }
    return {key: base64.b64encode(value).decode() for key, value in packed.items()}


def unpack(domain: Domain) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each image served: whether it was right, whether it counts, and its scene."""

    def bits(key: str) -> np.ndarray:
        if key not in domain:
            return np.ones(domain["images"], bool)
        return np.unpackbits(np.frombuffer(base64.b64decode(domain[key]), "u1"))[: len(scenes)] > 0

    try:
        scenes = np.frombuffer(zlib.decompress(base64.b64decode(domain["scenes"])), "<u4")
    except zlib.error as error:
        raise ValueError(f"the scenes are damaged ({error})") from None
    found = bits("correct"), bits("scored"), scenes
    if {len(values) for values in found} != {domain["images"]}:
        raise ValueError("the per-image scores do not cover the images")
    return found


def gain(pairs: Iterable[tuple[Domain, Domain]]) -> Gain | None:
    """The first of each pair less the second, over all their images. None if any cannot be paired.

    Frames of one scene err together, and so does one image under several corruptions or seeds, so
    the error is clustered by scene across all the pairs.
    """
    differences, scenes = [], []
    for ours, theirs in pairs:
        if "correct" not in ours or "correct" not in theirs or ours["stream"] != theirs["stream"]:
            return None
        (right, scored, scene), (other, other_scored, _) = unpack(ours), unpack(theirs)
        if not np.array_equal(scored, other_scored):
            return None
        differences.append(100.0 * right[scored] - 100.0 * other[scored])
        scenes.append(scene[scored])
    if not sum(map(len, differences)):
        return None
    difference = np.concatenate(differences)
    cluster = np.unique(np.concatenate(scenes), return_inverse=True)[1]
    residuals = np.bincount(cluster, difference - difference.mean())
    n = len(residuals)
    error = np.sqrt(n / (n - 1) * (residuals**2).sum()) / len(difference) if n > 1 else None
    return Gain(float(difference.mean()), None if error is None else float(error))
