"""The training loop of both methods, paced by the clock."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from vessel_tumor.learning.augmentation.slices import Augmenter
from vessel_tumor.learning.augmentation.whole_brain import CoarseAugmenter
from vessel_tumor.learning.devices import mixed_precision
from vessel_tumor.learning.distillation import Teacher
from vessel_tumor.learning.distributed import ALONE, ProcessGroup
from vessel_tumor.learning.losses import dice_and_cross_entropy, dice_terms, mask_loss
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.optimiser import Optimiser
from vessel_tumor.learning.patches import Batch, PatchBank
from vessel_tumor.networks.uur_cgan import Discriminator, tanh_mask
from vessel_tumor.recipes import Adversary

WARM_UP = 0.05
DECAY_PER_EPOCH = 0.96
# Trained weights need gentler steps than random ones.
FINE_TUNING_RATE = 0.3
# With a teacher, the result is blended with the starting weights, which as a rule halves every step. A run that adds a
# class goes the whole way, and keeps the rate above.
BLENDED_RATE = 0.5
# Predicting a pixel costs at most this share of training on one.
PREDICTION_COST = 0.4
RECENT_STEPS = 50
# The coarse stage takes one brain a step for this many patches of the slice network.
PATCHES_PER_BRAIN = 8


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

    def __init__(self, model: Model, settings: Adversary, group: ProcessGroup) -> None:
        self.settings = settings
        self._device = model.device
        self.network = Discriminator(model.input_channels + model.output_channels, settings).to(model.device)
        self._shared = group.in_step(self.network.to(memory_format=torch.channels_last))
        self.optimiser = torch.optim.RMSprop(self.network.parameters(), settings.learning_rate, momentum=0.9)

    def learn_then_judge(self, batch: Batch, logits: torch.Tensor, schedule: float) -> torch.Tensor:
        """Take one discriminator step, then give the generator's adversarial loss."""
        self.optimiser.param_groups[0]["lr"] = self.settings.learning_rate * schedule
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


