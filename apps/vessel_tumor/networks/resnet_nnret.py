"""NNRET with the first layers of ResNet-18 (He et al. 2016) as its encoder, so that it can start from ImageNet."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from vessel_tumor.networks.layers import normalisation, output_layer
from vessel_tumor.recipes import Network

STEM_WIDTH = 64
# The widths of the residual blocks, at a quarter, an eighth and a sixteenth of the slice's size.
LEVELS = ((64, 64), (128, 128), (256,))


def _convolution(inputs: int, width: int, norm: str, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False), normalisation(norm, width))


class _Residual(nn.Module):
    """A basic block. One that widens the maps also halves their size."""

    def __init__(self, inputs: int, width: int, norm: str) -> None:
        super().__init__()
        stride = 1 if inputs == width else 2
        self.first = _convolution(inputs, width, norm, stride=stride)
        self.second = _convolution(width, width, norm)
        self.shortcut = nn.Identity() if inputs == width else _convolution(inputs, width, norm, 1, stride)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(maps).relu_()) + self.shortcut(maps)).relu_()


class ResNetNNRET(nn.Module):
    """Maps a batch of slices to one logit per region. The settings give the decoder's five widths, finest first.

    Skips are added, not joined, which halves the decoder's cost.
    """

    def __init__(self, inputs: int, regions: int, settings: Network) -> None:
        super().__init__()
        widths, norm = settings.widths, settings.norm
        # ResNet halves the slice at once, so the finest skip has a layer of its own.
        self.fine_stem = _convolution(inputs, widths[0], norm)
        self.stem = _convolution(inputs, STEM_WIDTH, norm, 7, 2)
        self.resnet, skips = nn.ModuleList(), [widths[0], STEM_WIDTH]
        for level in LEVELS:
            self.resnet.append(nn.Sequential(*(_Residual(*pair, norm) for pair in pairwise((skips[-1], *level)))))
            skips.append(level[-1])
        self.up, self.across, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for (maps, width), skip in zip(pairwise(reversed(widths)), reversed(skips[:-1]), strict=True):
            self.up.append(_convolution(maps, width, norm, 1))
            self.across.append(nn.Identity() if skip == width else _convolution(skip, width, norm, 1))
            self.decoder.append(_convolution(width, width, norm))
        self.output = output_layer(widths[0], regions)

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        skips = [self.fine_stem(slices).relu_(), self.stem(slices).relu_()]
        maps = functional.max_pool2d(skips[-1], 3, 2, 1)
        for level in self.resnet:
            maps = level(maps)
            skips.append(maps)
        skips.pop()
        for up, across, block in zip(self.up, self.across, self.decoder, strict=True):
            merged = functional.interpolate(up(maps), scale_factor=2.0) + across(skips.pop())
            maps = block(merged.relu_()).relu_()
        return self.output(maps)
