"""Keeping what a model knew: where a batch has no label, its starting weights give the target."""

import torch
from torch.nn import functional

from vessel_tumor.learning.devices import mixed_precision
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import Batch
from vessel_tumor.learning.transfer import added_regions
from vessel_tumor.tasks import Task

# Against the recipe's own cross-entropy. A label's errors also cost Dice, which the teacher's do not. An added class
# learns at a high rate, so the others need a firmer hold then.
WEIGHT, WEIGHT_BESIDE_NEW_CLASS = 2.0, 4.0


class Teacher:
    def __init__(self, model: Model, trained_for: Task, *, outline_only: bool) -> None:
        """Teach with the `model`'s starting weights, in the regions that those were `trained_for`."""
        self._model = model
        known = [
            name in trained_for.regions and not (outline_only and index)
            for index, name in enumerate(model.task.regions)
        ]
        self._known = torch.tensor(known, device=model.device)
        self._added = torch.tensor(added_regions(trained_for, model.task), device=model.device)

    def disagreement(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the cross-entropy of the logits with the teacher's probabilities, where the label says nothing."""
        slices = logits.shape[1] // len(self._known)
        silence = (1 - batch.known).clamp(min=0)
        if self._model.has_untrained_outputs:
            # Learning a class that was added should change nothing else, so the teacher speaks wherever that is not.
            added = batch.target.unflatten(1, (-1, slices))[:, self._added].amax(1)
            silence = 1 - added.repeat(1, len(self._known), *[1] * (logits.ndim - 2))
        weight = silence * self._known.repeat_interleave(slices).view(-1, *[1] * (logits.ndim - 2))
        if not weight.any():
            return logits.new_zeros(())
        network = self._model.network if logits.ndim == 4 else self._model.coarse
        assert network
        with torch.no_grad(), mixed_precision(self._model.device):
            target = network(batch.image).float().sigmoid()
        strength = WEIGHT_BESIDE_NEW_CLASS if self._model.has_untrained_outputs else WEIGHT
        return strength * functional.binary_cross_entropy_with_logits(logits, target, weight=weight.expand_as(logits))
