"""What a set of DICOM files holds. Nothing here names a patient, and importing it needs no DICOM library."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from vessel_tumor.imaging.geometry import Grid


@dataclass(frozen=True, order=True)
class DicomFile:
    path: Path
    # Its name within `path`, if that is a zip.
    member: str = ""


@dataclass(frozen=True)
class Frame:
    file: DicomFile
    instance_uid: str
    # Counts from 0 within a multi-frame file.
    index: int
    # Other images in its place that seem to have its values. Reading the series makes sure.
    copies: tuple["Frame", ...] = ()


@dataclass(frozen=True, eq=False)
class Series:
    uid: str
    study_uid: str
    number: int | None
    description: str
    # A task's sequence, or UNKNOWN.
    sequence: str
    # Why it has no sequence, as a sentence.
    unused: str | None
    # Columns, rows, then slices ascending along their normal, as OHIF holds them. None if the frames make no volume.
    grid: Grid | None
    # One for each of the grid's slices; None where a slice is missing.
    frames: tuple[Frame | None, ...]
    # Says which slices are missing, as a sentence.
    incomplete: str | None
    # Whether it was reformatted or computed from another series.
    derived: bool
    # Every file of it, used or not.
    files: tuple[DicomFile, ...]

    # Its frame of reference.
    reference_uid: str = ""
    # How many slices its counts or numbering imply, where that is all that makes it incomplete; else 0.
    implied_slices: int = 0
    # The stored series that it was joined from, lowest first. Its own UID is then one that no file holds.
    slabs: tuple["Series", ...] = ()

    @property
    def short_name(self) -> str:
        """Return its number, or its slabs' as `5+6+7`. A UID stands in for a missing number."""
        return "+".join(one.uid if one.number is None else str(one.number) for one in self.slabs or [self])

    def __str__(self) -> str:
        return f"series {self.short_name} ({self.description or 'no description'})"


@dataclass(frozen=True)
class Seg:
    """A segmentation object."""

    file: DicomFile
    uid: str
    study_uid: str
    # The series it was drawn on; empty if it does not say.
    source_uid: str
    # With a time zone. None if it states no date.
    made_at: datetime | None
    # Whether it says that a model made it.
    by_model: bool
    # Whether that model is this app's, but the file is not as the app wrote it. A person may have corrected it.
    resaved_draft: bool = False
    # Those of the draft that it began as. Empty if it does not carry them, None if it is no draft of this app's.
    draft_digests: str | None = None
    # The other series that it names, and some of the images.
    further_source_uids: tuple[str, ...] = ()
    source_images: tuple[str, ...] = ()
    reference_uid: str = ""
    # For some frames, in RAS: the first pixel, the next along the row, the next down the column, and the pixel
    # diagonally beyond the last.
    landmarks: tuple[tuple[float, ...], ...] = ()
    # The stated distance between its slices, or 0.
    step_mm: float = 0

    @property
    def may_be_label(self) -> bool:
        return not self.by_model or self.resaved_draft
