"""Stacking a series that was exported more than once, so that its copies have UIDs of their own."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom.pixel_checks import look_like_copies
from vessel_tumor.imaging.dicom.stacking import Image, Stack, stack_images


def _without_copies(images: list[Image], *, renumbered: bool) -> list[Image] | None:
    """Return one of each set of images whose headers agree; None if there are no such sets, or their pixels differ.

    One set from the middle is compared here, which tells a time series. Reading the series compares the rest.
    """
    alike: dict[object, list[Image]] = defaultdict(list)
    for image in sorted(images, key=lambda image: (image.plane.batch, image.plane.number or 0)):
        plane = image.plane
        geometry = tuple(round(value, 2) for value in (*plane.position, *plane.orientation, *plane.spacing))
        numbering = None if renumbered else (plane.batch, plane.number)
        alike[geometry, image.instance.shape, plane.echo, plane.sequence, plane.aside, numbering].append(image)
    repeated = [[image.frame for image in group] for group in alike.values() if len(group) > 1]
    if not (repeated and look_like_copies(repeated[len(repeated) // 2])):
        return None
    return [
        replace(first, frame=replace(first.frame, copies=tuple(other.frame for other in others)))
        for first, *others in alike.values()
    ]


def stack_without_copies(images: list[Image]) -> Stack:
    """Stack the images, counting copies once. Raise as `stack_images` does."""
    try:
        return stack_images(images)
    except Refusal:
        # Numbers first: slabs that overlap share positions without being copies.
        for renumbered in (False, True):
            if single := _without_copies(images, renumbered=renumbered):
                with suppress(Refusal):
                    return stack_images(single)
        raise
