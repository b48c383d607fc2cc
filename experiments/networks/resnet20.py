"""ResNet-20 for CIFAR-10 (He et al., 2016), shaped for Yerlan Idelbayev's weights."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.transforms import Normalize


def convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = outputs // inputs
        self.padding = (outputs - inputs) // 2  # the shortcut gains channels of zeros on both sides
        first = convolution(inputs, outputs, self.stride)
        self.branch = nn.Sequential(*first, nn.ReLU(), *convolution(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x[..., :: self.stride, :: self.stride]
        shortcut = nn.functional.pad(shortcut, (0, 0, 0, 0, self.padding, self.padding))
        return (shortcut + self.branch(x)).relu()


def untrained() -> nn.Module:
    widths = [16, 16, 16, 16, 32, 32, 32, 64, 64, 64]
    return nn.Sequential(
        Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        *convolution(3, 16),
        nn.ReLU(),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def build() -> nn.Module:
    network = untrained()
    network.load_state_dict(load_file(Path(__file__).with_suffix(".safetensors")))
    return network.eval()
