"""Sorting DICOM files into series and segmentations, and reading a series as a volume."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom import pixels, tags
from vessel_tumor.imaging.dicom.duplicates import stack_without_copies
from vessel_tumor.imaging.dicom.files import datasets, name_of, reading
from vessel_tumor.imaging.dicom.instances import Instance, SegHeader
from vessel_tumor.imaging.dicom.pixel_checks import MOST_MASK_LEVELS, are_copies, is_mask
from vessel_tumor.imaging.dicom.records import DicomFile, Frame, Seg, Series
from vessel_tumor.imaging.dicom.stacking import LPS_TO_RAS, SLICE_TOLERANCE, Image, Stack
from vessel_tumor.imaging.formats.unpacking import require_credible
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.names import TITLES, UNKNOWN, titles

_Entry = tuple[DicomFile, Instance]


@dataclass(frozen=True)
class Contents:
    series: list[Series]
    segs: list[Seg]
    # Files that belong to no series, each with a sentence that says why.
    skipped: list[tuple[DicomFile, str]]


def _folder(file: DicomFile) -> tuple[Path, PurePosixPath | None]:
    return (file.path, PurePosixPath(file.member).parent) if file.member else (file.path.parent, None)


def _images(entries: list[_Entry]) -> list[Image]:
    """Return each frame once, however many copies of its file there are."""
    copies: dict[object, _Entry] = {}
    for file, instance in entries:
        # Some anonymisers give every slice one UID.
        copies.setdefault((instance.uid, instance.planes), (file, instance))
    return [
        Image(Frame(file, instance.uid, index), instance, plane)
        for file, instance in copies.values()
        for index, plane in enumerate(instance.planes)
    ]


def _common_sequence(images: list[Image]) -> tuple[str, str | None]:
    """Return the sequence that the images agree on; or UNKNOWN, and a sentence that says why."""
    verdicts = Counter((image.plane.sequence, image.plane.unused) for image in images)
    sequences = sorted({sequence for sequence, _ in verdicts})
    if len(sequences) > 1:
        known = titles([sequence for sequence in sequences if sequence != UNKNOWN])
        return UNKNOWN, f"Its images disagree on their sequence: {known}{', or none' if UNKNOWN in sequences else ''}."
    return verdicts.most_common(1)[0][0]


def _why_no_volume(images: list[Image], cause: str) -> str:
    named = {image.plane.sequence for image in images} - {UNKNOWN}
    if len(named) == 1:
        return f"It seems to be {TITLES[named.pop()]}, but {cause}."
    sentence = f"{cause[0].upper()}{cause[1:]}."
    return sentence if named else f"{_common_sequence(images)[1]} {sentence}"


def _damage(damaged: list[_Entry]) -> str:
    file, instance = damaged[0]
    more = f" {len(damaged) - 1} more of its files cannot be used." if len(damaged) > 1 else ""
    return f"Cannot use {name_of(file)}: {instance.fault}.{more}"


def _build_series(entries: list[_Entry], damaged: list[_Entry], nearby: list[DicomFile]) -> Series:
    """Build a series from its files' records.

    `nearby` are files beside these that are too damaged to say which series they belong to.
    """
    images = _images(entries)
    flaws = [_damage(damaged)] if damaged else []
    stack: Stack | None = None
    sequence = UNKNOWN
    unused = next(iter(flaws), None)
    if images:
        try:
            stack = stack_without_copies(images)
        except Refusal as refusal:
            unused = _why_no_volume(images, str(refusal))
    if stack:
        images = [image for image in stack.images if image]
        sequence, unused = _common_sequence(images)
        flaws = [*stack.flaws, *flaws]
        if nearby and not stack.counted:
            flaws.append(f"{name_of(nearby[0])}, beside its files, is damaged and may be one of its slices.")
    first = images[0].instance if images else damaged[0][1]
    return Series(
        uid=first.series_uid,
        study_uid=first.study_uid,
        number=first.series_number,
        description=first.description,
        sequence=sequence,
        unused=unused,
        grid=stack.grid if stack else None,
        frames=tuple(image.frame if image else None for image in stack.images) if stack else (),
        incomplete=" ".join(flaws) or None,
        derived=any(image.plane.derived for image in images),
        files=tuple(sorted(file for file, _ in entries)),
        reference_uid=first.reference_uid,
        implied_slices=stack.implied_slices if stack and flaws == stack.flaws else 0,
    )


def _with_masks_unused(series: list[Series]) -> list[Series]:
    """Return the series, with no sequence for a region of interest that has the header of the scan it was drawn on.

    Only a derived series or one with a rival is looked into, so that listing reads few pixels.
    """
    rivals = Counter((one.study_uid, one.sequence) for one in series)
    reason = f"It holds at most {MOST_MASK_LEVELS} different values, so it is a mask and no scan."
    checked = []
    for one in series:
        suspect = one.sequence != UNKNOWN and (one.derived or rivals[one.study_uid, one.sequence] > 1)
        unused = suspect and is_mask([frame for frame in one.frames if frame])
        checked.append(replace(one, sequence=UNKNOWN, unused=reason) if unused else one)
    return checked


def _seg(file: DicomFile, instance: Instance, header: SegHeader) -> Seg:
    seg = Seg(file, instance.uid, instance.study_uid, reference_uid=instance.reference_uid, **dict(header))
    return replace(seg, made_at=seg.made_at.astimezone()) if seg.made_at and not seg.made_at.tzinfo else seg


def assemble(found: Iterable[tuple[Path, Instance]]) -> Contents:
    """Sort files' records into series and SEGs, whatever their order.

    Of copies of a file, a loose one is used before a zip's.
    """
    entries = [(DicomFile(path, instance.member), instance) for path, instance in found]
    entries.sort(key=lambda entry: (bool(entry[0].member), str(entry[0].path), entry[0].member))
    intact = Counter(instance.uid for _, instance in entries if instance.uid and not instance.fault)
    places = {(instance.uid, _folder(file)) for file, instance in entries if not instance.fault}

    def is_lost(file: DicomFile, instance: Instance) -> bool:
        """Return whether it is a damaged image with no intact copy elsewhere."""
        copied = instance.uid in intact and (instance.uid, _folder(file)) not in places
        return instance.kind == "image" and bool(instance.fault) and not copied

    groups: dict[tuple[str, str], list[_Entry]] = {
        (instance.study_uid, instance.series_uid): []
        for _, instance in entries
        if instance.kind == "image" and instance.study_uid and instance.series_uid
    }
    segs: dict[object, Seg] = {}
    skipped = []
    orphans = defaultdict(list)
    for file, instance in entries:
        if instance.seg and not instance.fault:
            seg = _seg(file, instance, instance.seg)
            segs.setdefault((instance.uid or file, seg.made_at, seg.resaved_draft), seg)
        elif instance.kind != "seg" and (instance.study_uid, instance.series_uid) in groups:
            groups[instance.study_uid, instance.series_uid].append((file, instance))
        else:
            skipped.append((file, f"Cannot use it: {instance.fault}." if instance.fault else "It holds no image."))
            if is_lost(file, instance):
                orphans[_folder(file)].append(file)
    series = []
    for group in groups.values():
        damaged = [entry for entry in group if is_lost(*entry)]
        folders = dict.fromkeys(_folder(file) for file, _ in group) if orphans else {}
        if damaged or any(instance.planes for _, instance in group):
            series.append(
                _build_series(group, damaged, [file for folder in folders for file in orphans.get(folder, ())])
            )
        else:
            skipped += [(file, "It is a damaged copy of another file.") for file, _ in group]
    series.sort(key=lambda one: (one.study_uid, one.number is None, one.number or 0, one.uid))
    return Contents(_with_masks_unused(series), list(segs.values()), skipped)


def _read_slices(grid: Grid, frames: tuple[Frame | None, ...]) -> tuple[np.ndarray, dict[int, float]]:
    """Return the frames' values as (slice, row, column), and where each frame truly lies, in slices."""
    wanted: dict[DicomFile, dict[int, tuple[int, Frame]]] = defaultdict(dict)
    for slot, frame in enumerate(frames):
        if frame:
            wanted[frame.file][frame.index] = slot, frame
    slices = np.zeros(grid.shape[::-1], np.float32)
    to_index = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    heights, inverted = {}, set()
    for (file, slots), dataset in zip(wanted.items(), datasets(wanted, pixels=True), strict=True):
        with reading(file):
            inverted.add(tags.text(dataset, "PhotometricInterpretation") == "MONOCHROME1")
            planes = zip(pixels.stored_planes(dataset), tags.frames_of(dataset), strict=True)
            for index, (plane, frame_tags) in enumerate(planes):
                if index in slots:
                    slot, frame = slots.pop(index)
                    heights[slot] = float(to_index[2] @ (*frame_tags.position, 1))
                    same = tags.text(dataset, "SOPInstanceUID") in (frame.instance_uid, "")
                    if not same or plane.shape != slices.shape[1:] or abs(heights[slot] - slot) > 0.51:
                        raise Refusal("it has changed since it was listed")
                    slices[slot] = pixels.rescale(plane, frame_tags)
            if slots:
                raise Refusal("it has changed since it was listed")
            if len(inverted) > 1:
                raise Refusal("its grey scale runs the other way from its neighbours'")
    if True in inverted:
        # From the brightest stored value, not the type's, so that the background is 0 as in any other scan.
        np.subtract(max(slices[slot].max() for slot in heights), slices, out=slices)
    return slices, heights


