"""Merging masks that have names into a task's classes."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.tasks import Task
from vessel_tumor.tasks.schema import fold_class_name

# Each name with its voxels, or None if it has none.
Masks = Sequence[tuple[str, np.ndarray | None]]


def mask_of_values(voxels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Return where the voxels hold one of the values. Unlike `np.isin`, this keeps their memory order."""
    return reduce(np.logical_or, (voxels == value for value in values)) if values else np.zeros_like(voxels, bool)


def meaning_of(task: Task, name: str) -> str | None:
    """Return the class or region that a name stands for."""
    known = (*task.labels, *task.regions)
    return next(
        (own for own in known if fold_class_name(name) in map(fold_class_name, (own, *task.synonyms.get(own, ())))),
        None,
    )


def is_outline_alone(task: Task, masks: Masks) -> bool:
    """Return whether the one class is named for the whole target. Beside edema, "tumor" would mean the core."""
    drawn = [name for name, mask in masks if mask is not None]
    listed = {meaning_of(task, name) for name, _ in masks} & task.labels.keys()
    # Slicer lists every class, drawn or not.
    is_alone = len(drawn) == 1 and (not listed or listed >= task.labels.keys() - task.added)
    return is_alone and fold_class_name(drawn[0]) in map(fold_class_name, task.outline_names)


def classes_of(task: Task, masks: Masks, shape: tuple[int, ...]) -> np.ndarray:
    """Merge named masks into one label map of the task's values."""
    if is_outline_alone(task, masks):
        masks = [(next(iter(task.outline)), mask) for _, mask in masks if mask is not None]
    if strange := [name for name, mask in masks if mask is not None and not meaning_of(task, name)]:
        raise Refusal(
            f"The segment {strange[0]!r} is not part of a {task.name} label. "
            f"Rename it to one of {', '.join(task.labels)}, or clear it, and submit again. "
            "Slicer's Import Label names values by their position among all tasks' labels, so check each name. "
            f"To keep it, add its class with `vessel-tumor task add-label STUDIES {task.name} CLASS`. "
            'In a dataset.json, list its value under "background" or "ignore".'
        )
    listed, drawn = {meaning_of(task, name) for name, _ in masks}, _by_meaning(task, masks)
    if listed >= task.labels.keys() - task.added:
        # Slicer lists every task's classes, and another's may be named like a region. Empty, it says nothing.
        listed &= {*task.labels, *drawn}
    regions = [region for region in task.regions if region in drawn and region not in task.labels]
    classes = np.zeros(shape, np.uint8, order="F")
    if drawn and drawn.keys() == task.outline.keys() and not listed.issuperset(_regions_inside(task, regions[0])):
        np.copyto(classes, task.outline[regions[0]], where=drawn[regions[0]])
        return classes
    for region in regions:
        _require_inner_parts(task, region, listed, drawn)
        _require_no_class_as_outline(task, region, drawn)
    # Where classes overlap, the smaller was painted inside the larger. The order of segments must not matter.
    for name, mask in reversed(_smallest_first(task, drawn)):
        np.copyto(classes, task.labels[name], where=mask)
    for region in regions:
        shell = drawn[region] & ~mask_of_values(classes, task.values_of(region))
        np.copyto(classes, task.shell_value(region), where=shell)
    return classes


def covered_classes(task: Task, masks: Masks, shape: tuple[int, ...]) -> np.ndarray:
    """Return the largest class of each voxel that has several, and 0 for the others."""
    covered, seen = np.zeros(shape, np.uint8, order="F"), np.zeros(shape, bool, order="F")
    for name, mask in _smallest_first(task, _by_meaning(task, masks)):
        np.copyto(covered, task.labels[name], where=mask & seen)
        seen |= mask
    return covered


def unlisted_classes(task: Task, masks: Masks, among: Collection[str]) -> frozenset[str]:
    """Return those of the classes `among` that the masks do not name, drawn or empty. An outline names its own."""
    listed = {meaning for name, _ in masks if (meaning := meaning_of(task, name))}
    return frozenset(among) - listed.union(*(task.regions.get(name, ()) for name in listed))


def _by_meaning(task: Task, masks: Masks) -> dict[str, np.ndarray]:
    """Return the voxels of each class or region that is drawn."""
    drawn: dict[str, np.ndarray] = {}
    for name, mask in masks:
        if mask is not None and (meaning := meaning_of(task, name)):
            drawn[meaning] = drawn[meaning] | mask if meaning in drawn else mask
    return drawn


def _smallest_first(task: Task, drawn: Mapping[str, np.ndarray]) -> list[tuple[str, np.ndarray]]:
    classes = [(name, drawn[name]) for name in reversed(list(task.labels)) if name in drawn]
    return sorted(classes, key=lambda entry: np.count_nonzero(entry[1]))


def _require_no_class_as_outline(task: Task, region: str, drawn: Mapping[str, np.ndarray]) -> None:
    """Raise if the outline seems to be a class that other collections give its value, as BraTS 2021 does 4."""
    other = task.other_values.get(task.outline.get(region, 0))
    shell = next(name for name, value in task.labels.items() if value == task.shell_value(region))
    if other and other not in drawn and shell in drawn and not (drawn[region] & drawn[shell]).any():
        raise Refusal(
            f"{region} lies beside {shell} and not round it. Slicer's Import Label gives that name to the value "
            f"{task.outline[region]}. If it is {other}, rename it so; otherwise add it to {shell} and clear it."
        )


def _regions_inside(task: Task, region: str) -> list[str]:
    return [name for name, labels in task.regions.items() if {*labels} < {*task.regions[region]}]


def _require_inner_parts(task: Task, region: str, listed: set[str | None], drawn: Mapping[str, np.ndarray]) -> None:
    """Raise if a region is drawn without its parts.

    An outline alone does not say what is inside it, and must not pass as its outermost class.
    """
    inner = _regions_inside(task, region)
    by_regions = all(name in listed for name in inner)
    inner_labels = task.regions[inner[0]]
    # Slicer lists every class, drawn or not, so their being listed says nothing.
    by_classes = all(name in listed for name in inner_labels) and any(name in drawn for name in inner_labels)
    if not by_regions and not by_classes:
        raise Refusal(
            f"The label outlines {region} but not its parts. Add the segments {', '.join(inner)} "
            f"(empty if absent), or label {', '.join(task.labels)}, or use {next(iter(task.regions))} alone."
        )
