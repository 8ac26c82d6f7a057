"""What a clinician is told of one mask: its measures, and the scan to see it on."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from vessel_tumor.errors import Conflict
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.masks import crop_to_mask
from vessel_tumor.imaging.morphometry.centrelines import centreline_mm
from vessel_tumor.imaging.morphometry.lesions import largest_lesions
from vessel_tumor.imaging.names import title_of, titles
from vessel_tumor.imaging.pictures import grey_levels
from vessel_tumor.inference.segment import Segmentation
from vessel_tumor.preprocessing.aligned import Aligned
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.reporting.wording import plain_words
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.models.versions import Version
from vessel_tumor.tasks import Task

RESEARCH_ONLY = "Research software, not a medical device. Do not use it for diagnosis or treatment."
MOST_LESIONS = 3
# A row's name and value.
Row = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class DrawnLabel(Segmentation):
    """A person's label in the place of a model's mask."""

    # Empty if it is not known.
    author: str
    file: Path

    def summary(self) -> dict[str, Any]:
        """Return what is told of a mask, with the person in the model's place."""
        summary = super().summary()
        # A part alone, such as enhancing tumour, does not give the volume of a region round it.
        undrawn = self.label.unknown - self.label.task.added
        regions = self.label.task.regions
        volumes = {name: ml for name, ml in summary["volumes_ml"].items() if not undrawn & {*regions.get(name, ())}}
        drawn_by = {"name": self.author or None, "file": self.file.name}
        return summary | {"model_version": None, "uncertainty": None, "volumes_ml": volumes, "drawn_by": drawn_by}


@dataclass(frozen=True, eq=False)
class Findings:
    """A result with the aligned scans that it was made from. Every output file is written from one."""

    view: View
    result: Segmentation
    aligned: Aligned

    @classmethod
    def of(cls, view: View, version: Version, result: Segmentation, alignments: Path | None) -> "Findings":
        """Return a model's findings. The scans are read and aligned only for a result that has waited in a cache."""
        if result.aligned:
            return cls(view, result, result.aligned)
        task, volumes = result.label.task, view.case.read()
        if volumes[view.sequence].digest() != result.label.notes["scan"][1]:
            raise Conflict(f"The files of {view.case.id} changed while it was segmented. Try again.")
        return cls(view, result, align(task, volumes, alignments, version.card.own_task))

    @property
    def task(self) -> Task:
        return self.result.label.task

    @property
    def origin(self) -> str:
        """Whose mask it is, in a few words."""
        if isinstance(self.result, DrawnLabel):
            return f"label drawn by {self.result.author or 'a person'}"
        return f"mask by the {self.task.name} model, version {self.result.model_version}"

    @property
    def remarks(self) -> list[str]:
        """How the mask came about, as sentences."""
        notes = [plain_words(note, [self.task]) for note in self.result.notes]
        if isinstance(self.result, DrawnLabel):
            return notes
        return [f"Made by a model from {titles(list(self.result.inputs))}, and checked by nobody.", *notes]

    @cached_property
    def mask(self) -> Volume:
        """The mask, with canonical axes."""
        return self.result.label.volume.canonical()

    @cached_property
    def _marked(self) -> Volume:
        own = self.result.label.volume
        return crop_to_mask(own).canonical() if own.voxels.any() else self.mask

    def region(self, name: str) -> Volume:
        """Return a region's mask, within the box round all that is marked."""
        return Volume(np.isin(np.arange(256), self.task.values_of(name))[self._marked.voxels], self._marked.grid)

    def levels(self, sequence: str) -> np.ndarray:
        """Return one of `aligned`'s sequences as 8-bit grey, on the mask's voxels."""
        return grey_levels(self.aligned.shown(sequence, self.view.sequence).voxels)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The result's summary, with its lesions or the length of its vessels.

        A class that was not assessed is left out. Without a voxel size, each measure is None.
        """
        summary = self.result.summary()
        measured = self.mask.grid.measured
        regions = [name for name in self.task.regions if name in summary["volumes_ml"]]
        if self.task.measures == "centrelines":
            marked = Volume(self._marked.voxels > 0, self._marked.grid)
            summary["length_mm"] = round_measure(centreline_mm(marked)) if measured else None
        else:
            summary["lesions"] = {name: self._lesions(name) if measured else None for name in regions}
        return summary

    def _lesions(self, region: str) -> dict[str, Any]:
        count, largest = largest_lesions(self.region(region), MOST_LESIONS)
        sizes = [{name: round_measure(value) for name, value in asdict(lesion).items()} for lesion in largest]
        return {"count": count, "largest": sizes}

    def legend(self) -> dict[str, str]:
        """Return each class that the mask may hold, with its colour."""
        names = self.result.label.notes["labels"]
        return {title_of(name): self.task.colours[name] for name in names}

    def tables(self) -> dict[str, list[Row]]:
        """Return the measures in words, alike on the page and in the report."""
        if not self.mask.grid.measured:
            return {"Measures": [("None", "the file states no voxel size")]}
        volumes = self.summary["volumes_ml"]
        rows = [
            (title_of(name), f"{format_measure(volumes[name])} ml" if name in volumes else "not assessed")
            for name in dict.fromkeys((*self.task.regions, *self.task.labels))
        ]
        if self.task.measures == "centrelines":
            return {"Volume": rows, "Length": [("Centre lines", f"{format_measure(self.summary['length_mm'])} mm")]}
        return {"Volumes": rows, "Largest diameters": list(self._diameters())}

    def _diameters(self) -> Iterator[Row]:
        parents = dict(zip(self.task.regions, self.task.parents, strict=True))
        for name, lesions in self.summary["lesions"].items():
            is_inner = parents[name] is not None
            if not lesions["count"]:
                yield title_of(name), "none marked"
            # An inner region is often in many fragments.
            listed = lesions["largest"][:1] if is_inner else lesions["largest"]
            for number, one in enumerate(listed, 1):
                rank = "largest" if is_inner else number
                which = f", {rank} of {lesions['count']}" if lesions["count"] > 1 else ""
                longest, axial, across = (
                    format_measure(one[f"{kind}_mm"]) for kind in ("longest", "axial", "perpendicular")
                )
                yield title_of(name) + which, f"{longest} mm in 3D, axial {axial} by {across} mm"


def round_measure(value: float) -> float:
    """Round to four significant digits."""
    return float(f"{value:.4g}")


def format_measure(value: float) -> str:
    """Write a size with as many digits as a reader can use."""
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2g}"
