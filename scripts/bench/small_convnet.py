"""A model with BatchNorm that costs next to nothing, for the checks of SyncBatchNorm."""

from torch import nn

JOB = "model._target_=bench.small_convnet.build task=classification data=shapes data.image_size=16"


def build(num_classes: int) -> nn.Module:
    def block(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes)
    return nn.Sequential(block(3), block(8), *head)
