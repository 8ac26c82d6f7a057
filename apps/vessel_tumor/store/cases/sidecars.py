"""The JSON files that dcm2niix writes beside its scans, which hold the header's facts under DICOM's names."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.names import UNKNOWN, titles
from vessel_tumor.store.cases.listing import Listing, Stamp

MOST_BYTES = 1 << 20
TEXTS = (
    *("Modality", "Manufacturer", "SeriesDescription", "ProtocolName", "ImageType", "MRAcquisitionType"),
    *("ScanningSequence", "SequenceVariant", "SequenceName", "ContrastBolusAgent", "ContrastBolusIngredient"),
)
# Each with what brings it to DICOM's unit: a sidecar's times are in seconds.
NUMBERS = {"RepetitionTime": 1000, "EchoTime": 1000, "InversionTime": 1000, "FlipAngle": 1, "ContrastBolusVolume": 1}
# What a name may say and what its sidecar may then make of it. A name often leaves out contrast or an inversion.
REFINEMENTS = {("t1", "t1c"), ("flair", "t1"), ("flair", "t1c"), ("t2", "flair")}


@dataclass(frozen=True)
class Sidecar:
    sequence: str = UNKNOWN
    # Set if it says that the scan is none of the tasks' sequences.
    unused: str | None = None
    # Alike for the series of one study. Empty if it was anonymised.
    study: str = ""

    def sequence_beside(self, named: str) -> str:
        """Return the sequence of a scan whose name says `named`. Raises where the two cannot both be right."""
        if self.unused:
            raise Refusal(f"Going by its JSON sidecar: {self.unused}")
        if named == UNKNOWN or (named, self.sequence) in REFINEMENTS:
            return self.sequence
        # The tag for the contrast agent is filled in by hand, and often is not.
        if self.sequence in (UNKNOWN, named) or (named, self.sequence) == ("t1c", "t1"):
            return named
        raise Refusal(f"Its name says {titles([named])}, but its JSON sidecar {titles([self.sequence])}. Correct one.")


def sidecar_path(scan: Path) -> Path:
    return scan.with_name(f"{split_name(scan.name)[0]}.json")


def sidecar_of(scan: Path, listing: Listing) -> Sidecar:
    """Read a scan's sidecar, or return an empty one if it has none."""
    stamp = listing.get(path := sidecar_path(scan))
    return _read(path, stamp) if stamp and stamp[0] <= MOST_BYTES else Sidecar()


@lru_cache(maxsize=1 << 16)
def _read(path: Path, _stamp: Stamp) -> Sidecar:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return Sidecar(unused=f"{path.name} is not valid JSON. Mend or remove it.")
    if not isinstance(fields, dict) or not fields.keys() & {*TEXTS, *NUMBERS}:
        return Sidecar()
    from vessel_tumor.imaging.dicom.sequences import NOT_STATED, identify

    # An agent says nothing until the weighting is known, which may be only in the file's name.
    sequence, unused = identify(_header({"SeriesDescription": path.stem} | fields))
    study = str(fields.get("StudyInstanceUID") or fields.get("PatientID") or "")
    is_silent = unused == NOT_STATED or ("SeriesDescription" not in fields and not fields.keys() & NUMBERS.keys())
    return Sidecar(sequence, None if is_silent else unused, study)


def _header(fields: dict[str, Any]) -> Any:
    """Return the DICOM header that a sidecar's fields came from."""
    from pydicom import DataElement, Dataset, config
    from pydicom.datadict import dictionary_VR

    values: dict[str, Any] = {name: fields[name] for name in TEXTS if isinstance(fields.get(name), str)}
    if "Modality" in values:
        values["Modality"] = values["Modality"].upper().replace("MRI", "MR")
    if isinstance(kinds := fields.get("ImageType"), list):
        values["ImageType"] = list(map(str, kinds))
    for name, scale in NUMBERS.items():
        # Some tools write numbers as text.
        with suppress(ValueError):
            values[name] = float(str(fields.get(name))) * scale
    header = Dataset()
    for name, value in values.items():
        header.add(DataElement(name, dictionary_VR(name), value, validation_mode=config.IGNORE))
    return header
