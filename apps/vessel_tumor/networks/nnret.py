"""The NNRET U-Net: nearest-neighbour up-sampling in place of transposed convolution."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from vessel_tumor.networks.layers import normalisation, output_layer
from vessel_tumor.recipes import Network


def _block(inputs: int, width: int, norm: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for maps in (inputs, width):
        convolution = nn.Conv2d(maps, width, 3, padding=1, bias=norm == "none")
        if norm == "none":
            # With no normalisation, the default start lets the signal fade over twenty layers.
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers += [convolution, normalisation(norm, width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def _up_sampling(inputs: int, width: int, settings: Network) -> nn.Module:
    if settings.up_sampling == "transposed":
        return nn.ConvTranspose2d(inputs, width, 2, stride=2)
    kernel = settings.up_kernel
    enlarge = nn.Upsample(scale_factor=2, mode="nearest")
    narrow = nn.Conv2d(inputs, width, kernel, padding=kernel // 2)
    # A 1x1 convolution gives the same result on the small map, at a quarter of the cost.
    return nn.Sequential(narrow, enlarge) if kernel == 1 else nn.Sequential(enlarge, narrow)


class NNRET(nn.Module):
    """A 2D U-Net that maps a batch of slices to one logit per region."""

    def __init__(self, inputs: int, regions: int, settings: Network) -> None:
        super().__init__()
        widths, norm = settings.widths, settings.norm
        rising = list(pairwise(reversed(widths)))
        self.encoder = nn.ModuleList(_block(maps, width, norm) for maps, width in pairwise((inputs, *widths)))
        self.up = nn.ModuleList(_up_sampling(maps, width, settings) for maps, width in rising)
        self.decoder = nn.ModuleList(_block(2 * width, width, norm) for _, width in rising)
        self.output = output_layer(widths[0], regions)

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for block in self.encoder:
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else slices))
        maps = skips.pop()
        for up, block in zip(self.up, self.decoder, strict=True):
            maps = block(torch.cat([up(maps), skips.pop()], dim=1))
        return self.output(maps)
