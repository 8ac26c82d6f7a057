"""The training loop of both methods, paced by the clock."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from vessel_tumor.learning.augment import Augmenter
from vessel_tumor.learning.devices import mixed_precision
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.muon import Muon, suits_muon
from vessel_tumor.learning.patches import Batch, PatchBank
from vessel_tumor.learning.team import ALONE, Team
from vessel_tumor.networks.uur_cgan import Discriminator, tanh_mask
from vessel_tumor.recipes import Adversary

WARM_UP = 0.05
DECAY_PER_EPOCH = 0.96
# Trained weights need gentler steps than random ones.
FINE_TUNING_RATE = 0.3
# Predicting a pixel costs at most this share of training on one.
PREDICTION_COST = 0.4
RECENT_STEPS = 50


@dataclass(frozen=True)
class Step:
    count: int
    loss: float
    # Per region, over the latest training patches. It shows learning, not quality on new scans.
    dice: dict[str, float]


def _cross_entropy(logits: torch.Tensor, *, real: bool) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, float(real)))


class _Opponent:
    """The discriminator with its optimiser."""

    def __init__(self, model: Model, settings: Adversary, team: Team) -> None:
        self.settings = settings
        self._device = model.device
        self.network = Discriminator(model.input_channels + len(model.task.regions), settings).to(model.device)
        self._shared = team.in_step(self.network.to(memory_format=torch.channels_last))
        self.optimiser = torch.optim.RMSprop(self.network.parameters(), settings.learning_rate, momentum=0.9)

    def learn_then_judge(self, batch: Batch, logits: torch.Tensor) -> torch.Tensor:
        """Take one discriminator step, then give the generator's adversarial loss."""
        real, drawn = (2 * batch.target - 1) * batch.known, tanh_mask(logits) * batch.known
        self.network.requires_grad_(True)
        with mixed_precision(self._device):
            both = self._shared(batch.image.repeat(2, 1, 1, 1), torch.cat([real, drawn.detach()]))
        on_real, on_drawn = both.float().chunk(2)
        self.optimiser.zero_grad()
        ((_cross_entropy(on_real, real=True) + _cross_entropy(on_drawn, real=False)) / 2).backward()
        self.optimiser.step()
        self.network.requires_grad_(False)
        with mixed_precision(self._device):
            verdict = self.network(batch.image, drawn)
        return self.settings.weight * _cross_entropy(verdict.float(), real=True)


