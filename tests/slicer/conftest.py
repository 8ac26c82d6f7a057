import itertools
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pytest

import slicer_core
from harness import PlainServer, voxels_of
from support import save, tilted
from vessel_tumor.admin.demo import tumor_phantom, vessel_phantom
from vessel_tumor.cli import main

SHAPE, SEED = (44, 48, 40), 5
LEFT_HANDED = np.array([[0, -1], [1, 1], [2, 1]])
_numbers = itertools.count(1)


class Scan(NamedTuple):
    """A case of the server, with its true label as the files hold it."""

    id: str
    truth: nib.Nifti1Image

    def as_in(self, slicer, voxels=None):
        """The truth, or other voxels of the files' grid, in Slicer's order. It may have reversed the slices."""
        voxels = np.asarray(self.truth.dataobj) if voxels is None else voxels
        steps = np.linalg.inv(self.truth.affine) @ slicer.affine()
        assert np.allclose(np.abs(steps[:3, :3]), np.eye(3), atol=1e-4)
        return np.flip(voxels, tuple(np.flatnonzero(np.diag(steps) < 0)))


class Studies:
    def __init__(self, server):
        self.server = server

    def add(self, task, *, left_handed=True, oblique=True):
        number = next(_numbers)
        if task == "tumor":
            sequences, label = tumor_phantom(SEED, SHAPE)
            name, files = f"p{number}", {f"p{number}_{key}": volume for key, volume in sequences.items()}
        else:
            scan, label = vessel_phantom(SEED, SHAPE)
            name, files = f"angio{number}_tof", {f"angio{number}_tof": scan}
        affine = tilted(label.grid.affine) if oblique else label.grid.affine
        turn = LEFT_HANDED if left_handed else None
        # One anatomy, so that no test depends on those before it, but never the same scan.
        for stem, volume in files.items():
            save(
                self.server.studies / f"{stem}.nii.gz",
                volume.voxels + number * (volume.voxels > 0).astype(np.int16),
                affine,
                turn,
            )
        truth = nib.Nifti1Image(label.voxels, affine)
        return Scan(name, truth.as_reoriented(turn) if left_handed else truth)

    def stored(self, slicer, scan, tag="final"):
        """The label's file, in Slicer's order."""
        path = self.server.studies / f"labels/{tag}/{scan.id}.nii.gz"
        assert np.allclose(nib.load(path).affine, scan.truth.affine, atol=1e-3)
        return scan.as_in(slicer, voxels_of(path))

    def draft(self, slicer, scan, task):
        """The model's mask of the case's own files, in Slicer's order."""
        voxels = voxels_of(self.server.client.infer(task, scan.id, {})[0])
        assert voxels.any()
        return scan.as_in(slicer, voxels)

    def record(self, scan, tag="final", token=""):
        return self.server.request("GET", "/datastore/label/info", token, params={"label": scan.id, "tag": tag}).json()


@pytest.fixture(scope="session")
def core(tmp_path_factory):
    if not slicer_core.PYTHON.exists():
        pytest.skip("Slicer's core is absent; `make .venv-slicer/installed` installs it")
    folder = tmp_path_factory.mktemp("slicer")
    assert main(["slicer-module", str(folder / "module")]) == 0
    running = slicer_core.Slicer(folder, folder / "module")
    yield running
    running.close()


@pytest.fixture(scope="session")
def team(core, tmp_path_factory):
    """A server with more angiograms than gliomas."""
    folder = tmp_path_factory.mktemp("team")
    for number in range(30):
        save(folder / "studies" / f"other{number}_tof.nii.gz")
    with PlainServer(folder / "studies", folder / "client", auto_train="off", draft_ahead="off") as server:
        yield Studies(server)
