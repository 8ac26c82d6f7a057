"""This app's Slicer module on Slicer's own core, against the real server. Its widgets are stand-ins."""

import ast
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import vessel_tumor
from dicom_writer import write_study
from slicer_core import Refused
from support import save, save_segmentation, tilted
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.tasks import BUILT_IN, TUMOR

NECROSIS, EDEMA, ENHANCING = TUMOR.labels.values()
CORNER = np.s_[3:6, 3:6, 3:6]


@pytest.fixture
def slicer(core, team):
    return core.with_own_module(team.server.url, login=("two", ""))


def test_it_is_written_for_the_python_of_slicer_5_6():
    files = list((Path(vessel_tumor.__file__).parent / "slicer_module").rglob("*.py"))
    assert files
    for file in files:
        ast.parse(file.read_text(), feature_version=(3, 9))


@pytest.mark.parametrize("task", ["tumor", "vessel"])
def test_a_case_opens_with_every_sequence_and_clicks_keep_brush_work(slicer, team, task):
    scan, labels = team.add(task), BUILT_IN[task].labels
    slicer.open_case(scan.id)
    affines = slicer.state().affines
    assert sorted(affines) == sorted(BUILT_IN[task].sequences)
    assert all(np.allclose(affine, slicer.affine(), atol=1e-3) for affine in affines.values())
    draft, name = slicer.classes(labels), list(labels)[-1]
    assert np.array_equal(draft, team.draft(slicer, scan, task))
    slicer.delete_segment(name)
    slicer.add_segment(name)
    slicer.paint(name, draft == labels[name])
    slicer.paint(name, CORNER)
    spot = tuple(np.argwhere(draft)[np.count_nonzero(draft) // 2])
    slicer.click(None, spot)
    assert not slicer.classes(labels)[spot]
    slicer.click(name, spot)
    shown = slicer.classes(labels)
    assert shown[spot] == labels[name] and (shown[CORNER] == labels[name]).all()
    assert sorted(slicer.names()) == sorted(labels)
    slicer.press("Submit whole scan")
    assert np.array_equal(team.stored(slicer, scan), shown) and team.record(scan)["annotator"] == "two"
    nodes = slicer.state().nodes
    assert slicer.open_case(scan.id) == []
    assert slicer.state().nodes == nodes
    assert np.array_equal(slicer.classes(labels), shown)


def test_a_dicom_study_is_labelled_where_it_is_shown(slicer, team):
    scans, truth = tumor_phantom(1, (44, 48, 40))
    affine = tilted(truth.grid.affine) @ np.diag([1, 1.1, -1.3, 1])
    study, _ = write_study(team.server.studies / "export", {name: (one.voxels, affine) for name, one in scans.items()})
    slicer.open_case(str(study))
    assert sorted(slicer.state().affines) == sorted(TUMOR.sequences)
    slicer.paint("edema", CORNER)
    shown = slicer.classes(TUMOR.labels)
    slicer.press("Submit whole scan")
    stored = nib.load(team.server.client.download_label(study, "final"))
    places = np.linalg.inv(stored.affine) @ slicer.affine()
    marked = np.argwhere(shown)
    found = np.asarray(stored.dataobj)[tuple(np.rint(nib.affines.apply_affine(places, marked)).astype(int).T)]
    assert np.array_equal(found, shown[tuple(marked.T)]) and np.count_nonzero(stored.dataobj) == len(marked)


def test_suggested_slices_are_stepped_through_and_only_the_checked_count(slicer, team):
    scan = team.add("tumor")
    slicer.open_case(scan.id)
    with pytest.raises(Refused, match="No slice is marked"):
        slicer.press("Submit checked slices")
    suggested, visited = slicer.state().suggested, []
    slicer.press("Next slice")
    for _ in suggested:
        visited.append(slicer.state().shown_slice)
        slicer.paint("edema", np.s_[3:6, 3:6, visited[-1]])
        slicer.press("Checked")
    assert sorted(visited) == suggested == slicer.state().checked and len(suggested) == 5

    before = slicer.classes(TUMOR.labels)
    slicer.click(None, (4, 4, suggested[0]))
    shown, checked = slicer.classes(TUMOR.labels), slicer.state().checked
    assert checked == [index for index in suggested if np.array_equal(shown[..., index], before[..., index])]
    assert suggested[0] not in checked and "Check these slices again" in slicer.state().messages
    slicer.press("Submit checked slices")
    assert np.array_equal(team.stored(slicer, scan, "partial"), shown)
    assert team.server.client.infer("tumor_slices", f"{scan.id}@right-handed", {})[1]["checked_before"] == checked
    assert len(slicer.state().suggested) == 5 and not {*slicer.state().suggested} & {*checked}


def test_labels_are_imported_by_name_and_in_world_space(slicer, team, tmp_path):
    scan, other = team.add("tumor"), team.add("tumor")
    slicer.open_case(scan.id)
    truth = np.asarray(scan.truth.dataobj)
    named = {"ET": truth == ENHANCING, "oedema": truth == EDEMA}
    slicer.import_label(save_segmentation(tmp_path / "named.seg.nrrd", named, affine=scan.truth.affine))
    assert np.array_equal(slicer.classes(TUMOR.labels), scan.as_in(slicer, truth * (truth != NECROSIS)))
    brats = nib.as_closest_canonical(nib.Nifti1Image(np.where(truth == 3, np.uint8(4), truth), scan.truth.affine))
    nib.save(brats, tmp_path / "brats.nii.gz")
    slicer.import_label(tmp_path / "brats.nii.gz")
    assert np.array_equal(slicer.classes(TUMOR.labels), scan.as_in(slicer))
    for path in (team.server.client.infer("tumor", other.id, {})[0], save(tmp_path / "small.nii.gz")):
        with pytest.raises(Refused, match="belongs to another scan"):
            slicer.import_label(path)
    assert np.array_equal(slicer.classes(TUMOR.labels), scan.as_in(slicer))
    assert "detail" in team.record(scan), "Importing stores nothing."


def test_a_colleagues_draft_of_a_replaced_scan_does_not_stop_an_import(slicer, team, tmp_path):
    scan = team.add("vessel")
    team.server.client.infer("vessel", scan.id, {})
    image = nib.load(path := team.server.studies / f"{scan.id}.nii.gz")
    save(path, np.asarray(image.dataobj) * 2, image.affine)
    slicer.open_case(scan.id)
    nib.save(scan.truth, tmp_path / "truth.nii.gz")
    slicer.import_label(tmp_path / "truth.nii.gz")
    assert np.array_equal(slicer.segment("vessel"), scan.as_in(slicer))


def test_work_is_neither_hidden_nor_dropped_without_a_word(slicer, team):
    scan = team.add("tumor")
    slicer.open_case(scan.id)
    draft = slicer.classes(TUMOR.labels)
    slicer.add_segment("background")
    with pytest.raises(Refused, match="Delete the segment background"):
        slicer.press("Submit whole scan")
    slicer.delete_segment("background")
    slicer.allow_overlap()
    slicer.paint("necrotic_core", draft == ENHANCING)
    with pytest.raises(Refused, match="Segments overlap"):
        slicer.press("Submit whole scan")
    ((kind, question, _),) = slicer.open_case(scan.id)
    assert kind == "question" and "not submitted" in question
    assert not slicer.overlapping()
    slicer.close_scene()
    with pytest.raises(Refused, match="Open a case first"):
        slicer.press("Submit whole scan")
    slicer.open_case(scan.id)
    assert np.array_equal(slicer.classes(TUMOR.labels), draft)


def test_a_case_that_the_model_refuses_opens_with_its_label(slicer, team):
    scan = team.add("tumor")
    for sequence in ("flair", "t2"):
        (team.server.studies / f"{scan.id}_{sequence}.nii.gz").unlink()
    slicer.open_case(scan.id)
    assert "There is no draft. The tumor model needs" in slicer.state().messages
    slicer.paint("edema", CORNER)
    slicer.press("Submit whole scan")
    slicer.open_case(scan.id)
    assert np.array_equal(np.argwhere(slicer.segment("edema")), np.argwhere(np.ones((3, 3, 3))) + 3)


def test_the_drafts_notes_and_notices_are_shown(slicer, team):
    scan = team.add("tumor")
    (team.server.studies / f"{scan.id}_t1c.nii.gz").unlink()
    for path in team.server.studies.glob(f"{scan.id}_*"):
        nib.save(nib.load(path).slicer[:, :, :20], path)
    slicer.open_case(scan.id)
    result = team.server.client.infer("tumor", scan.id, {})[1]
    assert result["notices"] and result["notes"]
    assert all(text in slicer.state().messages for text in (*result["notes"], *(n["text"] for n in result["notices"])))
    assert slicer.names() == ["whole_tumor"]
