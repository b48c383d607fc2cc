"""ESPNetv2 (Mehta et al., 2019) at width 0.5, shaped for its authors' Cityscapes weights.

Layers are registered in the order of those weights. The output has CamVid's 11 classes.
Height and width must be multiples of 16.
"""

import math
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate
from torchvision.transforms import Normalize

CITYSCAPES = {  # for each of CamVid's classes, those of Cityscapes that count as it
    "sky": [10], "building": [2, 3], "pole": [5], "road": [0], "pavement": [1], "tree": [8, 9],
    "sign": [6, 7], "fence": [4], "car": [13, 14, 15, 16], "pedestrian": [11],
    "bicyclist": [12, 17, 18],
}  # fmt: skip


def convolution(inputs: int, outputs: int, size: int, dilation: int = 1, **more: Any) -> nn.Module:
    padding = size // 2 * dilation
    return nn.Conv2d(inputs, outputs, size, padding=padding, dilation=dilation, bias=False, **more)


def activation(width: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(width), nn.PReLU(width))


def layer(inputs: int, outputs: int, size: int, **more: Any) -> nn.Sequential:
    return nn.Sequential(convolution(inputs, outputs, size, **more), *activation(outputs))


def resize(x: Tensor, size: Any) -> Tensor:
    return interpolate(x, size, mode="bilinear", align_corners=True)


class DilatedPyramid(nn.Module):
    """The paper's EESP unit, without its shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int, dilations: list[int]) -> None:
        super().__init__()
        width = outputs // 4
        self.reduce = layer(inputs, width, 1, groups=4)
        self.branches = nn.ModuleList(
            convolution(width, width, 3, step, stride=stride, groups=width) for step in dilations
        )
        self.expand = layer(outputs, outputs, 1, groups=4)[:2]
        self.activation = activation(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        sums = list(accumulate(branch(x) for branch in self.branches))
        return self.expand(self.activation(torch.cat(sums, 1)))


class Residual(nn.Module):
    def __init__(self, width: int, dilations: list[int]) -> None:
        super().__init__()
        self.pyramid = DilatedPyramid(width, width, 1, dilations)
        self.activation = nn.PReLU(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x + self.pyramid(x))


class Stage(nn.Module):
    """Halves the resolution and doubles the width, with a shortcut from the image."""

    def __init__(self, inputs: int, blocks: int, dilations: list[int]) -> None:
        super().__init__()
        self.pyramid = DilatedPyramid(inputs, inputs, 2, [1, 2, 3, 4])
        self.shortcut = nn.Sequential(layer(3, 3, 3), layer(3, 2 * inputs, 1)[:2])
        self.activation = nn.PReLU(2 * inputs)
        self.blocks = nn.Sequential(*(Residual(2 * inputs, dilations) for _ in range(blocks)))

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        x = torch.cat([avg_pool2d(x, 3, 2, 1), self.pyramid(x)], 1)
        return self.blocks(self.activation(x + self.shortcut(image)))


class ScalePyramid(nn.Module):
    """A decoder's step, which filters its input at five scales."""

    SCALES, WIDTH = (2.0, 1.5, 1.0, 0.5, 0.1), 10

    def __init__(self, inputs: int, outputs: int, last: bool = False) -> None:
        super().__init__()
        width, joined = self.WIDTH, self.WIDTH * len(self.SCALES)
        self.filters = nn.ModuleList(
            convolution(width, width, 3, groups=width) for _ in self.SCALES
        )
        self.reduce = layer(inputs, width, 1)
        self.activation = activation(joined)
        self.merge = nn.Sequential(
            layer(joined, width, 3, groups=width),
            nn.Conv2d(width, outputs, 1, bias=last),
            nn.Identity() if last else activation(outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        x, size, views = self.reduce(x), x.shape[2:], []
        for scale, convolve in zip(self.SCALES, self.filters, strict=True):
            scaled: Any = [max(math.ceil(side * scale), 5) for side in size]
            if scale > 1:
                views.append(adaptive_avg_pool2d(convolve(resize(x, scaled)), tuple(size)))
            elif scale < 1:
                views.append(resize(convolve(adaptive_avg_pool2d(x, scaled)), size))
            else:
                views.append(convolve(x))
        x = self.activation(torch.cat(views, 1))
        by_channel = x.unflatten(1, (len(views), -1)).transpose(1, 2).flatten(1, 2)
        return self.merge(by_channel)


class Skip(nn.Module):
    """From the encoder to the decoder, with a gate on each channel."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gate = convolution(inputs, outputs, 1)
        self.layer = layer(inputs, outputs, 3, groups=math.gcd(inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.normalize = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.stem = layer(3, 16, 3, stride=2)
        self.encoder = nn.ModuleList(
            [Stage(16, 0, []), Stage(32, 3, [1, 2, 3, 4]), Stage(64, 7, [1, 1, 2, 3])]
        )
        self.decoder = nn.ModuleList(map(ScalePyramid, [128, 64, 48], [64, 48, 32]))
        self.head = ScalePyramid(32, 20, last=True)
        self.skips = nn.ModuleList(map(Skip, [64, 32, 16], [64, 48, 32]))
        self.activations = nn.ModuleList(map(activation, [64, 48, 32]))

    def forward(self, images: Tensor) -> Tensor:
        image = self.normalize(images)
        x, image, encoded = self.stem(image), avg_pool2d(image, 3, 2, 1), []
        for stage in self.encoder:
            encoded.append(x)
            image = avg_pool2d(image, 3, 2, 1)
            x = stage(x, image)
        for decode, skip, activate in zip(self.decoder, self.skips, self.activations, strict=True):
            earlier = encoded.pop()
            x = activate(resize(decode(x), earlier.shape[2:]) + skip(earlier))
        logits = resize(self.head(x), images.shape[2:])
        return torch.stack([logits[:, group].amax(1) for group in CITYSCAPES.values()], 1)


def untrained() -> nn.Module:
    return Segmenter()


def build() -> nn.Module:
    network = untrained()
    network.load_state_dict(load_file(Path(__file__).with_suffix(".safetensors")))
    return network.eval()
