"""Turning a label file into a task's classes: by name, and in world space."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import from_matvec

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.checked import CHECKED, MARKS, TO_CHECK, dabbed_slices, mask_of_canonical, mask_of_planes
from vessel_tumor.imaging.formats import read_header, read_voxels
from vessel_tumor.imaging.formats.header import Header, Notes, Segment
from vessel_tumor.imaging.geometry import Grid, Volume, is_crop, resampled, same_voxels
from vessel_tumor.tasks import Task
from vessel_tumor.tasks.schema import fold_class_name

# Each name with the voxel values that it covers.
Legend = Sequence[tuple[str, Sequence[int]]]
# Each name with its voxels, or None if it has none.
Masks = Sequence[tuple[str, np.ndarray | None]]
# Slicer keeps these as segments, but they are not part of a label.
BACKGROUND = "background"
NOT_LABELS = (BACKGROUND, "background_scribbles", "foreground_scribbles")
# In a dataset.json, nnU-Net's name for voxels that nobody labelled.
IGNORE = "ignore"
MOST_SEGMENTS = 255
# Each layer and each drawn segment takes as much memory as a whole label. An atlas of a large scan would fill it.
MOST_BYTES_PER_VOXEL, ALWAYS_ALLOWED_BYTES = 16, 1 << 28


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
    _require_within_memory(header.channels, "layers", header.grid.shape, header.bytes_per_voxel)
    voxels = read_voxels(path)
    unnamed = False
    if header.segments:
        segments = [_restore_name(corrected or {}, part, header) for part in header.segments]
        masks = _segment_masks(replace(header, segments=tuple(segments)), _round_values(voxels))
    else:
        voxels = _round_values(voxels[..., 0])
        own = [(name, [value]) for name, value in header.notes.get("labels", {}).items()]
        named = stated or own or fallback
        legend = named or _choose_legend(tasks[0], voxels, possible, own_values)
        masks = named_masks(voxels, legend)
        unnamed = not named and legend is not possible
    marks = [(name, mask) for name, mask in masks if name in MARKS and mask is not None]
    unlabelled = {IGNORE} & {name for name, _ in fallback or ()}
    ignored = [mask for name, mask in masks if name in unlabelled and mask is not None]
    masks = [(name, mask) for name, mask in masks if name not in (*MARKS, *unlabelled, BACKGROUND)]
    drawn = [name for name, mask in masks if mask is not None]
    fitting = (
        task for task in tasks if _is_outline_alone(task, masks) or all(meaning_of(task, name) for name in drawn)
    )
    task = next(fitting, tasks[0])
    grid = grids[sequence]
    file_grid = header.grid if header.grid.located else grid

    def onto_scan(mask: np.ndarray) -> np.ndarray:
        return resampled(Volume(mask, file_grid), grid, labels=True).voxels

    classes = onto_scan(classes_of(task, masks, header.grid.shape))
    covered = None
    if header.segments:
        covered = onto_scan(_covered_classes(task, masks, header.grid.shape))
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


def _covered_classes(task: Task, masks: Masks, shape: tuple[int, ...]) -> np.ndarray:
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


def values_in_file(path: Path) -> set[int]:
    return _values_in(_round_values(read_voxels(path)))


def _require_within_memory(count: int, things: str, shape: tuple[int, ...], bytes_each: int = 1) -> None:
    most = max(MOST_BYTES_PER_VOXEL, ALWAYS_ALLOWED_BYTES // max(1, math.prod(shape))) // bytes_each
    if count > most:
        raise TooLarge(f"The label has {count} {things}; the limit at its size is {most}.")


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


def _marked_values(voxels: np.ndarray) -> np.ndarray:
    """Return the values other than 0, sorted."""
    # Indexing walks in C order, which is many times slower on a file's voxels.
    in_memory_order = voxels.ravel("K")
    return np.unique(in_memory_order[in_memory_order != 0])


def mask_of_values(voxels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Return where the voxels hold one of the values. Unlike `np.isin`, this keeps their memory order."""
    return reduce(np.logical_or, (voxels == value for value in values)) if values else np.zeros_like(voxels, bool)


def _round_values(voxels: np.ndarray) -> np.ndarray:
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


def _values_in(voxels: np.ndarray) -> set[int]:
    return {int(value) for value in _marked_values(voxels)[: MOST_SEGMENTS + 1]}


def named_masks(voxels: np.ndarray, legend: Legend) -> Masks:
    """Split voxels into one mask for each name in the legend. Raise if a value has no name."""
    present = _values_in(voxels)
    if unnamed := present - {value for _, values in legend for value in values}:
        raise Refusal(f"The label holds the values {sorted(unnamed)}, which have no name.")
    if len(legend) > MOST_SEGMENTS:
        raise Refusal(f"A label may have at most {MOST_SEGMENTS} segments.")
    _require_within_memory(sum(bool(present & {*values}) for _, values in legend), "drawn segments", voxels.shape)
    return [(name, mask_of_values(voxels, values) if present & {*values} else None) for name, values in legend]


def _choose_legend(task: Task, voxels: np.ndarray, possible: Legend | None, own_values: bool) -> Legend:
    """Return the usual numbering or the possible one: whichever fits, or either if they agree."""
    present = _values_in(voxels)
    values = np.array(sorted(present))
    readings = {}
    # This app's own outline, with its names lost, must not be read as a dataset's class.
    if possible and present != {*task.outline.values()} and present <= {one for _, some in possible for one in some}:
        masks = [(name, mask) for name, mask in named_masks(values, possible) if name not in (BACKGROUND, IGNORE)]
        # A dataset that names none of the task's classes is another task's.
        if _is_outline_alone(task, masks) or any(meaning_of(task, name) for name, _ in possible):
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


def _segment_masks(header: Header, voxels: np.ndarray) -> Masks:
    if len(header.segments) > MOST_SEGMENTS or not all(0 <= part.layer < header.channels for part in header.segments):
        raise Refusal("The segmentation's list of segments does not fit its layers.")
    present = [_values_in(voxels[..., layer]) for layer in range(header.channels)]
    for layer, values in enumerate(present):
        if unnamed := values - {part.value for part in header.segments if part.layer == layer}:
            raise Refusal(f"The segmentation holds the values {sorted(unnamed)}, which belong to no segment.")
    parts = [part for part in header.segments if part.name not in NOT_LABELS]
    drawn = [part for part in parts if part.value in present[part.layer]]
    _require_within_memory(len(drawn), "drawn segments", header.grid.shape)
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


def meaning_of(task: Task, name: str) -> str | None:
    """Return the class or region that a name stands for."""
    known = (*task.labels, *task.regions)
    return next(
        (own for own in known if fold_class_name(name) in map(fold_class_name, (own, *task.synonyms.get(own, ())))),
        None,
    )


def _is_outline_alone(task: Task, masks: Masks) -> bool:
    """Return whether the one class is named for the whole target. Beside edema, "tumor" would mean the core."""
    drawn = [name for name, mask in masks if mask is not None]
    listed = {meaning_of(task, name) for name, _ in masks} & task.labels.keys()
    # Slicer lists every class, drawn or not.
    is_alone = len(drawn) == 1 and (not listed or listed >= task.labels.keys() - task.added)
    return is_alone and fold_class_name(drawn[0]) in map(fold_class_name, task.outline_names)


def classes_of(task: Task, masks: Masks, shape: tuple[int, ...]) -> np.ndarray:
    """Merge named masks into one label map of the task's values."""
    if _is_outline_alone(task, masks):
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
