"""A transposed convolution as a plain one, which ONNX Runtime can run in 8 bits."""

import torch
from torch import nn
from torch.nn import functional

# For an even and an odd output pixel: the taps that meet its input pixel, and the next one. Tap 3 is padding.
TAPS = ((1, 3), (2, 0))


class SubpixelBlock(nn.Module):
    """Gives what a 3x3 transposed convolution of stride 2, a batch norm and an activation give, once trained."""

    def __init__(self, transposed: nn.ConvTranspose2d, norm: nn.BatchNorm2d, activation: nn.Module) -> None:
        super().__init__()
        fused, taps = nn.utils.fuse_conv_bn_eval(transposed, norm, transpose=True), torch.tensor(TAPS)
        assert fused.bias is not None
        kernels = functional.pad(fused.weight, (0, 1, 0, 1))[:, :, taps][..., taps]
        # The four output pixels of each input pixel lie side by side, as channels.
        self.weight = nn.Parameter(torch.einsum("ioakbl->aboikl", kernels).flatten(0, 2))
        self.bias = nn.Parameter(fused.bias.repeat(4))
        self.activation, self._width = activation, transposed.out_channels

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        maps = self.activation(functional.conv2d(functional.pad(maps, (0, 1, 0, 1)), self.weight, self.bias))
        count, _, tall, wide = maps.shape
        # Not `pixel_shuffle`: 8-bit maps are kept channels-last, where these two permutations cancel out.
        rows = maps.permute(0, 2, 3, 1).reshape(count, tall, wide, 2, 2 * self._width).transpose(2, 3)
        return rows.reshape(count, 2 * tall, 2 * wide, self._width).permute(0, 3, 1, 2)
