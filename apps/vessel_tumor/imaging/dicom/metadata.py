"""An archive's JSON metadata as data sets, and the sequence that they show."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydicom import Dataset

from vessel_tumor.imaging.dicom import tags
from vessel_tumor.imaging.dicom.sequences import echo_time, identify
from vessel_tumor.imaging.names import UNKNOWN

# In milliseconds: a gradient echo's first, and a T2's.
_TYPICAL_ECHOES = (3, 100)
_GE_PARAMETERS = 0x0043


def dataset_of(metadata: Mapping[str, Any]) -> Dataset:
    """Return the elements that can be read. A malformed one is absent, as it is when read from a file."""
    dataset = Dataset()
    for tag, element in metadata.items():
        # pydicom has many errors for odd values.
        with suppress(Exception):
            if element["vr"] == "SQ":
                dataset.add_new(tag, "SQ", [dataset_of(item or {}) for item in element.get("Value") or ()])
            else:
                dataset.update(Dataset.from_json({tag: element}, lambda _: b""))
    return dataset


def may_have_usable_siblings(image: Dataset) -> bool:
    """Return whether an image would be usable with another echo or type, as a PD echo or a phase image would."""
    sibling = copy.deepcopy(image)
    sibling.ImageType = ["ORIGINAL", "PRIMARY"]
    sibling.PhotometricInterpretation = "MONOCHROME2"
    for element in sibling.group_dataset(_GE_PARAMETERS):
        del sibling[element.tag]
    for echo in (echo_time(tags.frames_of(image)[0]), *_TYPICAL_ECHOES):
        sibling.add_new("EchoTime", "FD", echo)
        if identify(sibling)[0] != UNKNOWN:
            return True
    return False
