"""Images in memory. They pass through files, so they get the same checks and geometry as any other scan."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from nibabel.filebasedimages import FileBasedImage
from nibabel.spatialimages import SpatialImage

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.formats import require_extension, write_volume
from vessel_tumor.imaging.formats.header import NOTES_KEY, Notes
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.names import UNKNOWN
from vessel_tumor.inference import inputs
from vessel_tumor.tasks import Task

PathName: TypeAlias = str | os.PathLike[str]
# `nibabel.load` is typed as giving any file-based image.
Source: TypeAlias = PathName | FileBasedImage | sitk.Image | Mapping[str, PathName | FileBasedImage | sitk.Image]
# The id of a case that came from memory.
CASE = "scan"


def is_itk(source: Source) -> bool:
    """Return whether a source is made of SimpleITK images only."""
    parts = source.values() if isinstance(source, Mapping) else [source]
    return all(isinstance(part, sitk.Image) for part in parts)


def as_files(source: Source, task: Task, sequences: str | None, folder: Path) -> Path:
    """Return the path of a source. What has none is written into `folder`, as one case."""
    if isinstance(source, str | os.PathLike):
        return Path(source)
    if not isinstance(source, Mapping):
        write_image(source, folder, CASE)
        if len(task.sequences) > 1 and not sequences:
            raise Refusal(
                f"An image does not say which sequence it is. Give a mapping from {', '.join(task.sequences)} to "
                "images, or name the image's channels in `sequences`."
            )
        return folder
    if sequences:
        raise Refusal("A mapping names its own sequences, so it takes no `sequences`.")
    spellings, seen = inputs.assignment_for(task).spellings, set()
    for key, image in source.items():
        (name,) = inputs.stated_order([key], spellings) or (UNKNOWN,)
        if name not in task.sequences:
            raise Refusal(f"The {task.name} model has no sequence {key!r}. It takes: {', '.join(task.sequences)}.")
        if name in seen:
            raise Refusal(f"The mapping gives {name} twice.")
        seen.add(name)
        write_image(image, folder, f"{CASE}_{name}")
    return folder


def write_image(image: object, folder: Path, stem: str) -> None:
    """Put an image, or a link to its file, into a folder under that name."""
    if isinstance(image, str | os.PathLike):
        path = Path(image)
        if not path.exists():
            raise NotFound(f"{path} does not exist.")
        (folder / f"{stem}{require_extension(path.name)}").symlink_to(path.resolve())
    elif isinstance(image, SpatialImage):
        # Stored as they are in memory: the header's type could round them.
        voxels = np.asanyarray(image.dataobj)
        voxels = voxels.astype(np.float32) if voxels.dtype in (bool, np.float16) else voxels
        nib.Nifti1Image(voxels, image.affine, image.header, dtype=voxels.dtype).to_filename(folder / f"{stem}.nii")
    elif isinstance(image, sitk.Image):
        # ITK would copy these into the header, where one could pass for a field of the format.
        bare = sitk.Image(image)
        for key in bare.GetMetaDataKeys():
            bare.EraseMetaData(key)
        if image.HasMetaDataKey(NOTES_KEY):
            bare.SetMetaData(NOTES_KEY, image.GetMetaData(NOTES_KEY))
        sitk.WriteImage(bare, str(folder / f"{stem}.mha"))
    else:
        raise TypeError(
            f"A scan is a path, a nibabel image or a SimpleITK image, not {type(image).__name__}. "
            "An array needs its geometry: nibabel.Nifti1Image(array, affine)."
        )


def image_of(volume: Volume, notes: Notes | None = None, *, itk: bool) -> Any:
    """Return a volume as a SimpleITK image or else a nibabel one, with the header that its file would have."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "volume.mha" if itk else "volume.nii")
        write_volume(path, volume, notes, compress=False)
        return sitk.ReadImage(str(path)) if itk else nib.Nifti1Image.from_bytes(path.read_bytes())
