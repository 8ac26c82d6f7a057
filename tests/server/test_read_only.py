"""Studies on a read-only mount, in a mount namespace of the test's own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import PlainServer, voxels_of
from support import AFFINE, classes, noise, save, save_patient


def mounted_read_only(folder, *command):
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder), *map(str, command)]


def test_labels_and_uploads_go_to_the_workspace_and_into_its_backup(studies, tmp_path):
    def command(*arguments):
        program = Path(sys.executable).with_name("vessel-tumor")
        return subprocess.run(
            mounted_read_only(studies, program, *arguments), capture_output=True, text=True, check=False
        )

    def label_of(case):
        (tmp_path / "got.nii.gz").write_bytes(server.request("GET", "/datastore/label", params={"label": case}).content)
        return voxels_of(tmp_path / "got.nii.gz")

    def serving(workspace):
        one = PlainServer(studies, tmp_path / "client", workspace=str(workspace), auto_train="off", draft_ahead="off")
        one.command = mounted_read_only(studies, *one.command)
        return one

    if subprocess.run(mounted_read_only(studies, "true"), check=False).returncode:
        pytest.skip("this machine allows no mount namespace")
    for seed, name in enumerate(("p1", "p2")):
        save_patient(studies, f"{name}_", seed=seed)
        save(studies / f"labels/final/{name}.nrrd", classes(seed))
    assert "--workspace" in command("serve", studies).stderr
    with serving(tmp_path / "workspace") as server:
        server.submit_like_slicer("p2", {"edema": classes(5) > 0}, AFFINE)
        for seed, name in enumerate(("angio", "gone")):
            server.client.upload_image(str(save(tmp_path / "x.nii.gz", noise(90 + seed))), name)
            server.submit_like_slicer(name, {"vessel": classes(6) > 0}, AFFINE)
    here = ("--workspace", tmp_path / "workspace")
    for arguments in (("delete", studies, "gone", "--yes"), ("backup", studies, "--output", tmp_path / "backup.zip")):
        assert (done := command(*arguments, *here)).returncode == 0, done.stderr
    assert not list((tmp_path / "workspace").glob("**/gone*"))
    restored = command("restore", studies, tmp_path / "backup.zip", "--workspace", tmp_path / "restored")
    assert restored.returncode == 0, restored.stderr
    with serving(tmp_path / "restored") as server:
        assert server.client.info()["datastore"]["completed"] == 3
        assert np.array_equal(label_of("p1"), classes(0))
        assert np.array_equal(label_of("p2"), 2 * (classes(5) > 0))
        assert np.array_equal(label_of("angio"), classes(6) > 0)
