"""Small steps that the tests of data in and out share."""

import io
import json
import zipfile
from hashlib import sha256

from support import save
from vessel_tumor.annotation.submit import submit_label
from vessel_tumor.imaging.geometry import Volume, resampled

SMALL = {"shape": (16, 18, 12)}


def submit(workspace, name, label, tag="final", voxels=None, **info):
    with workspace.temporary_folder() as folder:
        file = save(folder / "label.nii.gz", label.voxels if voxels is None else voxels, label.grid.affine)
        return submit_label(workspace, workspace.studies.view(name), file, tag, info)


def judge(workspace, name, status, tag="final"):
    workspace.labels.update_info(workspace.studies.view(name).case, tag, {"segmentationMeta": {"status": status}})


def counted(workspace, name, grid):
    """The voxels of the label that counts, on this grid."""
    case = workspace.studies.view(name).case
    label = workspace.labels.read(case, workspace.reviews.counted([case])[case.id].tag)
    return resampled(Volume(label.volume.voxels, label.volume.grid), grid, labels=True).voxels


def contents(folder, without=".vessel_tumor"):
    files = (path for path in folder.rglob("*") if path.is_file() and without not in path.relative_to(folder).parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def repacked(path, changes, *, listed=True):
    """A copy with other members, by name or ZipInfo. With `listed`, its checksums are right."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | changes
    manifest = json.loads(members.pop("manifest.json"))
    for name, content in changes.items() if listed else ():
        manifest["files"][getattr(name, "filename", name)] = {"sha256": sha256(content).hexdigest(), "modified_ns": 0}
    with zipfile.ZipFile(copy := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    (target := path.with_name("repacked.zip")).write_bytes(copy.getvalue())
    return target
