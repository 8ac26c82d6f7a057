"""Turning a label file into a task's classes: by name, and in world space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import read_channels
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.imaging.geometry import Grid, Volume, rearranged, same_voxels
from vessel_tumor.imaging.names import words
from vessel_tumor.tasks import Task

# Each name with the voxel values that it covers.
Legend = Sequence[tuple[str, Sequence[int]]]
# Slicer keeps these as segments, but they are not part of a label.
NOT_LABELS = ("background", "background_scribbles", "foreground_scribbles")
MOST_SEGMENTS = 255


@dataclass(frozen=True)
class Label:
    task: Task
    volume: Volume
    # The sequence on whose grid it lies.
    sequence: str
    # Set where the file says that a model made it.
    model_version: str | None = None


def slicer_legend(label_info: Any) -> Legend | None:
    """Slicer numbers voxels by position in this list. Its `idx` also counts segments it did not export."""
    if not label_info:
        return None
    if not isinstance(label_info, list) or not all(isinstance(entry, dict) and "name" in entry for entry in label_info):
        raise Refusal('label_info must be a list such as [{"name": "edema"}], in the order of the voxel values.')
    names = [str(entry["name"]) for entry in label_info if entry["name"] not in NOT_LABELS]
    return [(name, [position + 1]) for position, name in enumerate(names)]


def read_label(
    path: Path,
    tasks: Sequence[Task],
    grids: Mapping[str, Grid],
    *,
    stated: Legend | None = None,
    fallback: Legend | None = None,
    trust_numbers: bool = False,
) -> Label:
    """Read a label for a case that has these grids and belongs to one of these tasks, the likeliest first.

    Names come from a segmentation's own segments, else `stated`, else this app's notes in the file, else
    `fallback`. With none, the task's usual numbers apply. `trust_numbers` says that the sender knows them.
    """
    header, voxels = read_channels(path)
    if header.segments:
        masks = _segment_masks(header, voxels)
    else:
        if header.channels > 1:
            raise Refusal(f"The label has {header.channels} channels without names. Save it as 3D, or as .seg.nrrd.")
        voxels = voxels[..., 0]
        present = _values_in(voxels)
        own = [(name, [value]) for name, value in header.notes.get("labels", {}).items()]
        legend = stated or own or fallback or _usual_legend(tasks[0], present, trust_numbers)
        if unnamed := present - {value for _, values in legend for value in values}:
            raise Refusal(f"The label holds the values {sorted(unnamed)}, which have no name.")
        masks = [(name, np.isin(voxels, values) if present & {*values} else None) for name, values in legend]
    drawn = [name for name, mask in masks if mask is not None]
    task = next((task for task in tasks if all(_meaning(task, name) for name in drawn)), tasks[0])
    sequence, volume = _aligned(Volume(_classes(task, masks, header.grid), header.grid), grids, bool(header.segments))
    return Label(task, volume, sequence, header.notes.get("model_version"))


def _values_in(voxels: np.ndarray) -> set[int]:
    values = np.unique(voxels[voxels != 0])
    if values.size > MOST_SEGMENTS or (values != np.rint(values)).any():
        raise Refusal("The label's values are not a few whole numbers. It looks like a scan or a probability map.")
    return {int(value) for value in values}


def _segment_masks(header: Header, voxels: np.ndarray) -> list[tuple[str, np.ndarray | None]]:
    if len(header.segments) > MOST_SEGMENTS or not all(0 <= part.layer < header.channels for part in header.segments):
        raise Refusal("The segmentation's list of segments does not fit its layers.")
    for layer in range(header.channels):
        if unnamed := _values_in(voxels[..., layer]) - {part.value for part in header.segments if part.layer == layer}:
            raise Refusal(f"The segmentation holds the values {sorted(unnamed)}, which belong to no segment.")
    masks = ((part.name, voxels[..., part.layer] == part.value) for part in header.segments)
    return [(name, mask if mask.any() else None) for name, mask in masks if name not in NOT_LABELS]


def _usual_legend(task: Task, present: set[int], trust_numbers: bool) -> Legend:
    names = {value: name for name, value in task.labels.items()} | dict(task.other_values)
    meanings = [names.get(value) for value in present]
    usual = ", ".join(f"{value} {name}" for value, name in names.items())
    if None in meanings or len(set(meanings)) < len(meanings):
        raise Refusal(
            f"The label's values {sorted(present)} fit no known {task.name} numbering ({usual}). "
            "Name them in label_info, a dataset.json or a .seg.nrrd."
        )
    if present == {1} and len(task.labels) > 1 and not trust_numbers:
        raise Refusal(
            f"The label holds only the value 1, which may mean {names[1]} or the whole outline. "
            "Name it in a dataset.json or a .seg.nrrd."
        )
    return [(name, [value]) for value, name in names.items()]


def _meaning(task: Task, name: str) -> str | None:
    def key(text: str) -> tuple[str, ...]:
        return words(text.lower().replace("tumour", "tumor").replace("nonenhancing", "non enhancing"))

    known = (*task.labels, *task.regions)
    return next((own for own in known if key(name) in map(key, (own, *task.synonyms.get(own, ())))), None)


def _classes(task: Task, masks: Sequence[tuple[str, np.ndarray | None]], grid: Grid) -> np.ndarray:
    listed = {_meaning(task, name) for name, _ in masks}
    drawn: dict[str, np.ndarray] = {}
    for name, mask in masks:
        if mask is None:
            continue
        if not (meaning := _meaning(task, name)):
            raise Refusal(
                f"The segment {name!r} is not part of a {task.name} label. "
                f"Rename it to one of {', '.join(task.labels)}, or clear it, and submit again."
            )
        drawn[meaning] = drawn[meaning] | mask if meaning in drawn else mask
    regions = [region for region in task.regions if region in drawn and region not in task.labels]
    for region in regions:
        _require_inner_parts(task, region, listed, drawn)
    classes = np.zeros(grid.shape, np.uint8, order="F")
    for region in regions:
        classes[drawn[region]] = task.shell_value(region)
    # Where classes overlap, the smaller was painted inside the larger. The order of segments must not matter.
    for name in sorted((name for name in task.labels if name in drawn), key=lambda name: -drawn[name].sum()):
        classes[drawn[name]] = task.labels[name]
    return classes


def _require_inner_parts(task: Task, region: str, listed: set[str | None], drawn: Mapping[str, np.ndarray]) -> None:
    """An outline alone does not say what is inside it, and must not pass as its outermost class."""
    order = list(task.regions)
    inner = order[order.index(region) + 1 :]
    by_regions = all(name in listed for name in inner)
    inner_labels = task.regions[inner[0]]
    # Slicer lists every class, drawn or not, so their being listed says nothing.
    by_classes = all(name in listed for name in inner_labels) and any(name in drawn for name in inner_labels)
    if not by_regions and not by_classes:
        raise Refusal(
            f"The label outlines {region} but not its parts. Add the segments {', '.join(inner)} "
            f"(empty if absent), or label {', '.join(task.labels)}."
        )


def _aligned(label: Volume, grids: Mapping[str, Grid], may_be_cropped: bool) -> tuple[str, Volume]:
    for sequence, grid in grids.items():
        if not label.grid.located:
            if not grid.located and label.grid.shape == grid.shape:
                return sequence, Volume(label.voxels, grid)
        elif may_be_cropped or same_voxels(label.grid, grid):
            placed = rearranged(label, grid)
            if placed and np.count_nonzero(placed.voxels) == np.count_nonzero(label.voxels):
                return sequence, placed
    unplaced = "" if label.grid.located else " A TIFF has no world coordinates, so it can only label a TIFF."
    raise Refusal(
        f"The label belongs to another scan: it has {label.grid}, and the scan has {next(iter(grids.values()))}."
        + unplaced
    )