class _CoarseLearner:
    """Trains the coarse stage. It learns apart from the slice network, so that the two make errors of their own."""

    def __init__(
        self, model: Model, bank: PatchBank, group: ProcessGroup, seed: int, teacher: Teacher | None = None
    ) -> None:
        assert model.coarse and model.recipe.coarse
        self._teacher = teacher
        self._bank, self._device, self._stage = bank, model.device, model.recipe.coarse
        self._shared = group.in_step(model.coarse)
        self._augment = CoarseAugmenter(model.task, model.recipe, model.device, seed)
        self._brains = max(1, model.recipe.optimisation.batch // PATCHES_PER_BRAIN)
        self.optimiser = Optimiser(
            model.coarse, model.recipe.optimisation, untrained_outputs=model.has_untrained_outputs
        )

    def step(self, schedule: float) -> torch.Tensor:
        """Learn from a batch of brains, and give the loss."""
        batch = self._augment(*(self._bank.draw_coarse(self._brains, self._device) for _ in range(2)))
        with mixed_precision(self._device):
            logits = self._shared(batch.image).float().contiguous()
        # As channels of one example, each brain has a Dice of its own, and a small tumour counts as a large one.
        side_by_side = Batch(*(part.flatten(0, 1)[None] for part in (batch.image[:, :0], batch.target, batch.known)))
        loss = dice_and_cross_entropy(logits.flatten(0, 1)[None], side_by_side, self._stage.entropy_weight)
        if self._teacher:
            loss = loss + self._stage.entropy_weight * self._teacher.disagreement(logits, batch)
        self.optimiser.descend(loss, self._stage.learning_rate * math.sqrt(self._brains) * schedule)
        return loss.detach()


class Trainer:
    def __init__(
        self,
        model: Model,
        bank: PatchBank,
        seed: int,
        *,
        fine_tuning: bool = False,
        teacher: Teacher | None = None,
        group: ProcessGroup = ALONE,
        state: dict[str, Any] | None = None,
    ) -> None:
        """Set up training or, with the `state` of an earlier trainer, go on where that one was."""
        self.model, self._bank, self._group, self._teacher = model, bank, group, teacher
        self._settings = settings = model.recipe.optimisation
        gentleness = BLENDED_RATE if teacher and not model.has_untrained_outputs else FINE_TUNING_RATE
        self._gentleness = gentleness if fine_tuning and settings.schedule == "one_cycle" else 1
        self._optimiser = Optimiser(model.network, settings, untrained_outputs=model.has_untrained_outputs)
        self._shared = group.in_step(model.network)
        self.opponent = _Opponent(model, settings.adversary, group) if settings.adversary else None
        self._count, self.progress = (int(state["count"]), float(state["progress"])) if state else (0, 0.0)
        self._overlap = torch.zeros(2, len(model.task.regions), device=model.device)
        # Each process, and each resumed run, needs patches of its own.
        seed = int(np.random.SeedSequence([seed, group.rank, self._count]).generate_state(1)[0])
        bank.reseed(seed)
        self._augment = Augmenter(model.task, model.recipe, model.device, seed)
        self.coarse = _CoarseLearner(model, bank, group, seed, teacher) if model.coarse else None
        if state:
            for name, part in self._parts().items():
                part.load_state_dict(state[name])
        self._upcoming = self.next_batch()

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"model": self.model, "optimiser": self._optimiser}
        if self.opponent:
            parts |= {"opponent": self.opponent.network, "rmsprop": self.opponent.optimiser}
        return parts | ({"coarse": self.coarse.optimiser} if self.coarse else {})

    def state(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"count": self._count, "progress": self.progress}

    def run(self, deadline: float, pixels_to_score: int = 0) -> Iterator[Step]:
        """Train until there is just time to predict `pixels_to_score` before the monotonic `deadline`.

        A resumed run takes only the share of that time that was left. A process group follows its leader's clock.
        """
        started, first = time.monotonic(), self._count
        steps_to_score = PREDICTION_COST * pixels_to_score / (self._settings.batch * self._settings.patch**2)
        resumed_at = progress = self.progress
        # Tuning kernels pays only while shapes repeat. The crops that are scored afterwards are ever new.
        torch.backends.cudnn.benchmark = True
        try:
            while progress < 1:
                yield self.step(progress)
                spent, available = time.monotonic() - started, deadline - started
                per_step = spent / (self._count - first)
                allowed = available - min(available / 2, steps_to_score * per_step) - per_step
                progress = self._group.share(resumed_at + spent / allowed if allowed > 0 else 1)
        finally:
            torch.backends.cudnn.benchmark = False

    def next_batch(self) -> Batch:
        return self._augment(self._bank.draw(self._augment.source_size, self.model.device))

    def step(self, progress: float) -> Step:
        """Make one update, `progress` of the way (0..1) through the schedule."""
        model, batch, self.progress = self.model, self._upcoming, progress
        settings, schedule = self._settings, self._schedule(progress)
        # Norms that took their statistics from a few new cases would forget all the others.
        model.network.train(not self._teacher)
        with mixed_precision(model.device):
            logits = self._shared(batch.image).float().contiguous()
        model.network.eval()
        loss = mask_loss(logits, batch, settings)
        total = settings.loss_weight * loss
        if self._teacher:
            total = total + settings.entropy_weight * self._teacher.disagreement(logits, batch)
        if self.opponent:
            total = total + self.opponent.learn_then_judge(batch, logits, schedule)
        self._optimiser.descend(total, settings.learning_rate * self._gentleness * schedule)
        if self.coarse:
            total = total + self.coarse.step(self._gentleness * schedule)
        self._count += 1
        overlap = dice_terms((logits > 0).float(), batch).unflatten(1, (len(model.task.regions), -1)).sum(2)
        self._overlap.lerp_(overlap, 1 / RECENT_STEPS)
        # Drawn before any result is read, so that a GPU works meanwhile.
        self._upcoming = self.next_batch()
        if not total.isfinite():
            raise FloatingPointError("the loss is no longer finite")
        dice = self._overlap[0] / self._overlap[1].clamp(min=1e-6)
        return Step(self._count, loss.item(), dict(zip(model.task.regions, dice.tolist(), strict=True)))

    def _schedule(self, progress: float) -> float:
        """Return the share of the full learning rate."""
        if self._settings.schedule == "exponential":
            patches = self._count * self._settings.batch * self._group.size
            return DECAY_PER_EPOCH ** math.floor(patches / self._bank.slice_count)
        return min(0.05 + progress / WARM_UP, 1 - progress) if self._settings.schedule == "one_cycle" else 1.0
