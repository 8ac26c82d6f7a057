"""A result, as a Python caller holds it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import SUPPORTED
from vessel_tumor.inference.notices import Notice
from vessel_tumor.reporting.findings import Findings
from vessel_tumor.reporting.outputs import is_mask, mask_notes
from vessel_tumor.reporting.probabilities import recipe_of, region_probabilities
from vessel_tumor.reporting.python_api.images import PathName, image_of
from vessel_tumor.reporting.segment_files import outputs_named, require_writable, write_files
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION

Image = TypeVar("Image")


class Result(Generic[Image]):
    """One case's mask and measures. Its images are SimpleITK's if the source's were, and otherwise nibabel's."""

    def __init__(self, findings: Findings, *, itk: bool) -> None:
        self._findings, self._itk = findings, itk

    def __repr__(self) -> str:
        return f"Result({self._findings.view.case.id!r}, volumes_ml={self.volumes_ml})"

    @cached_property
    def mask(self) -> Image:
        """The classes, as 8-bit values on the scan's own grid. Its header names them, and who made it."""
        label = self._findings.result.label
        return image_of(label.volume, mask_notes(label), itk=self._itk)

    @property
    def labels(self) -> dict[str, int]:
        """The value in `mask` of each class that was assessed."""
        return dict(self._findings.result.label.notes["labels"])

    @cached_property
    def probabilities(self) -> dict[str, Image]:
        """For each region that was assessed, an image from 0 to 1 that is over 0.5 just where `mask` has the region."""
        found = region_probabilities(self._findings.result, recipe_of(self._findings))
        return {name: image_of(volume, itk=self._itk) for name, volume in found.items()}

    @property
    def volumes_ml(self) -> dict[str, float | None]:
        """The volume of each class and region that was assessed. None if the scan states no voxel size."""
        return self.summary["volumes_ml"]

    @property
    def notices(self) -> list[Notice]:
        """Reasons to check the mask, each with a `kind` and a `text`."""
        return self.summary["notices"]

    @property
    def summary(self) -> dict[str, Any]:
        """The measures and notes, as in the command's line of JSON."""
        return self._findings.summary

    def save(self, path: PathName, also: str | Sequence[str] = ()) -> list[Path]:
        """Write the mask in the format that `path` names, with the outputs in `also` beside it. Return the files.

        One that this result cannot have, such as the surface of an empty region, is left out.
        """
        path, findings = Path(path), self._findings
        if not is_mask(path):
            raise Refusal(f"A mask is saved as a DICOM SEG ({SEG_EXTENSION}), {SUPPORTED}.")
        extras = outputs_named(findings.task, (also if isinstance(also, str) else ",".join(also)) or "none")
        require_writable(path, findings.view)
        return [Path(file) for file in write_files(path, findings, extras)["files"]]
