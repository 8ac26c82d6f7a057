"""A tag's value, whether it is absent, empty, malformed, or kept in a multi-frame file's functional groups."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from pydicom import Dataset
from pydicom.errors import BytesLengthException
from pydicom.tag import BaseTag, Tag

_tag = cache(Tag)


def _values(dataset: Dataset, keyword: str | BaseTag) -> Sequence[Any]:
    tag = _tag(keyword)
    try:
        value = dataset[tag].value if tag in dataset else None
    # Anonymisers write words into numeric tags.
    except (ValueError, TypeError, OverflowError, BytesLengthException):
        return ()
    if value is None or value == "":
        return ()
    return value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else (value,)


def texts(dataset: Dataset, keyword: str) -> tuple[str, ...]:
    """Return each of a tag's values as text."""
    return tuple(str(value).strip() for value in _values(dataset, keyword))


def text(dataset: Dataset, keyword: str) -> str:
    """Return a tag's values joined by spaces; empty if it is absent."""
    return " ".join(texts(dataset, keyword))


def numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Return a tag's values as floats, or none if any is not a finite number."""
    try:
        found = tuple(map(float, _values(dataset, keyword)))
    except (ValueError, TypeError):
        return ()
    return found if all(map(math.isfinite, found)) else ()


def number(dataset: Dataset, keyword: str) -> float | None:
    return next(iter(numbers(dataset, keyword)), None)


def whole(dataset: Dataset, keyword: str) -> int | None:
    """Return a tag's first value as an integer, or None."""
    found = number(dataset, keyword)
    return None if found is None else int(found)


def items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the data sets in a sequence tag."""
    return [item for item in _values(dataset, keyword) if isinstance(item, Dataset)]


def private_whole(dataset: Dataset, group: int, creator: str, offset: int) -> int | None:
    """Return a vendor's private tag as an integer, or None."""
    try:
        value = dataset.private_block(group, creator)[offset].value
        # An archive that does not know the tag's type passes it on as bytes.
        return int.from_bytes(value, "little") if isinstance(value, bytes) else int(value)
    except (KeyError, ValueError, TypeError, OverflowError, BytesLengthException):
        return None


class FrameTags:
    """Finds where one frame's tags are: in its own groups, the shared groups, or the top of a classic file."""

    def __init__(self, dataset: Dataset, groups: list[Dataset]) -> None:
        self.dataset, self.groups = dataset, groups

    def items(self, group: str) -> list[Dataset]:
        return next(filter(None, (items(holder, group) for holder in self.groups)), [])

    def __getitem__(self, group: str) -> Dataset:
        return next(iter(self.items(group)), self.dataset)

    @property
    def position(self) -> tuple[float, ...]:
        return numbers(self["PlanePositionSequence"], "ImagePositionPatient")

    @property
    def orientation(self) -> tuple[float, ...]:
        return numbers(self["PlaneOrientationSequence"], "ImageOrientationPatient")

    @property
    def spacing(self) -> tuple[float, ...]:
        return numbers(self["PixelMeasuresSequence"], "PixelSpacing")


def frames_of(dataset: Dataset) -> list[FrameTags]:
    """Return the tags of each frame; only one set where the frames have no tags of their own."""
    shared = items(dataset, "SharedFunctionalGroupsSequence")
    own = items(dataset, "PerFrameFunctionalGroupsSequence")
    return [FrameTags(dataset, [groups, *shared]) for groups in own] or [FrameTags(dataset, shared)]


def source_images(frame: FrameTags) -> list[Dataset]:
    """Return the items that name the images from which a frame was derived."""
    derivations = frame.items("DerivationImageSequence")
    return [image for derivation in derivations for image in items(derivation, "SourceImageSequence")]


def step_mm(frame: FrameTags) -> float:
    """Return the stated distance between slices, or 0."""
    measures = frame["PixelMeasuresSequence"]
    return abs(number(measures, "SpacingBetweenSlices") or number(measures, "SliceThickness") or 0)


def saved_in_ohif(dataset: Dataset) -> bool:
    """Return whether OHIF wrote the file.

    Its library, dcmjs, signs with this word, writes UTC without saying so, and copies a draft's algorithm type.
    """
    return text(dataset, "Manufacturer") == text(dataset, "ManufacturerModelName") == "Unspecified"
