"""Muon: momentum made orthogonal before each step. On a budget of minutes it learns more per step than Adam.

torch's own Muon takes only matrices, and works in bfloat16 even on CPUs that must emulate it.
"""

import torch
from torch import nn

from vessel_tumor.learning.devices import mixed_precision

MOMENTUM = 0.95
# The published coefficients of a Newton-Schulz iteration that drives singular values towards 1.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
ITERATIONS = 5
# Gives updates the size of Adam's, so that one learning rate serves both.
ADAM_SIZE = 0.2
# The first and last layers, which touch sequences and regions, are narrower than this and stay with Adam.
NARROWEST = 13


def suits_muon(parameter: nn.Parameter) -> bool:
    return parameter.ndim >= 4 and min(parameter.shape[:2]) >= NARROWEST


def orthogonalised(kernels: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return each kernel with singular values near 1. They are padded with zeros to one batch, which changes none."""
    sizes = [(len(kernel), kernel[0].numel()) for kernel in kernels]
    batch = kernels[0].new_zeros(len(kernels), *map(max, zip(*sizes, strict=True)))

    def unpadded(batch: torch.Tensor) -> list[torch.Tensor]:
        parts = zip(batch, sizes, kernels, strict=True)
        return [matrix[:rows, :columns].view(kernel.shape) for matrix, (rows, columns), kernel in parts]

    for place, kernel in zip(unpadded(batch), kernels, strict=True):
        place.copy_(kernel)
    batch /= batch.norm(dim=(1, 2), keepdim=True) + 1e-7
    with mixed_precision(batch.device):
        for _ in range(ITERATIONS):
            gram = batch @ batch.mT
            batch = batch.baddbmm(gram.baddbmm(gram, gram, beta=CUBIC, alpha=QUINTIC), batch, beta=LINEAR)
    return unpadded(batch)


class Muon:
    def __init__(self, kernels: list[nn.Parameter], weight_decay: float) -> None:
        self._kernels: list[torch.Tensor] = [*kernels]
        self._weight_decay = weight_decay
        self._momenta = [torch.zeros_like(kernel) for kernel in kernels]

    def state_dict(self) -> dict[str, list[torch.Tensor]]:
        return {"momenta": self._momenta}

    def load_state_dict(self, state: dict[str, list[torch.Tensor]]) -> None:
        for momentum, stored in zip(self._momenta, state["momenta"], strict=True):
            momentum.copy_(stored)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        if not self._kernels:
            return
        gradients = [kernel.grad for kernel in self._kernels if kernel.grad is not None]
        torch._foreach_lerp_(self._momenta, gradients, 1 - MOMENTUM)
        directions = list(torch._foreach_lerp(gradients, self._momenta, MOMENTUM))
        # A GPU pays for each call, and a CPU for the padding.
        batches = [directions] if directions[0].is_cuda else [[direction] for direction in directions]
        updates = (update for batch in batches for update in orthogonalised(batch))
        torch._foreach_mul_(self._kernels, 1 - rate * self._weight_decay)
        for kernel, update in zip(self._kernels, updates, strict=True):
            kernel.sub_(update, alpha=rate * ADAM_SIZE * max(len(kernel), kernel.numel() // len(kernel)) ** 0.5)
