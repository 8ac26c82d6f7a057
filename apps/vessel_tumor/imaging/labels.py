"""Turning a label file into a task's classes: by name, and in world space."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.checked import CHECKED, MARKS, TO_CHECK, dabbed_slices, mask_of_canonical, mask_of_planes
from vessel_tumor.imaging.classes import classes_of, covered_classes, is_outline_alone, meaning_of, unlisted_classes
from vessel_tumor.imaging.formats import read_header, read_voxels
from vessel_tumor.imaging.formats.header import Header, Notes, Segment
from vessel_tumor.imaging.geometry import Grid, Volume, is_crop, resampled, same_voxels
from vessel_tumor.imaging.legends import (
    BACKGROUND,
    IGNORE,
    Legend,
    choose_legend,
    named_masks,
    require_within_memory,
    round_values,
    segment_masks,
    values_in,
)
from vessel_tumor.tasks import Task
from vessel_tumor.tasks.schema import fold_class_name


@dataclass(frozen=True)
class Label:
    """A task's classes on the grid of one sequence of a case."""

    task: Task
    volume: Volume
    # The sequence on whose grid it lies.
    sequence: str
    # What its file says of its origin.
    notes: Notes = field(default_factory=Notes)
    # The voxels that a person checked, if not all. The others say nothing, whatever they hold.
    checked: np.ndarray | None = None
    # Whether it came with the frames of suggested slices.
    framed: bool = False
    # Whether its values had no names, and were read by the usual numbering.
    unnamed: bool = False
    # The classes that were added to the task after it was drawn. It does not claim that they are absent.
    unknown: frozenset[str] = frozenset()
    # From a file with segments: where they overlap, the class that lost, and elsewhere 0. None from any other file.
    covered: np.ndarray | None = None
    # The drawn segments whose name a later one had too. The label is their union.
    repeated: tuple[str, ...] = ()

    @property
    def names(self) -> dict[str, int]:
        """The classes that it speaks of, with their values."""
        if is_outline(self.task, self.volume.voxels):
            return self.task.outline
        return {name: value for name, value in self.task.labels.items() if name not in self.unknown}


def is_outline(task: Task, voxels: np.ndarray) -> bool:
    """Return whether a mask gives the outermost region without its parts."""
    return bool(task.outline) and voxels.max() in task.outline.values()


