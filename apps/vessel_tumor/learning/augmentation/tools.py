"""What the changes to a batch of patches share: random numbers, smoothing, and telling what a patch shows."""

import itertools

import numpy as np
import torch

from vessel_tumor.tasks import Task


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
    matrix = smoothing(patches.new_tensor(sigma), patches.shape[-1])
    return matrix @ patches @ matrix.T


def usable_subsets(task: Task) -> np.ndarray:
    """Return each way to lose sequences and still see the target, as a row that says which are kept."""
    choices = itertools.product((False, True), repeat=len(task.sequences))
    usable = [kept for kept in choices if not all(kept) and task.can_use([*itertools.compress(task.sequences, kept)])]
    return np.array(usable, bool).reshape(-1, len(task.sequences))


def shows_lesions(task: Task, device: torch.device) -> torch.Tensor:
    """Return, for each sequence, whether a lesion is bright in it."""
    return torch.tensor([name in task.needs_one_of for name in task.sequences], device=device)


def sequences_in(image: torch.Tensor, slices: int) -> torch.Tensor:
    """Return, for each patch and sequence, whether it is there. A missing one is all zero."""
    return image.unflatten(1, (-1, slices)).flatten(2).any(2)


def any_region(target: torch.Tensor) -> torch.Tensor:
    """Return, as one channel, where a target has any region. Not all of a task's regions lie inside its first."""
    return target.amax(1, keepdim=True)


def mostly_known(hidden: torch.Tensor) -> torch.Tensor:
    """Return which patches are mostly checked. The others show only stripes of a lesion, which are no shape."""
    return hidden[:, :1].mean((2, 3), keepdim=True) < 0.5
