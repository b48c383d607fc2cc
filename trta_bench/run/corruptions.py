"""ImageNet-C's 15 kinds of corruption, generated on demand from clean images.

The recipe follows the benchmark's, but the pixels are not those of its published files.
"""

import hashlib
import io
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from ..data import Dataset, Domain, corruption_names

MIN_SIDE = 32  # of imagecorruptions
OWN_GENERATOR = ("impulse_noise", "glass_blur")  # the others draw from NumPy's global one


def generate(dataset: Dataset, names: Sequence[str], severity: int, seed: int) -> Dataset:
    """One domain for each corruption (all 15 if none is named), from a data set's only domain."""
    names = corruption_names("folder", chosen=names)
    if severity not in range(1, 6):
        raise ValueError(f"unknown severity {severity!r}: choose from 1, 2, 3, 4, 5")
    if len(dataset.domains) != 1:
        raise ValueError("corruptions are generated from one clean domain: use --dataset folder")
    corrupter()  # fail now rather than in a loader worker
    clean = dataset.domains[0]
    return replace(dataset, domains=[Generated(clean, name, severity, seed) for name in names])


class Generated(Domain):
    """A corrupted view of `clean`. An image depends on its name, not on when it is read."""

    def __init__(self, clean: Domain, corruption: str, severity: int, seed: int) -> None:
        self.name, self.files, self.labels = f"generated {corruption}", clean.files, clean.labels
        self.clean, self.corruption, self.severity, self.seed = clean, corruption, severity, seed

    def __getitem__(self, i: int) -> np.ndarray:
        image = self.clean[i]
        if min(image.shape[:2]) < MIN_SIDE:
            raise ValueError(f"corruptions need a model whose input is {MIN_SIDE} pixels or more")
        key = os.fsencode(f"{self.seed}/{self.corruption}/{self.files[i]}")
        seed = int.from_bytes(hashlib.sha256(key).digest()[:4])
        options = {"seed": seed} if self.corruption in OWN_GENERATOR else {}
        corrupt, state = corrupter(), np.random.get_state()
        try:
            np.random.seed(seed)
            image = corrupt(image, self.severity, self.corruption, **options)
        finally:
            np.random.set_state(state)
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=85)  # as ImageNet-C was stored
        return np.asarray(Image.open(file))


def corrupter() -> Callable[..., np.ndarray]:
    try:
        from imagecorruptions import corrupt
    except ImportError as error:
        remedy = 'pip install ".[corruptions]"'
        raise ImportError(f"cannot generate corruptions ({error}): {remedy}") from None
    return corrupt
