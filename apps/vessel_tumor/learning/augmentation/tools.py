"""What the changes to a batch of patches share: random numbers, smoothing, and telling what a patch shows."""

from itertools import compress, product

import torch

from vessel_tumor.tasks import Task

# The share of examples whose labelled regions get an offset in brightness.
OFFSET_SHARE = 0.5


class BatchRandom:
    """Seeded random tensors on a device."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def uniform(self, low: float, high: float, *shape: int) -> torch.Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator, device=self.device)

    def chance(self, share: float, *shape: int) -> torch.Tensor:
        return self.uniform(0, 1, *shape) < share


def smoothing(sigma: torch.Tensor, size: int) -> torch.Tensor:
    """Matrices that smooth one axis of a patch by a Gaussian."""
    steps = torch.arange(size, device=sigma.device)
    distance = (steps[:, None] - steps) / sigma.clamp(min=0.01)[..., None, None]
    # Cut off, because denormal weights make a CPU's matrix product crawl.
    weights = torch.exp(-0.5 * distance.square().clamp(max=25)) * (distance.abs() < 5)
    return weights / weights.sum(-1, keepdim=True)


def smoothed(patches: torch.Tensor, sigma: float) -> torch.Tensor:
    matrix = smoothing(patches.new_full((), sigma), patches.shape[-1])
    return matrix @ patches @ matrix.T


class SequenceDropper:
    """Chooses sequences for the examples of a batch to lack, such that the target can still be seen."""

    def __init__(self, task: Task, random: BatchRandom) -> None:
        self._task, self._random = task, random
        choices = product((False, True), repeat=len(task.sequences))
        usable = [kept for kept in choices if not all(kept) and task.can_use([*compress(task.sequences, kept)])]
        self.can_drop = bool(usable)
        self._subsets = torch.tensor(usable, device=random.device)
        self._needed = torch.tensor([name in task.needs_one_of for name in task.sequences], device=random.device)

    def shown(
        self, image: torch.Tensor, slices: int, share: float, truncated: float, cuts: tuple[float, float] = (0, 1)
    ) -> torch.Tensor:
        """Return (example, sequence, place along the first spatial axis): whether the sequence is left there.

        A `share` of the examples lose some. Of those, the share `truncated` lose them only on one side of a cut.
        """
        random, count, size, present = self._random, len(image), image.shape[2], sequences_in(image, slices)
        kept = present & self._subsets[(random.uniform(0, 1, count) * len(self._subsets)).long()]
        kept = torch.where((kept & self._needed).any(1, keepdim=True) & random.chance(share, count, 1), kept, present)
        before_cut = torch.arange(size, device=image.device) < size * random.uniform(*cuts, count, 1)
        spared = (before_cut ^ random.chance(0.5, count, 1)) & random.chance(truncated, count, 1)
        return kept[..., None] | (present[..., None] & spared[:, None])

    def known_with(self, shown: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
        """Return `known` without the parts where their sequence is not shown: what is not reported is not guessed."""
        if not self._task.parts_need:
            return known
        parts = known[:, 1:] * shown[:, self._task.sequences.index(self._task.parts_need), None]
        return torch.cat([known[:, :1], parts], 1)


def sequences_in(image: torch.Tensor, slices: int) -> torch.Tensor:
    """Return, for each patch and sequence, whether it is there. A missing one is all zero."""
    return image.unflatten(1, (-1, slices)).flatten(2).any(2)


def any_region(target: torch.Tensor) -> torch.Tensor:
    """Return, as one channel, where a target has any region. Not all of a task's regions lie inside its first."""
    return target.amax(1, keepdim=True)


def mostly_known(hidden: torch.Tensor) -> torch.Tensor:
    """Return which patches are mostly checked. The others show only stripes of a lesion, which are no shape."""
    return hidden[:, :1].mean((2, 3), keepdim=True) < 0.5
