"""Measuring a person's label, and comparing visits, from Python."""

import datetime
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import nibabel as nib
import SimpleITK as sitk
from nibabel.filebasedimages import FileBasedImage

from vessel_tumor.reporting.drawn_labels import LabelChoice, label_findings, studies_round
from vessel_tumor.reporting.follow_up.comparison import REPEATS, Comparison, compare_visits, require_comparable
from vessel_tumor.reporting.follow_up.differences import Difference
from vessel_tumor.reporting.follow_up.files import Use, VisitReader, write_comparison
from vessel_tumor.reporting.python_api.images import PathName, Source, as_files, is_itk, write_image
from vessel_tumor.reporting.python_api.result import Result
from vessel_tumor.reporting.segment_files import only_view
from vessel_tumor.store.locations import Location, location_of
from vessel_tumor.store.models.versions import SHIPPED_STARTERS
from vessel_tumor.store.workspace import workspace_near


class Options(TypedDict, total=False):
    """The keywords of `measure`, for its overloads."""

    label: PathName | FileBasedImage | sitk.Image | None
    label_names: Sequence[str]
    drawn_by: str
    studies: PathName | None
    models_from: PathName | None
    workspace: PathName | None
    sequences: str | None
    series: str


class Changes:
    """What changed between a patient's visits."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    def __repr__(self) -> str:
        return f"Changes({self._comparison.region!r}, {[lesion['status'] for lesion in self.lesions]})"

    @cached_property
    def summary(self) -> dict[str, Any]:
        """All of the command's line of JSON but its `files`."""
        return self._comparison.summary()

    @property
    def lesions(self) -> list[dict[str, Any]]:
        """The region's lesions, the largest first, each with a `status`, a `volume_ml` and a `product_mm2`."""
        return self.summary["lesions"]

    @property
    def warnings(self) -> list[Difference]:
        """How the visits differ besides their lesions, each with a `kind` and a `text`."""
        return self._comparison.warnings

    def save(self, folder: PathName) -> list[Path]:
        """Write the report, the pictures and the JSON into a folder. Return the files."""
        return [Path(file) for file in write_comparison(Path(folder), self._comparison)["files"]]


@overload
def measure(
    source: PathName | FileBasedImage | Mapping[str, PathName | FileBasedImage],
    model: str = ...,
    **options: Unpack[Options],
) -> Result[nib.Nifti1Image]: ...
@overload
def measure(
    source: sitk.Image | Mapping[str, sitk.Image], model: str = ..., **options: Unpack[Options]
) -> Result[sitk.Image]: ...
def measure(
    source: Source,
    model: str = "tumor",
    *,
    label: PathName | FileBasedImage | sitk.Image | None = None,
    label_names: Sequence[str] = (),
    drawn_by: str = "",
    studies: PathName | None = None,
    models_from: PathName | None = None,
    workspace: PathName | None = None,
    sequences: str | None = None,
    series: str = "",
) -> Result[Any]:
    """Measure a person's label of one case: the one that counts, or else `label`. `source` is as for `segment`.

    The keywords are the options of `vessel-tumor measure`. An input that cannot be used raises `Refusal`.
    """
    state = _path(workspace)
    with tempfile.TemporaryDirectory() as scans, tempfile.TemporaryDirectory() as apart:
        with workspace_near(_models_place(models_from or studies, source, scans), state, None) as models:
            task = models.tasks.named(model)
        path = as_files(source, task, sequences, Path(scans))
        if label is not None and not isinstance(label, str | os.PathLike):
            write_image(label, Path(apart), "label")
            label = next(Path(apart).iterdir())
        with studies_round(path, _path(studies), None if models_from else state) as found:
            view = only_view(task, path, found, sequences, series)
            findings = label_findings(found, view, LabelChoice(_path(label), _listed(label_names), drawn_by))
    return Result(findings, itk=is_itk(source))


def compare(
    before: Source,
    after: Source | None = None,
    *later: Source,
    model: str = "tumor",
    region: str | None = None,
    use: Use = "auto",
    dates: Sequence[str | datetime.date] = (),
    series: Sequence[str] = (),
    label_names: Sequence[str] = (),
    repeats: int = REPEATS,
    version: str = "served",
    studies: PathName | None = None,
    models_from: PathName | None = None,
    workspace: PathName | None = None,
    device: str = "auto",
    sequences: str | None = None,
) -> Changes:
    """Compare one patient's visits, the earliest first. Each is a source as for `segment`.

    A lone source is an export of the patient's DICOM studies. The keywords are the options of `vessel-tumor compare`.
    An input that cannot be used raises `Refusal`.
    """
    sources, state = [one for one in (before, after, *later) if one is not None], _path(workspace)
    with ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in sources]
        place = _models_place(models_from or studies, before, folders[0])
        models = stack.enter_context(workspace_near(place, state, SHIPPED_STARTERS))
        task = models.tasks.named(model)
        require_comparable(task, max(2, len(sources)), region, repeats)
        reader = VisitReader(
            task,
            lambda: models.versions.get(task, version),
            use,
            device,
            sequences,
            _listed(label_names),
            _path(studies),
            None if models_from else state,
        )
        paths = [as_files(one, task, sequences, Path(folder)) for one, folder in zip(sources, folders, strict=True)]
        visits = [*reader.read_all(paths, dates, series)]
        return Changes(compare_visits(visits, region, repeats, device))


def _listed(names: Sequence[str]) -> Sequence[str]:
    """Return class names as a list. A string is a sequence too, but of letters."""
    return names.split(",") if isinstance(names, str) else names


def _path(name: PathName | None) -> Path | None:
    return Path(name) if name else None


def _models_place(stated: PathName | None, source: Source, empty: str) -> Location:
    """Return where to look for tasks and versions: as stated, else round the source, else nowhere."""
    return location_of(os.fspath(stated or (source if isinstance(source, str | os.PathLike) else empty)))
