"""Which name each value of a label has, and the mask of each name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.classes import (
    Masks,
    classes_of,
    is_outline_alone,
    mask_of_values,
    meaning_of,
)
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.tasks import Task

# Each name with the voxel values that it covers.
Legend = Sequence[tuple[str, Sequence[int]]]
# Slicer keeps these as segments, but they are not part of a label.
BACKGROUND = "background"
NOT_LABELS = (BACKGROUND, "background_scribbles", "foreground_scribbles")
# In a dataset.json, nnU-Net's name for voxels that nobody labelled.
IGNORE = "ignore"
MOST_SEGMENTS = 255
# Each layer and each drawn segment takes as much memory as a whole label. An atlas of a large scan would fill it.
MOST_BYTES_PER_VOXEL, ALWAYS_ALLOWED_BYTES = 16, 1 << 28


def names_for_slicer(task: Task, names: Mapping[str, int]) -> dict[str, int]:
    """Return the names for Slicer, which gives the value n to the n-th one, whatever number it has."""
    return {name: value for name, value in task.names.items() if value <= max(names.values())}


def slicer_legend(label_info: Any) -> Legend | None:
    """Return the legend of a request's `label_info`, or None if it has none.

    Slicer numbers voxels by position in that list. Its `idx` also counts segments it did not export.
    """
    if not label_info:
        return None
    if not isinstance(label_info, list) or not all(isinstance(entry, dict) and "name" in entry for entry in label_info):
        raise Refusal('label_info must be a list such as [{"name": "edema"}], in the order of the voxel values.')
    names = [str(entry["name"]) for entry in label_info if entry["name"] not in NOT_LABELS]
    return [(name, [position + 1]) for position, name in enumerate(names)]


def require_within_memory(count: int, things: str, shape: tuple[int, ...], bytes_each: int = 1) -> None:
    most = max(MOST_BYTES_PER_VOXEL, ALWAYS_ALLOWED_BYTES // max(1, math.prod(shape))) // bytes_each
    if count > most:
        raise TooLarge(f"The label has {count} {things}; the limit at its size is {most}.")


def _marked_values(voxels: np.ndarray) -> np.ndarray:
    """Return the values other than 0, sorted."""
    # Indexing walks in C order, which is many times slower on a file's voxels.
    in_memory_order = voxels.ravel("K")
    return np.unique(in_memory_order[in_memory_order != 0])


def round_values(voxels: np.ndarray) -> np.ndarray:
    """Round a label's values to whole numbers, or raise if they are no label's.

    A label saved through its scan's header is scaled, and comes back as 1.00002 or, in 8 bits, as 1.976.
    """
    values = _marked_values(voxels)
    whole = np.unique(np.rint(values))
    # Scaling moves all of a class's voxels alike; interpolation and probabilities do not.
    tolerance = 0.15 if len(whole) == len(values) and whole.all() else 0.02
    if len(whole) > MOST_SEGMENTS + 1 or np.abs(values - np.rint(values)).max(initial=0) > tolerance:
        raise Refusal("The label's values are not a few whole numbers. It looks like a scan or a probability map.")
    return np.rint(voxels) if voxels.dtype.kind == "f" else voxels


def values_in(voxels: np.ndarray) -> set[int]:
    return {int(value) for value in _marked_values(voxels)[: MOST_SEGMENTS + 1]}


def named_masks(voxels: np.ndarray, legend: Legend) -> Masks:
    """Split voxels into one mask for each name in the legend. Raise if a value has no name."""
    present = values_in(voxels)
    if unnamed := present - {value for _, values in legend for value in values}:
        raise Refusal(f"The label holds the values {sorted(unnamed)}, which have no name.")
    if len(legend) > MOST_SEGMENTS:
        raise Refusal(f"A label may have at most {MOST_SEGMENTS} segments.")
    require_within_memory(sum(bool(present & {*values}) for _, values in legend), "drawn segments", voxels.shape)
    return [(name, mask_of_values(voxels, values) if present & {*values} else None) for name, values in legend]


def choose_legend(task: Task, voxels: np.ndarray, possible: Legend | None, own_values: bool) -> Legend:
    """Return the usual numbering or the possible one: whichever fits, or either if they agree."""
    present = values_in(voxels)
    values = np.array(sorted(present))
    readings = {}
    # This app's own outline, with its names lost, must not be read as a dataset's class.
    if possible and present != {*task.outline.values()} and present <= {one for _, some in possible for one in some}:
        masks = [(name, mask) for name, mask in named_masks(values, possible) if name not in (BACKGROUND, IGNORE)]
        # A dataset that names none of the task's classes is another task's.
        if is_outline_alone(task, masks) or any(meaning_of(task, name) for name, _ in possible):
            readings[classes_of(task, masks, values.shape).tobytes()] = possible
    try:
        usual = _usual_legend(task, present, own_values)
        readings.setdefault(classes_of(task, named_masks(values, usual), values.shape).tobytes(), usual)
    except Refusal:
        if not readings:
            raise
    if len(readings) > 1:
        raise Refusal(
            "The label's values mean one thing in dataset.json and another in the usual numbering. "
            "Name them in label_info or a .seg.nrrd, or keep these scans apart from that dataset."
        )
    return next(iter(readings.values()))


def segment_masks(header: Header, voxels: np.ndarray) -> Masks:
    if len(header.segments) > MOST_SEGMENTS or not all(0 <= part.layer < header.channels for part in header.segments):
        raise Refusal("The segmentation's list of segments does not fit its layers.")
    present = [values_in(voxels[..., layer]) for layer in range(header.channels)]
    for layer, values in enumerate(present):
        if unnamed := values - {part.value for part in header.segments if part.layer == layer}:
            raise Refusal(f"The segmentation holds the values {sorted(unnamed)}, which belong to no segment.")
    parts = [part for part in header.segments if part.name not in NOT_LABELS]
    drawn = [part for part in parts if part.value in present[part.layer]]
    require_within_memory(len(drawn), "drawn segments", header.grid.shape)
    return [(part.name, voxels[..., part.layer] == part.value if part in drawn else None) for part in parts]


def _usual_legend(task: Task, present: set[int], own_values: bool) -> Legend:
    """Return the task's usual numbering. Raise if the values that are present do not fit it, or are ambiguous."""
    own = {value: name for name, value in task.labels.items()}
    # No class has two values in one label: beside a 3, a 4 is not BraTS 2021's enhancing tumour.
    own_values |= any({value, task.labels[name]} <= present for value, name in task.other_values.items())
    names = {**task.other_values, **own} if own_values else {**own, **task.other_values}
    # A file that never holds an added class may well be older than that.
    names = {value: name for value, name in names.items() if name not in task.added or own_values or value in present}
    meanings = [names.get(value) for value in present]
    usual = ", ".join(f"{value} {name}" for value, name in names.items())
    if None in meanings or len(set(meanings)) < len(meanings):
        raise Refusal(
            f"The label's values {sorted(present)} fit no known {task.name} numbering ({usual}). "
            "Name them in label_info, a dataset.json or a .seg.nrrd, or with --label-names."
        )
    if task.outline and len(present) == 1 and present <= {1, *task.outline.values(), *task.other_values}:
        (value,) = present
        raise Refusal(
            f"The label holds only the value {value}, which may mean {names[value]} or the whole outline. "
            "Name it in label_info, a dataset.json or a .seg.nrrd, or with --label-names."
        )
    return [(name, [value]) for value, name in names.items()]
