"""The ResNeXt-29 of RobustBench's CIFAR-100 checkpoint `Hendrycks2020AugMix_ResNeXt`.

timm does not have it. Layers are named as in that checkpoint.
"""

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        width = outputs // 2
        self.conv_reduce = nn.Conv2d(inputs, width, 1, bias=False)
        self.bn_reduce = nn.BatchNorm2d(width)
        self.conv_conv = nn.Conv2d(width, width, 3, stride, 1, groups=4, bias=False)
        self.bn = nn.BatchNorm2d(width)
        self.conv_expand = nn.Conv2d(width, outputs, 1, bias=False)
        self.bn_expand = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn_reduce(self.conv_reduce(x)).relu_()
        y = self.bn(self.conv_conv(y)).relu_()
        return (self.bn_expand(self.conv_expand(y)) + self.downsample(x)).relu_()


class ResNeXt29(nn.Module):
    pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "classifier": "classifier"}

    def __init__(self, num_classes: int = 100) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.conv_1_3x3 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
        self.bn_1 = nn.BatchNorm2d(64)
        self.stage_1, self.stage_2, self.stage_3 = (
            nn.Sequential(Block(inputs, n, stride), Block(n, n), Block(n, n))
            for inputs, n, stride in [(64, 256, 1), (256, 512, 2), (512, 1024, 2)]
        )
        self.classifier = nn.Linear(1024, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn_1(self.conv_1_3x3(x)).relu_()
        return self.classifier(self.stage_3(self.stage_2(self.stage_1(x))).mean((2, 3)))
