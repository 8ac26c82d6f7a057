"""A small 3D U-Net that sees a whole brain at once, and compares each side with the other."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from vessel_tumor.networks.layers import BACKGROUND_LOGIT

# From this level down, a voxel is large enough to meet its twin in a head that lies askew.
FIRST_MIRRORED_LEVEL = 2


def _convolutions(*widths: int) -> nn.Sequential:
    """Build convolutions with no normalisation.

    A batch is one brain, whose statistics would make a healthy one's brightest spot a tumour.
    """
    layers: list[nn.Module] = []
    for inputs, width in pairwise(widths):
        convolution = nn.Conv3d(inputs, width, 3, padding=1)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers += [convolution, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class CoarseUNet(nn.Module):
    """Maps (batch, sequence, z, y, x) to one logit per region. The midline must lie near the middle of x."""

    def __init__(self, inputs: int, regions: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([_convolutions(inputs, widths[0])])
        for level, (narrow, wide) in enumerate(pairwise(widths), 1):
            self.encoder.append(_convolutions(narrow * (2 if level >= FIRST_MIRRORED_LEVEL else 1), wide, wide))
        rising = list(pairwise(reversed(widths)))
        self.up = nn.ModuleList(nn.Conv3d(wide, narrow, 1) for wide, narrow in rising)
        self.enlarge: nn.Module = nn.Upsample(scale_factor=2)
        self.decoder = nn.ModuleList(_convolutions(narrow, narrow) for _, narrow in rising)
        self.output = nn.Conv3d(widths[0], regions, 1)
        assert self.output.bias is not None
        nn.init.constant_(self.output.bias, BACKGROUND_LOGIT)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        skips = []
        for level, block in enumerate(self.encoder):
            if level:
                maps = functional.max_pool3d(maps, 2)
            if level >= FIRST_MIRRORED_LEVEL:
                maps = torch.cat([maps, maps - maps.flip(-1)], dim=1)
            maps = block(maps)
            skips.append(maps)
        for up, block, skip in zip(self.up, self.decoder, reversed(skips[:-1]), strict=True):
            maps = block(self.enlarge(up(maps)) + skip)
        return self.output(maps)
