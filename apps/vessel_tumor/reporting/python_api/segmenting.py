"""Segmenting one case from Python."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import nibabel as nib
import SimpleITK as sitk
from nibabel.filebasedimages import FileBasedImage

from vessel_tumor.reporting.drawn_labels import ids_with_labels
from vessel_tumor.reporting.python_api.images import PathName, Source, as_files, is_itk
from vessel_tumor.reporting.python_api.result import Result
from vessel_tumor.reporting.segment_files import on_sequence, only_view, segment_case
from vessel_tumor.store.locations import location_of
from vessel_tumor.store.models.versions import SHIPPED_STARTERS
from vessel_tumor.store.workspace import workspace_near


class Options(TypedDict, total=False):
    """The keywords of `segment`, for its overloads."""

    version: str
    models_from: PathName | None
    workspace: PathName | None
    device: str
    sequences: str | None
    sequence: str
    series: str


@overload
def segment(
    source: PathName | FileBasedImage | Mapping[str, PathName | FileBasedImage],
    model: str = ...,
    **options: Unpack[Options],
) -> Result[nib.Nifti1Image]: ...
@overload
def segment(
    source: sitk.Image | Mapping[str, sitk.Image], model: str = ..., **options: Unpack[Options]
) -> Result[sitk.Image]: ...
def segment(
    source: Source,
    model: str = "tumor",
    *,
    version: str = "served",
    models_from: PathName | None = None,
    workspace: PathName | None = None,
    device: str = "auto",
    sequences: str | None = None,
    sequence: str = "",
    series: str = "",
) -> Result[Any]:
    """Segment one case: a file, a folder, a zip, an image, or a mapping from sequences to files or images.

    The keywords are the options of `vessel-tumor segment`. An input that cannot be used raises `Refusal`.
    """
    state = Path(workspace) if workspace else None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        near = Path(source) if isinstance(source, str | os.PathLike) else folder
        trained = location_of(os.fspath(models_from)) if models_from else near
        with workspace_near(trained, state, SHIPPED_STARTERS) as models:
            task = models.tasks.named(model)
            chosen = models.versions.get(task, version)
        path = as_files(source, task, sequences, folder)
        with workspace_near(path, None if models_from else state, None) as caches:
            (view,) = on_sequence([only_view(task, path, caches, sequences, series)], sequence)
            has_label = bool(ids_with_labels(path, [view.case]))
            return Result(segment_case(task, view, chosen, device, caches, has_label=has_label), itk=is_itk(source))
