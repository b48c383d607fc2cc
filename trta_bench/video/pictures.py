"""Drawing for the film and the review: frames at a size to look at, masks and captions."""

import colorsys
import io
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

BAR = 28  # the height of a caption, in pixels
DISTINCT = (
    "#4fc3f7", "#ff7043", "#ffee58", "#7e57c2", "#f06292", "#43a047", "#ffffff", "#8d6e63",
    "#1a46e0", "#e01b1b", "#1de9b6", "#ffb300", "#c0ca33", "#00838f", "#d500f9", "#90a4ae",
)  # fmt: skip


def view_size(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Of the same shape, with a long side from 320 to `longest`. Even, as H.264 requires."""
    scale = min(max(*size, 320), longest) / max(size)
    width, height = (2 * max(round(side * scale / 2), 1) for side in size)
    return width, height


def colour(label: int) -> tuple[int, ...]:
    if label < len(DISTINCT):
        return tuple(bytes.fromhex(DISTINCT[label][1:]))
    hue = label * 0.618034 % 1  # the golden ratio keeps neighbours apart
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.8, 1 - label % 3 / 5))


@cache
def palette() -> bytes:
    return bytes(part for label in range(256) for part in colour(label))


def overlay(view: Image.Image, mask: np.ndarray, differs: np.ndarray | None = None) -> Image.Image:
    """A mask's colours over a frame: stronger where `differs`, if given. They recur after 256."""
    labels = Image.fromarray(mask.astype(np.uint8)).resize(view.size, Image.Resampling.NEAREST)
    labels.putpalette(palette())
    if differs is None:
        return Image.blend(view, labels.convert("RGB"), 0.45)
    opacity = Image.fromarray(np.where(differs, 190, 70).astype(np.uint8))
    opacity = opacity.resize(view.size, Image.Resampling.NEAREST)
    return Image.composite(labels.convert("RGB"), view, opacity)


@cache
def font() -> ImageFont.FreeTypeFont:
    """Pillow's own font has no accents."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 16)


@lru_cache(maxsize=64)
def caption(text: str, width: int, highlighted: bool) -> Image.Image:
    bar = Image.new("RGB", (width, BAR), "#16181d")
    ink = "#ffd54f" if highlighted else "white"
    ImageDraw.Draw(bar).text((8, BAR // 2), " ".join(text.split()), ink, font(), anchor="lm")
    return bar


def jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return file.getvalue()
