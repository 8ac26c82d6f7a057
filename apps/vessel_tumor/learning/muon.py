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


class Muon:
    def __init__(self, kernels: list[nn.Parameter], weight_decay: float) -> None:
        self._kernels, self._weight_decay = kernels, weight_decay
        self._momenta = [torch.zeros_like(kernel) for kernel in kernels]

    def state_dict(self) -> dict[str, list[torch.Tensor]]:
        return {"momenta": self._momenta}

    def load_state_dict(self, state: dict[str, list[torch.Tensor]]) -> None:
        for momentum, stored in zip(self._momenta, state["momenta"], strict=True):
            momentum.copy_(stored)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for kernel, momentum in zip(self._kernels, self._momenta, strict=True):
            assert kernel.grad is not None
            momentum.lerp_(kernel.grad, 1 - MOMENTUM)
            update = kernel.grad.lerp(momentum, MOMENTUM).flatten(1)
            update /= update.norm() + 1e-7
            with mixed_precision(kernel.device):
                for _ in range(ITERATIONS):
                    gram = update @ update.T
                    update = torch.addmm(update, gram.addmm(gram, gram, beta=CUBIC, alpha=QUINTIC), update, beta=LINEAR)
            size = rate * ADAM_SIZE * max(update.shape) ** 0.5
            kernel.mul_(1 - rate * self._weight_decay).sub_(update.view(kernel.shape), alpha=size)
