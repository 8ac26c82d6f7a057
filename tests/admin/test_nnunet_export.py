"""nnU-Net's own check runs in benchmarks/nnunet_export.py, since it needs another environment."""

import json

import nibabel as nib
import numpy as np
import pytest
import tifffile

from data_support import SMALL, counted, judge, submit
from support import AFFINE, ORIENTATIONS, SEQUENCES, SHAPE, classes, noise, save, save_patient, save_vessels, tilted
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import read_example

GRID = Grid(SHAPE, AFFINE)


@pytest.fixture
def export(run, studies, tmp_path):
    def command(model, *options):
        output = tmp_path / f"Dataset00{len(list(tmp_path.glob('Dataset*')))}_Brain"
        run("export", studies, "--model", model, "--output", output, *options)
        return output, *(json.loads((output / name).read_bytes()) for name in ("dataset.json", "export.json"))

    return command


def test_any_names_and_axes_open_again_with_the_same_voxels(studies, export):
    random = np.random.default_rng(0)
    names = ["Müller 1", "Muller_1", "患者", "1.2.840.5", "a_0000", "CT study 4", "p5 seg", "p-6", "p_6"]
    grids = [Grid(SHAPE, tilted(AFFINE, random.uniform(-30, 30, 3))) for _ in names]
    for seed, (name, grid) in enumerate(zip(names, grids, strict=True)):
        volumes = {sequence: noise(10 * seed + index) for index, sequence in enumerate(SEQUENCES)}
        for part, voxels in (volumes | {"seg": classes(seed)}).items():
            save(studies / name / f"{part}.nii.gz", voxels, grid.affine, ORIENTATIONS[random.integers(48)])
    output, description, record = export("tumor")
    assert description["labels"] == {
        "background": 0,
        "whole_tumor": [1, 2, 3],
        "tumor_core": [1, 3],
        "enhancing_tumor": [3],
    }
    assert (description["regions_class_order"], description["numTraining"]) == ([2, 1, 3], len(names))
    assert output.stat().st_mode & 0o077 == 0
    again = Workspace(output)
    for seed, (name, grid) in enumerate(zip(names, grids, strict=True)):
        exported = record["names"][name]
        assert exported.isascii() and not {*". "} & {*exported}
        files = [*output.glob(f"imagesTr/{exported}_000?.nii.gz"), output / "labelsTr" / f"{exported}.nii.gz"]
        assert len(files) == 5 and len({(one.shape, one.affine.tobytes()) for one in map(nib.load, files)}) == 1
        assert np.array_equal(counted(again, exported, grid), classes(seed))
        for sequence, volume in again.studies.view(exported).case.read().items():
            assert np.array_equal(
                resampled(volume, grid, labels=False).voxels, noise(10 * seed + SEQUENCES.index(sequence))
            )


def test_only_what_counts_is_exported_and_the_rest_is_named(workspace, studies, export):
    for seed in range(1, 8):
        save_patient(studies, f"p{seed}_", ("flair", "t1c") if seed == 5 else SEQUENCES, seed=1 if seed == 7 else seed)
    for seed in (1, 2, 5, 7):
        submit(workspace, f"p{seed}", Volume(classes(seed), GRID))
    submit(workspace, "p1", Volume(classes(9), GRID), "version_1")
    judge(workspace, "p1", "approved", "version_1")
    judge(workspace, "p2", "flagged")
    submit(workspace, "p3", Volume(classes(3), GRID), checked_slices=[2, 5])
    submit(workspace, "p4", Volume((classes(4) > 0).astype(np.uint8), GRID), label_info=[{"name": "whole_tumor"}])
    save(studies / "labels/original/p6.nii.gz", classes(6))

    output, description, record = export("tumor")
    assert (list(record["names"]), record["partial"], description["labels"]["ignore"]) == (["p1", "p3"], ["p3"], 4)
    reasons = {"p2": "flagged", "p4": "outline", "p5": "lacks T2, T1", "p7": "same scan as p1"}
    assert record["left_out"].keys() == reasons.keys()
    assert all(reason in record["left_out"][name] for name, reason in reasons.items())
    raw = np.asanyarray(nib.load(output / "labelsTr/p3.nii.gz").dataobj)
    assert np.flatnonzero((raw != 4).any(axis=(0, 1))).tolist() == [2, 5] and raw[..., [2, 5]].max() == 3
    again = Workspace(output)
    assert np.array_equal(counted(again, "p1", GRID), classes(9))
    assert again.labels.finished(again.studies.catalog.cases) == {"p1"}
    here, there = (read_example(one, TUMOR, one.studies.view("p3").case) for one in (workspace, again))
    assert np.array_equal(here.checked, there.checked) and np.array_equal(here.label.voxels, there.label.voxels)

    output, description, record = export("tumor", "--sequences", "flair")
    assert description["channel_names"] == {"0": "FLAIR"} and list(record["names"]) == ["p1", "p3", "p4", "p5"]
    assert description["labels"] == {"background": 0, "whole_tumor": 1, "ignore": 2}
    assert np.array_equal(counted(Workspace(output), "p4", GRID), 4 * (classes(4) > 0))


def test_stacks_are_not_mixed_with_angiograms_and_nothing_is_replaced(studies, export, run, tmp_path):
    labels = {name: save_vessels(studies, name, seed, **SMALL) for seed, name in enumerate(("IXI1-MRA", "a2"))}
    tifffile.imwrite(studies / "stack.tif", noise().T.astype(np.uint16))
    tifffile.imwrite(studies / "stack_seg.tif", (classes().T > 0).astype(np.uint8))
    output, _, record = export("vessel")
    assert "no stated size" in record["left_out"]["stack"]
    for name, label in labels.items():
        assert np.array_equal(counted(Workspace(output), name, label.grid), label.voxels)
    stacks = export("vessel", "--cases", "stack")[0]
    assert np.asanyarray(nib.load(stacks / "labelsTr/stack.nii.gz").dataobj).sum() == np.count_nonzero(classes())
    for model, place, reason in (
        ("vessel", output, "not an empty folder"),
        ("vessel", studies / "out", "lies in the studies"),
        ("tumor", tmp_path / "none", "no labelled tumor case"),
    ):
        assert reason in run("export", studies, "--model", model, "--output", place, status=1)
    assert not (tmp_path / "none").exists() and not list(tmp_path.glob(".*"))
