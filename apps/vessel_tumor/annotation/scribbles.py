"""Correcting one segment by strokes on what is missed and on what is false."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError
from scipy import ndimage

from vessel_tumor.annotation.interaction import EditingSession, value_to_paint
from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.checked import TO_CHECK, marked_names
from vessel_tumor.imaging.classes import classes_of, mask_of_values, meaning_of
from vessel_tumor.imaging.formats import read_header, read_voxels
from vessel_tumor.imaging.geometry import Volume, resampled, same_voxels
from vessel_tumor.imaging.legends import named_masks
from vessel_tumor.imaging.masks import bounding_box, marked_places

ADDING, ERASING = "foreground_scribbles", "background_scribbles"
MOST_SCRIBBLED_VOXELS = 500_000
_BOX = TypeAdapter(Annotated[list[int], Field(min_length=6, max_length=6)])


class Scribbles(NamedTuple):
    """A request's segments, on the viewer's grid."""

    # The class or outline to correct.
    name: str
    classes: np.ndarray
    adding: np.ndarray
    erasing: np.ndarray
    frames: np.ndarray
    # What may change.
    box: tuple[slice, ...]


def read_scribbles(session: EditingSession, params: Mapping[str, Any], file: Path | None) -> Scribbles:
    """Read a request, whose `file` holds all of Slicer's segments, the scribbles too."""
    task = session.task
    chosen = str(params.get("selected_label_name"))
    name = meaning_of(task, chosen)
    if not name or name not in task.names:
        raise Refusal(f"Scribbles on {chosen!r} mean nothing here. Choose one of: {', '.join(task.names)}.")
    if not file:
        raise Refusal("Send the segments and the scribbles as the file `label`.")
    return Scribbles(name, *_read_masks(session, file, params.get("label_info")), _parse_roi(params.get("roi")))


def apply_scribbles(session: EditingSession, scribbles: Scribbles) -> np.ndarray:
    """Return the chosen segment as corrected by the scribbles, as 0 and 1."""
    name, classes, adding, erasing, frames, box = scribbles
    task, mask = session.task, classes.copy("K")
    strokes = adding | erasing
    if not (count := np.count_nonzero(strokes)):
        raise Refusal("There is no scribble. Paint on what is missed or false first.")
    if count > MOST_SCRIBBLED_VOXELS:
        raise TooLarge(f"Scribbles may cover at most {MOST_SCRIBBLED_VOXELS:,} voxels.")
    fill_beneath(mask, strokes)
    value = value_to_paint(session, mask, name)
    if value != task.names[name]:
        raise Refusal(f"This mask has classes, so scribble on one of: {', '.join(task.labels)}.")
    found = mask == value
    result = session.correct(mask, {value: marked_places(adding), 0: marked_places(erasing)})
    np.copyto(mask, 0, where=found)
    found[box] = result[box] == value
    np.copyto(mask, value, where=found)
    if frames.any():
        np.copyto(mask, marked_names(task)[TO_CHECK], where=frames & (mask == 0))
    session.viewer.take_back(Volume(mask, session.grid), session.draft.label.sequence)
    return found.view(np.uint8)


def _read_masks(
    session: EditingSession, file: Path, label_info: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the classes, the two kinds of scribble, and the frames."""
    header = read_header(file)
    if header.channels > 1 or not same_voxels(header.grid, session.grid):
        raise Refusal(
            f"The scribbles belong to another scan: they have {header.grid}, and the scan has {session.grid}."
        )
    try:
        legend = [(str(entry["name"]), [int(entry["id"])]) for entry in label_info]
    except (TypeError, KeyError, ValueError, OverflowError):
        raise Refusal('label_info must give each value a name, such as [{"name": "edema", "id": 1}].') from None
    voxels = resampled(Volume(read_voxels(file)[..., 0], header.grid), session.grid, labels=True).voxels
    # Arithmetic on arrays of both memory orders is many times slower.
    voxels = np.asfortranarray(voxels)
    masks = named_masks(voxels, legend)
    own = [(name, mask) for name, mask in masks if meaning_of(session.task, name)]
    adding, erasing, frames = (
        mask_of_values(voxels, [value for name, (value,) in legend if name == kind])
        for kind in (ADDING, ERASING, TO_CHECK)
    )
    return classes_of(session.task, own, voxels.shape), adding, erasing, frames


def fill_beneath(mask: np.ndarray, strokes: np.ndarray) -> None:
    """Fill the mask under the strokes, in place, with what lies beside them.

    Slicer sends one value a voxel, so a stroke hides what it lies on.
    """
    reach = bounding_box(strokes, 1)
    # Transposed, since SciPy is several times slower on arrays in Fortran order.
    mask, strokes = mask[reach].T, strokes[reach].T
    for box in ndimage.find_objects(ndimage.label(strokes)[0]):
        near = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box)
        nearest = ndimage.distance_transform_edt(strokes[near], return_distances=False, return_indices=True)
        mask[near] = mask[near][tuple(nearest)]


def _parse_roi(roi: Any) -> tuple[slice, ...]:
    if not roi:
        return (slice(None),) * 3
    try:
        ends = np.sort(np.reshape(_BOX.validate_python(roi), (3, 2)))
    except ValidationError:
        raise Refusal("roi must be six voxel indices: two for each axis.") from None
    return tuple(slice(max(0, int(low)), max(0, int(high) + 1)) for low, high in ends)