class Trainer:
    def __init__(
        self,
        model: Model,
        bank: PatchBank,
        seed: int,
        *,
        fine_tuning: bool = False,
        team: Team = ALONE,
        state: dict[str, Any] | None = None,
    ) -> None:
        """With the `state` of an earlier trainer, it goes on where that one was."""
        self.model, self._bank, self._team = model, bank, team
        self._settings = settings = model.recipe.optimisation
        gentle = fine_tuning and settings.schedule == "one_cycle"
        self._rate = settings.learning_rate * (FINE_TUNING_RATE if gentle else 1)
        kernels: list[torch.nn.Parameter] = []
        others: list[torch.nn.Parameter] = []
        for parameter in model.network.parameters():
            (kernels if settings.optimiser == "muon" and suits_muon(parameter) else others).append(parameter)
        self._muon = Muon(kernels, settings.weight_decay)
        self._adam = torch.optim.AdamW(others, weight_decay=settings.weight_decay, fused=True)
        self._shared = team.in_step(model.network)
        self.opponent = _Opponent(model, settings.adversary, team) if settings.adversary else None
        self._count, self.progress = 0, 0.0
        if state:
            self._count, self.progress = int(state["count"]), float(state["progress"])
            for name, part in self._parts().items():
                part.load_state_dict(state[name])
        self._overlap = torch.zeros(2, len(model.task.regions), device=model.device)
        # Each process, and each resumed run, needs patches of its own.
        seed = int(np.random.SeedSequence([seed, team.rank, self._count]).generate_state(1)[0])
        bank.reseed(seed)
        self._augment = Augmenter(model.task, model.recipe, model.device, seed)
        self._upcoming = self.next_batch()
        torch.backends.cudnn.benchmark = True

    def _parts(self) -> dict[str, Any]:
        parts = {"network": self.model.network, "adam": self._adam, "muon": self._muon}
        return parts | (
            {"opponent": self.opponent.network, "rmsprop": self.opponent.optimiser} if self.opponent else {}
        )

    def state(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"count": self._count, "progress": self.progress}

    def run(self, deadline: float, pixels_to_score: int = 0) -> Iterator[Step]:
        """Train until there is just time to predict `pixels_to_score` before the monotonic `deadline`.

        A resumed run takes only the share of that time that was left. A team follows its leader's clock.
        """
        started, first = time.monotonic(), self._count
        steps_to_score = PREDICTION_COST * pixels_to_score / (self._settings.batch * self._settings.patch**2)
        resumed_at = progress = self.progress
        while progress < 1:
            yield self.step(progress)
            spent, available = time.monotonic() - started, deadline - started
            per_step = spent / (self._count - first)
            allowed = available - min(available / 2, steps_to_score * per_step) - per_step
            progress = self._team.share(resumed_at + spent / allowed if allowed > 0 else 1)

    def next_batch(self) -> Batch:
        return self._augment(self._bank.draw(self._augment.source_size, self.model.device))

    def step(self, progress: float) -> Step:
        """One update, `progress` of the way (0..1) through the schedule."""
        model, batch, self.progress = self.model, self._upcoming, progress
        self._set_rates(progress)
        model.network.train()
        with mixed_precision(model.device):
            logits = self._shared(batch.image).float().contiguous()
        model.network.eval()
        loss = self._mask_loss(batch, logits)
        total = self._settings.loss_weight * loss
        if self.opponent:
            total = total + self.opponent.learn_then_judge(batch, logits)
        model.network.zero_grad()
        total.backward()
        self._adam.step()
        self._muon.step(self._adam.param_groups[0]["lr"])
        self._count += 1
        self._overlap.lerp_(torch.stack(_dice_terms((logits > 0).float(), batch)), 1 / RECENT_STEPS)
        # Drawn before any result is read, so that a GPU works meanwhile.
        self._upcoming = self.next_batch()
        if not total.isfinite():
            raise FloatingPointError("the loss is no longer finite")
        dice = self._overlap[0] / self._overlap[1].clamp(min=1e-6)
        return Step(self._count, loss.item(), dict(zip(model.task.regions, dice.tolist(), strict=True)))

    def _mask_loss(self, batch: Batch, logits: torch.Tensor) -> torch.Tensor:
        if self._settings.loss == "l1":
            return ((tanh_mask(logits) - (2 * batch.target - 1)).abs() * batch.known).mean()
        shared, total = _dice_terms(logits.sigmoid(), batch)
        entropy = functional.binary_cross_entropy_with_logits(logits, batch.target, weight=batch.known)
        return entropy + 1 - ((shared + 1) / (total + 1)).mean()

    def _set_rates(self, progress: float) -> None:
        factor = 1.0
        if self._settings.schedule == "exponential":
            patches = self._count * self._settings.batch * self._team.size
            factor = DECAY_PER_EPOCH ** math.floor(patches / self._bank.slice_count)
        elif self._settings.schedule == "one_cycle":
            factor = min(0.05 + progress / WARM_UP, 1 - progress)
        self._adam.param_groups[0]["lr"] = self._rate * factor
        if self.opponent:
            self.opponent.optimiser.param_groups[0]["lr"] = self.opponent.settings.learning_rate * factor


def _dice_terms(mask: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Dice's numerator and denominator per region, over the known pixels of the whole batch."""
    mask, target = mask * batch.known, batch.target * batch.known
    return 2 * (mask * target).sum((0, 2, 3)), (mask + target).sum((0, 2, 3))