def _interpolate(slices: np.ndarray, heights: dict[int, float]) -> None:
    """Fill each slice that has no frame, or whose frame lies off it, from the two frames around it."""
    slots = sorted(heights)
    known = [heights[slot] for slot in slots]
    filled = {}
    for slot in range(len(slices)):
        if abs(heights.get(slot, np.inf) - slot) > SLICE_TOLERANCE:
            above = int(np.clip(np.searchsorted(known, slot), 1, len(known) - 1))
            share = np.clip((slot - known[above - 1]) / (known[above] - known[above - 1]), 0, 1)
            filled[slot] = (1 - share) * slices[slots[above - 1]] + share * slices[slots[above]]
    for slot, plane in filled.items():
        slices[slot] = plane


def _compact(slices: np.ndarray) -> np.ndarray:
    """Return the slices as 8- or 16-bit integers, if that loses nothing."""
    low, high = slices.min(), slices.max()
    for kind in (np.uint8, np.int16, np.uint16):
        if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max:
            whole = slices.astype(kind)
            return whole if all(map(np.array_equal, whole, slices)) else slices
    return slices


def _require_credible(series: Series, grid: Grid) -> None:
    packed = 0
    for file in {DicomFile(frame.file.path) for frame in series.frames if frame}:
        with reading(file):
            packed += file.path.stat().st_size
    try:
        require_credible(2 * math.prod(grid.shape), packed)
    except TooLarge as refusal:
        raise TooLarge(f"Cannot use {series}: {refusal}.") from None


def read_series(series: Series) -> Volume:
    """Read a series as a volume, even an incomplete one: the caller must check `series.incomplete`."""
    if series.grid is None:
        raise Refusal(f"Cannot use {series}. {series.unused}")
    _require_credible(series, series.grid)
    with np.errstate(over="ignore", invalid="ignore"):
        if not are_copies([(frame, *frame.copies) for frame in series.frames if frame and frame.copies]):
            raise Refusal(
                f"Cannot use {series}: it has different images at one position, such as several time points, "
                "and nothing says which are meant."
            )
        slices, heights = _read_slices(series.grid, series.frames)
    if not np.isfinite([slices.min(), slices.max()]).all():
        raise Refusal(f"Cannot use {series}: its rescale slope or intercept is out of range.")
    _interpolate(slices, heights)
    return Volume(_compact(slices).T, series.grid)
