"""Starting a model from weights that were trained for other sequences or regions."""

import re
from collections.abc import Mapping, Sequence

import torch

from vessel_tumor.imaging.classes import meaning_of
from vessel_tumor.recipes import Network
from vessel_tumor.tasks import Task

# The layers that meet the sequences, and those that give the regions. UUr-cGAN's second stage also takes the first's.
FIRST_LAYER = re.compile(r"(encoder\.0\.0|stem\.0)\.weight$")
LAST_LAYER = re.compile(r"output\.(weight|bias)$")
# A class that joins known ones starts as an unlikely copy of the outermost region. Zero weights learn too slowly.
NEW_CLASS_LOGIT = -8.0


def transferred(
    state: Mapping[str, torch.Tensor], source: Task, task: Task, network: Network
) -> dict[str, torch.Tensor]:
    """Return the `source` task's weights, with their channels matched by name to the task's sequences and regions."""
    sequences = [source.sequences.index(name) if name in source.sequences else None for name in task.sequences]
    matches = _matched_regions(source, task)
    regions = [index or 0 for index in matches]
    is_new = torch.tensor(added_regions(source, task))
    result = {}
    for name, tensor in state.items():
        if FIRST_LAYER.search(name):
            drafts = len(source.regions) * network.slices if name.startswith("second.") else 0
            scans, draft = tensor.split([tensor.shape[1] - drafts, drafts], 1)
            parts = [_picked(scans, 1, len(source.sequences), sequences)]
            if drafts:
                # Copies of one region share its part in the layer.
                parts.append(_picked(draft, 1, len(source.regions), regions) * len({*regions}) / len(regions))
            tensor = torch.cat(parts, 1)
        elif LAST_LAYER.search(name):
            tensor = _picked(tensor, 0, len(source.regions), regions)
            if name.endswith("bias"):
                tensor += NEW_CLASS_LOGIT * is_new.repeat_interleave(len(tensor) // len(regions))
        result[name] = tensor
    return result


def added_regions(source: Task, task: Task) -> list[bool]:
    """Return, for each of the task's regions, whether it is new beside others that the source knows."""
    matches = _matched_regions(source, task)
    return [index is None and any(other is not None for other in matches) for index in matches]


def _matched_regions(source: Task, task: Task) -> list[int | None]:
    """Return, for each of the task's regions, the index of the source's region of that name or meaning."""
    order = list(source.regions)
    meanings = [name if name in order else meaning_of(source, name) for name in task.regions]
    matches = [order.index(name) if name in order else None for name in meanings]
    # Arteries and veins both start as vessels, though only one of them is a synonym.
    return [None] * len(matches) if len(order) == 1 and order[0] not in task.regions else matches


def _picked(tensor: torch.Tensor, axis: int, count: int, indices: Sequence[int | None]) -> torch.Tensor:
    """Pick from `count` equal groups of channels along an axis those at the indices, and zeros for each None."""
    groups = tensor.chunk(count, axis)
    return torch.cat([torch.zeros_like(groups[0]) if index is None else groups[index] for index in indices], axis)
