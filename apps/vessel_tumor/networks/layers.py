"""Layers that the architectures share."""

from torch import nn

# A network starts by predicting background, which is nearly all of a scan.
BACKGROUND_LOGIT = -3.0


def normalisation(kind: str, width: int) -> nn.Module:
    if kind == "batch":
        return nn.BatchNorm2d(width)
    return nn.InstanceNorm2d(width, affine=True) if kind == "instance" else nn.Identity()


def output_layer(width: int, regions: int) -> nn.Conv2d:
    """Return the last convolution, which gives one logit per region and starts at background."""
    layer = nn.Conv2d(width, regions, 1)
    assert layer.bias is not None
    nn.init.constant_(layer.bias, BACKGROUND_LOGIT)
    return layer
