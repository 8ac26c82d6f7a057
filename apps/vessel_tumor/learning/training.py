"""The training loop of both methods, paced by the clock."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from vessel_tumor.learning.augment import Augmenter
from vessel_tumor.learning.devices import mixed_precision
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.muon import Muon, suits_muon
from vessel_tumor.learning.patches import Batch, PatchBank
from vessel_tumor.networks.uur_cgan import Discriminator, tanh_mask
from vessel_tumor.recipes import Adversary

WARM_UP = 0.05
DECAY_PER_EPOCH = 0.96
# Trained weights need gentler steps than random ones.
FINE_TUNING_RATE = 0.3
# Predicting a pixel costs at most this share of training on one.
PREDICTION_COST = 0.5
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

    def __init__(self, model: Model, settings: Adversary) -> None:
        self.settings = settings
        self._device = model.device
        self.network = Discriminator(model.input_channels + len(model.task.regions), settings).to(model.device)
        self.optimiser = torch.optim.RMSprop(self.network.parameters(), settings.learning_rate, momentum=0.9)

    def _judge(self, batch: Batch, mask: torch.Tensor) -> torch.Tensor:
        with mixed_precision(self._device):
            return self.network(batch.image, mask * batch.known).float()

    def learn_then_judge(self, batch: Batch, logits: torch.Tensor) -> torch.Tensor:
        """Take one discriminator step, then give the generator's adversarial loss."""
        drawn = tanh_mask(logits)
        self.network.requires_grad_(True)
        on_real = _cross_entropy(self._judge(batch, 2 * batch.target - 1), real=True)
        on_drawn = _cross_entropy(self._judge(batch, drawn.detach()), real=False)
        self.optimiser.zero_grad()
        ((on_real + on_drawn) / 2).backward()
        self.optimiser.step()
        self.network.requires_grad_(False)
        return self.settings.weight * _cross_entropy(self._judge(batch, drawn), real=True)


class Trainer:
    def __init__(self, model: Model, bank: PatchBank, seed: int, *, fine_tuning: bool = False) -> None:
        self._model, self._bank = model, bank
        self._settings = settings = model.recipe.optimisation
        self._augment = Augmenter(model.recipe, model.device, seed)
        gentle = fine_tuning and settings.schedule == "one_cycle"
        self._rate = settings.learning_rate * (FINE_TUNING_RATE if gentle else 1)
        kernels: list[torch.nn.Parameter] = []
        others: list[torch.nn.Parameter] = []
        for parameter in model.network.parameters():
            (kernels if settings.optimiser == "muon" and suits_muon(parameter) else others).append(parameter)
        self._muon = Muon(kernels, settings.weight_decay)
        self._adam = torch.optim.AdamW(others, weight_decay=settings.weight_decay, fused=True)
        self.opponent = _Opponent(model, settings.adversary) if settings.adversary else None
        self._count = 0
        self._overlap = torch.zeros(2, len(model.task.regions), device=model.device)

    def run(self, deadline: float, pixels_to_score: int = 0) -> Iterator[Step]:
        """Train until there is just time to predict `pixels_to_score` before the monotonic `deadline`."""
        started = time.monotonic()
        steps_to_score = PREDICTION_COST * pixels_to_score / (self._settings.batch * self._settings.patch**2)
        progress = 0.0
        while progress < 1:
            yield self.step(progress)
            spent, available = time.monotonic() - started, deadline - started
            per_step = spent / self._count
            allowed = available - min(available / 2, steps_to_score * per_step) - per_step
            progress = spent / allowed if allowed > 0 else 1

    def step(self, progress: float) -> Step:
        """One update, `progress` of the way (0..1) through the schedule."""
        model = self._model
        self._set_rates(progress)
        batch = self._augment(self._bank.draw(self._augment.source_size, model.device))
        model.network.train()
        with mixed_precision(model.device):
            logits = model.network(batch.image).float()
        model.network.eval()
        loss = self._mask_loss(batch, logits)
        total = self._settings.loss_weight * loss
        if self.opponent:
            total = total + self.opponent.learn_then_judge(batch, logits)
        if not total.isfinite():
            raise FloatingPointError("the loss is no longer finite")
        model.network.zero_grad()
        total.backward()
        self._adam.step()
        self._muon.step(self._adam.param_groups[0]["lr"])
        self._count += 1
        self._overlap.lerp_(torch.stack(_dice_terms((logits > 0).float(), batch)), 1 / RECENT_STEPS)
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
            factor = DECAY_PER_EPOCH ** math.floor(self._count * self._settings.batch / self._bank.slice_count)
        elif self._settings.schedule == "one_cycle":
            factor = min(0.05 + progress / WARM_UP, 1 - progress)
        self._adam.param_groups[0]["lr"] = self._rate * factor
        if self.opponent:
            self.opponent.optimiser.param_groups[0]["lr"] = self.opponent.settings.learning_rate * factor


def _dice_terms(mask: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Dice's numerator and denominator per region, over the known pixels of the whole batch."""
    mask, target = mask * batch.known, batch.target * batch.known
    return 2 * (mask * target).sum((0, 2, 3)), (mask + target).sum((0, 2, 3))
