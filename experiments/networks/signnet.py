"""A small classifier of GTSRB's 43 traffic signs, at 32 pixels."""

from itertools import pairwise
from pathlib import Path

from safetensors.torch import load_file
from torch import nn


def untrained() -> nn.Module:
    network = nn.Sequential()
    for inputs, outputs in pairwise([3, 16, 32, 48, 64]):
        stride = 1 if inputs == 3 else 2
        network.append(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False))
        network.append(nn.BatchNorm2d(outputs))
        network.append(nn.ReLU())
    return network.append(nn.Flatten()).append(nn.Linear(64 * 4 * 4, 43))


def build() -> nn.Module:
    network = untrained()
    network.load_state_dict(load_file(Path(__file__).with_suffix(".safetensors")))
    return network.eval()
