"""A small 3D U-Net that tells which points round a click should take the clicked class."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

WIDTHS = (32, 48, 64)
DETAIL_WIDTH = 16
UNCHANGED_LOGIT = -3.0


class _Residual(nn.Conv3d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return maps + super().forward(maps.relu())


class ClickUNet(nn.Module):
    """Maps (batch, z, y, x, channel), and some scalars about each click, to one logit per point.

    Its convolutions start at half the resolution. At the full one, which would cost the most, each point is on its own.
    """

    def __init__(self, channels: int, scalars: int) -> None:
        super().__init__()
        self.scalars = nn.Sequential(
            nn.Linear(scalars, WIDTHS[-1]), nn.ReLU(), nn.Linear(WIDTHS[-1], DETAIL_WIDTH + sum(WIDTHS))
        )
        self.down = nn.ModuleList(nn.Conv3d(old, new, 2, stride=2) for old, new in pairwise((channels, *WIDTHS)))
        self.encoder = nn.ModuleList(
            nn.Sequential(*(_Residual(width) for _ in range(depth))) for depth, width in enumerate(WIDTHS, 1)
        )
        self.up = nn.ModuleList(nn.Conv3d(wide, narrow, 1) for narrow, wide in pairwise(WIDTHS))
        self.decoder = nn.ModuleList(_Residual(width) for width in WIDTHS[:-1])
        self.context = nn.Linear(WIDTHS[0], 8 * DETAIL_WIDTH)
        self.detail = nn.Linear(channels, DETAIL_WIDTH)
        self.output = nn.Linear(DETAIL_WIDTH, 1)
        nn.init.constant_(self.output.bias, UNCHANGED_LOGIT)

    def forward(self, points: torch.Tensor, scalars: torch.Tensor) -> torch.Tensor:
        detail_shift, *shifts = self.scalars(scalars).split([DETAIL_WIDTH, *WIDTHS], dim=1)
        maps, skips = points.movedim(-1, 1), []
        for down, shift, block in zip(self.down, shifts, self.encoder, strict=True):
            maps = block((down(maps) + shift[..., None, None, None]).relu())
            skips.append(maps)
        for level in reversed(range(len(self.up))):
            risen = functional.interpolate(self.up[level](maps), scale_factor=2.0)
            maps = self.decoder[level](risen + skips[level])
        context = self.context(maps.movedim(1, -1).relu()) + detail_shift.repeat(1, 8)[:, None, None, None]
        # Each coarse point's context is that of its 2 x 2 x 2 fine ones.
        context = context.unflatten(-1, (2, 2, 2, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(*points.shape[:-1], -1)
        return self.output((self.detail(points) + context).relu())[..., 0]
