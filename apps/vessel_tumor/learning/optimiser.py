"""The optimiser of one network: AdamW, with Muon for its kernels if the recipe asks for that."""

from typing import Any

import torch
from torch import nn

from vessel_tumor.learning.muon import Muon, suits_muon
from vessel_tumor.learning.transfer import LAST_LAYER
from vessel_tumor.recipes import Optimisation

# At a trained network's gentle rate, the weights of a class that was added would hardly move.
UNTRAINED_OUTPUT_RATE = 8


class Optimiser:
    def __init__(self, network: nn.Module, settings: Optimisation, *, untrained_outputs: bool = False) -> None:
        kernels: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        outputs: list[nn.Parameter] = []
        for name, parameter in network.named_parameters():
            if untrained_outputs and LAST_LAYER.search(name):
                outputs.append(parameter)
            else:
                (kernels if settings.optimiser == "muon" and suits_muon(parameter) else others).append(parameter)
        self._network = network
        self._muon = Muon(kernels, settings.weight_decay)
        groups: list[dict[str, Any]] = [{"params": others}, {"params": outputs, "weight_decay": 0.0}]
        self._adam = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)

    def descend(self, loss: torch.Tensor, rate: float) -> None:
        """Take one step down the loss's gradient."""
        self._network.zero_grad()
        loss.backward()
        self._adam.param_groups[0]["lr"] = rate
        self._adam.param_groups[1]["lr"] = UNTRAINED_OUTPUT_RATE * rate
        self._adam.step()
        self._muon.step(rate)

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "muon": self._muon.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        self._muon.load_state_dict(state["muon"])
