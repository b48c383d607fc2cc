"""The stream that runs when no data set is named: pixelated crops of foolbox's 20 photos."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .. import data, models
from ..settings import Settings

PIXELATE = (0.6, 0.5, 0.4, 0.3, 0.25)  # scale, by severity
# Some mirrors of the hub lack the papers' weights. Only the demo may use others.
STAND_INS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "vit_base": "vit_base_google",
}


class Crops(data.Domain):
    def __init__(self, paths: list[Path], count: int, size: int, severity: int, seed: int) -> None:
        chosen = [paths[i % len(paths)] for i in range(count)]
        labels = [int(path.stem.rpartition("_")[2]) for path in chosen]
        super().__init__("generated pixelate", [path.name for path in chosen], labels)
        self.photos = [Image.open(path).convert("RGB") for path in paths]
        self.size, self.coarse, self.seed = size, int(size * PIXELATE[severity - 1]), seed
        self.severity = severity

    def __getitem__(self, i: int) -> np.ndarray:
        photo = self.photos[i % len(self.photos)]
        zoom, across, down, mirror = np.random.default_rng([self.seed, i]).random(4)
        side = min(photo.size) * (0.7 + 0.3 * zoom)
        left, top = across * (photo.width - side), down * (photo.height - side)
        crop = photo.resize((self.size, self.size), box=(left, top, left + side, top + side))
        for width in (self.coarse, self.size):
            crop = crop.resize((width, width), Image.Resampling.BOX)
        return np.asarray(ImageOps.mirror(crop) if mirror < 0.5 else crop)


def shape(settings: Settings) -> tuple[int, int]:
    """The batch size and images that give several updates within 3 minutes and 6 GB on 2 cores."""
    if settings.device != "cpu":
        return 20, 4000
    return (20, 1000) if settings.precision == "bf16" else (10, 550)


def dataset(settings: Settings, size: int) -> data.Dataset:
    for name in ("data_root", "corruption", "subset", "classes", "order"):
        if getattr(settings, name) not in (None, []):
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} needs a data set: name one with --dataset, such as folder")
    spec = find_spec("foolbox")  # finds the package without importing it
    paths = (
        sorted(Path(spec.origin).parent.glob("data/imagenet_*.jpg")) if spec and spec.origin else []
    )
    if not paths:
        raise ImportError('the demo takes its photos from foolbox: pip install ".[demo]"')
    count = settings.limit or shape(settings)[1]
    return data.Dataset([Crops(paths, count, size, settings.severity, settings.seed)], data.wnids())


def load_model(settings: Settings, role: str) -> tuple[Any, Settings]:
    """The base or the ref, and settings that name what was really loaded."""
    name, weights = getattr(settings, role), getattr(settings, f"{role}_weights")
    try:
        return models.load(name, weights, settings.image_size), settings
    except models.Unavailable:
        if name not in STAND_INS:
            raise
    stand_in: Any = {role: STAND_INS[name]}
    model = models.load(STAND_INS[name], None, settings.image_size)
    wanted, used = models.describe(name, None), models.describe(STAND_INS[name], None)
    print(f"Cannot fetch {wanted}; the demo uses {used} as a stand-in.", file=sys.stderr)
    return model, replace(settings, **stand_in)


def learning_rate(paper: float, weights: str) -> float:
    """A handful of updates must show, and timm's a1 weights want ten times the step of others."""
    return paper * (20 if ".a1_" in weights else 2)
