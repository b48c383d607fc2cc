"""ImageNet's ResNet-18 with a linear head for PACS's 7 classes, at 128 pixels."""

from pathlib import Path

import timm
from safetensors.torch import load_file
from torch import nn
from torchvision.transforms import Normalize


def features() -> nn.Sequential:
    return nn.Sequential(
        Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0),
    ).eval()


def build() -> nn.Module:
    weights = load_file(Path(__file__).with_suffix(".safetensors"))
    classes, inputs = weights["weight"].shape
    head = nn.Linear(inputs, classes)
    head.load_state_dict(weights)
    return features().append(head).eval()
