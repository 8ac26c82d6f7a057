"""UUr-cGAN: a U-Net feeding a residual U-Net, and the patch discriminator that judges them."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from vessel_tumor.networks.layers import normalisation, output_layer
from vessel_tumor.recipes import Adversary, Network

SLOPE = 0.2


def _with_activation(layer: nn.Conv2d | nn.ConvTranspose2d, norm: str) -> nn.Sequential:
    return nn.Sequential(layer, normalisation(norm, layer.out_channels), nn.LeakyReLU(SLOPE, inplace=True))


def _convolution(inputs: int, width: int, norm: str, stride: int = 1) -> nn.Sequential:
    return _with_activation(nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False), norm)


class Residual(nn.Module):
    def __init__(self, width: int, norm: str) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(width, width, norm),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            normalisation(norm, width),
        )

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return functional.leaky_relu(maps + self.branch(maps), SLOPE, inplace=True)


class Stage(nn.Module):
    """One U-Net, down by strided and up by transposed convolution."""

    def __init__(self, inputs: int, regions: int, settings: Network, *, residual: bool) -> None:
        super().__init__()
        widths, norm = settings.widths, settings.norm
        self.stem = _convolution(inputs, widths[0], norm)
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for narrow, wide in pairwise(widths):
            refine = Residual(wide, norm) if residual else _convolution(wide, wide, norm)
            self.down.append(nn.Sequential(_convolution(narrow, wide, norm, stride=2), refine))
        for wide, narrow in pairwise(reversed(widths)):
            self.up.append(
                _with_activation(nn.ConvTranspose2d(wide, narrow, 3, 2, 1, output_padding=1, bias=False), norm)
            )
            merge = _convolution(2 * narrow, narrow, norm)
            self.merge.append(nn.Sequential(merge, Residual(narrow, norm)) if residual else merge)
        # The paper's noise source.
        self.dropout = nn.Dropout(settings.dropout)
        self.output = output_layer(widths[0], regions)

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        skips = [self.stem(slices)]
        for down in self.down:
            skips.append(down(skips[-1]))
        maps = self.dropout(skips.pop())
        for up, merge in zip(self.up, self.merge, strict=True):
            maps = merge(torch.cat([up(maps), skips.pop()], dim=1))
        return self.output(maps)


def tanh_mask(logits: torch.Tensor) -> torch.Tensor:
    """Return the paper's output, in -1..1. It equals 2 * sigmoid(logits) - 1."""
    return torch.tanh(logits / 2)


class Generator(nn.Module):
    """A U-Net and, with two stages, a residual U-Net that refines its mask."""

    def __init__(self, inputs: int, regions: int, settings: Network) -> None:
        super().__init__()
        self.first = Stage(inputs, regions, settings, residual=False)
        self.second = Stage(inputs + regions, regions, settings, residual=True) if settings.stages == 2 else None
        self._knee = settings.knee

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        if self._knee:
            slices = slices.clamp(max=self._knee) + (1 + functional.relu(slices - self._knee)).log()
        draft = self.first(slices)
        if not self.second:
            return draft
        return self.second(torch.cat([slices.to(draft.dtype), tanh_mask(draft)], dim=1))


class Discriminator(nn.Module):
    """Gives, per patch, the logit that a mask is a person's. The loss applies the sigmoid."""

    def __init__(self, inputs: int, settings: Adversary) -> None:
        super().__init__()
        *strided, last = settings.widths
        layers: list[nn.Module] = [
            _with_activation(nn.Conv2d(maps, width, 4, 2, 1), "instance" if depth else "none")
            for depth, (maps, width) in enumerate(pairwise((inputs, *strided)))
        ]
        keep_size = nn.ZeroPad2d((1, 2, 1, 2))
        layers += [keep_size, _with_activation(nn.Conv2d(strided[-1], last, 4), "instance")]
        self.layers = nn.Sequential(*layers, nn.Dropout(settings.dropout), keep_size, nn.Conv2d(last, 1, 4))

    def forward(self, slices: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([slices, mask], dim=1))