def read_label(
    path: Path,
    tasks: Sequence[Task],
    grids: Mapping[str, Grid],
    *,
    drawn_on: str | None = None,
    stated: Legend | None = None,
    fallback: Legend | None = None,
    possible: Legend | None = None,
    checked_slices: Sequence[int] | None = None,
    corrected: Mapping[int, str] | None = None,
    own_values: bool = False,
) -> Label:
    """Read a label for a case that has these grids and belongs to one of these tasks, the likeliest first.

    Names come from a segmentation's own segments, else `stated`, else this app's notes in the file, else
    `fallback`. With none, the task's usual numbers apply, unless a `possible` legend reads them otherwise.
    `checked_slices` count along the file's last axis. `corrected` names the values of a label that it was made from.
    With `own_values`, a value that is one class's own and another's other value means the first.
    """
    header = read_header(path)
    # Sequences may share a grid though the patient moved between them.
    first = header.notes["scan"][0] if "scan" in header.notes else drawn_on
    sequence = sequence_under(header, dict(sorted(grids.items(), key=lambda entry: entry[0] != first)))
    if header.channels > 1 and not header.segments:
        raise Refusal(f"The label has {header.channels} channels without names. Save it as 3D, or as .seg.nrrd.")
    require_within_memory(header.channels, "layers", header.grid.shape, header.bytes_per_voxel)
    voxels = read_voxels(path)
    unnamed = False
    if header.segments:
        segments = [_restore_name(corrected or {}, part, header) for part in header.segments]
        masks = segment_masks(replace(header, segments=tuple(segments)), round_values(voxels))
    else:
        voxels = round_values(voxels[..., 0])
        own = [(name, [value]) for name, value in header.notes.get("labels", {}).items()]
        named = stated or own or fallback
        legend = named or choose_legend(tasks[0], voxels, possible, own_values)
        masks = named_masks(voxels, legend)
        unnamed = not named and legend is not possible
    marks = [(name, mask) for name, mask in masks if name in MARKS and mask is not None]
    unlabelled = {IGNORE} & {name for name, _ in fallback or ()}
    ignored = [mask for name, mask in masks if name in unlabelled and mask is not None]
    masks = [(name, mask) for name, mask in masks if name not in (*MARKS, *unlabelled, BACKGROUND)]
    drawn = [name for name, mask in masks if mask is not None]
    fitting = (task for task in tasks if is_outline_alone(task, masks) or all(meaning_of(task, name) for name in drawn))
    task = next(fitting, tasks[0])
    grid = grids[sequence]
    file_grid = header.grid if header.grid.located else grid

    def onto_scan(mask: np.ndarray) -> np.ndarray:
        return resampled(Volume(mask, file_grid), grid, labels=True).voxels

    classes = onto_scan(classes_of(task, masks, header.grid.shape))
    covered = None
    if header.segments:
        covered = onto_scan(covered_classes(task, masks, header.grid.shape))
    frames = next((onto_scan(mask) for name, mask in marks if name == TO_CHECK), None)
    dabs = [Volume(onto_scan(mask), grid) for name, mask in marks if name == CHECKED]
    checked = [dabbed_slices(some, classes, frames, file_grid) for some in dabs]
    checked += [onto_scan(~mask) for mask in ignored]
    if checked_slices is not None:
        checked.append(onto_scan(mask_of_planes([[], [], checked_slices], header.grid.shape)))
    if not checked and "checked" in header.notes:
        checked.append(onto_scan(mask_of_canonical(header.notes["checked"], file_grid)))
    if marks and not checked:
        raise Refusal(
            f"The label still has suggested slices, and does not say which were checked. Paint a dab of {CHECKED} on "
            f"each slice that you checked. If you checked the whole scan, clear the segment {TO_CHECK}."
        )
    known = reduce(np.logical_or, checked) if checked else None
    if known is not None and known.all():
        known = None
    is_stored = "labels" in header.notes and not (stated or header.segments)
    unknown = unlisted_classes(task, masks, task.labels if is_stored else task.added)
    last = {fold_class_name(name): mask for name, mask in masks}
    repeated = tuple(name for name, mask in masks if mask is not None and mask is not last[fold_class_name(name)])
    label = Label(task, Volume(classes, grid), sequence, header.notes, known, frames is not None, unnamed, unknown)
    return replace(label, covered=covered, repeated=repeated)


def values_in_file(path: Path) -> set[int]:
    return values_in(round_values(read_voxels(path)))


def _restore_name(corrected: Mapping[int, str], part: Segment, header: Header) -> Segment:
    """Return the segment under its name in the label that was corrected, if Slicer has renamed it.

    Slicer opens a label file as Segment_1 and so on, counting either by value or in order, and keeps the values.
    It renumbers them only to merge layers, and then name and value no longer agree.
    """
    number = re.fullmatch(r"Segment_(\d{1,3})", part.name)
    by_order = dict(enumerate(sorted(corrected), 1))
    if number and part.value in corrected and part.value in (int(number[1]), by_order.get(int(number[1]))):
        alone = sum(other.value == part.value for other in header.segments) == 1
        return replace(part, name=corrected[part.value]) if alone else part
    return part


def sequence_under(label: Header, grids: Mapping[str, Grid]) -> str:
    """Return the first of a case's sequences on whose voxels the label lies."""
    for sequence, grid in grids.items():
        if not label.grid.located:
            if not grid.located and label.grid.shape == grid.shape:
                return sequence
        elif same_voxels(label.grid, grid) or (label.segments and _is_segment_grid(label.grid, grid)):
            return sequence
    unplaced = "" if label.grid.located else " A TIFF has no world coordinates, so it can only label a TIFF."
    raise Refusal(
        f"The label belongs to another scan: it has {label.grid}, and the scan has {next(iter(grids.values()))}."
        + unplaced
    )


def _is_segment_grid(label: Grid, scan: Grid) -> bool:
    """Return whether Slicer could have saved a scan's segments on this grid.

    It may crop the scan's, split each voxel evenly, and add a plane at any end when rounding an oblique one.
    """
    parts = np.rint(scan.spacing / label.spacing).clip(1)
    for split in (np.ones(3), parts):
        padded_shape = tuple(int(size) for size in (np.array(scan.shape) + 2) * split)
        to_scan = from_matvec(np.diag(1 / split), 0.5 / split - 1.5)
        if any(is_crop(label, Grid(padded_shape, affine @ to_scan)) for affine in scan.affines):
            return True
    return False
