"""MONAI Label's Slicer module, unmodified and on Slicer's own core, against the real server."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine

from harness import dice, voxels_of
from slicer_core import Refused
from vessel_tumor.cli import main
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import BUILT_IN, TUMOR
from vessel_tumor.tasks.editing import new_task

NECROSIS, EDEMA, ENHANCING = TUMOR.labels.values()
LAYERS = {"fileExtension": ".seg.nrrd", "allowOverlappingSegments": 1}
CORNER = np.s_[3:6, 3:6, 3:6]


@pytest.fixture
def slicer(core, team):
    return core.with_stock_module(team.server.url, clientId="one")


def drafted(slicer, team, task, **geometry):
    scan = team.add(task, **geometry)
    slicer.next_sample(case=scan.id)
    slicer.run(task)
    return scan, slicer.classes(BUILT_IN[task].labels)


def stroke_in(mask, length=8):
    """A few voxels of the mask's fullest slice."""
    index = mask.sum((0, 1)).argmax()
    stroke = np.zeros(mask.shape, bool)
    stroke[(*np.argwhere(mask[..., index])[:length].T, index)] = True
    return stroke


def on_top(slicer, *names):
    """The tumour's segments as one label, with the later of these names on top."""
    classes = 0
    for name in (*TUMOR.labels, *names):
        classes = np.where(slicer.segment(name), TUMOR.labels[name], classes)
    return classes


def submit_after_scribbles(slicer):
    with pytest.raises(Refused, match=r"Not stored yet.*press Submit Label again.*\.seg\.nrrd"):
        slicer.submit()
    slicer.submit()


@pytest.mark.parametrize("task", ["tumor", "vessel"])
@pytest.mark.parametrize(("left_handed", "oblique"), [(False, False), (True, False), (True, True)])
def test_what_is_on_screen_is_stored_and_reopens(slicer, team, task, left_handed, oblique):
    scan, labels = team.add(task, left_handed=left_handed, oblique=oblique), BUILT_IN[task].labels
    slicer.next_sample(case=scan.id, shares_files=not left_handed)
    assert not slicer.classes(labels).any(), "Auto-Run is off by default."
    slicer.run(task)
    assert np.array_equal(slicer.classes(labels), team.draft(slicer, scan, task))
    slicer.paint(next(iter(labels)), CORNER)
    shown = slicer.classes(labels)
    assert slicer.submit()["tag"] == "final"
    assert np.array_equal(team.stored(slicer, scan), shown)
    assert (team.record(scan)["annotator"], team.record(scan)["change"]["voxels"]) == ("one", 27)
    slicer.next_sample(case=scan.id)
    assert np.array_equal(slicer.classes(labels), shown)


def test_an_own_left_handed_volume_is_drafted_and_stored(slicer, team, tmp_path):
    scan = team.add("vessel")
    file = team.server.studies / f"{scan.id}.nii.gz"
    slicer.load_volume(shutil.copy(file, tmp_path / "mine_tof.nii.gz"))
    assert np.array_equal(slicer.scan(), scan.as_in(slicer, voxels_of(file)))
    draft = team.draft(slicer, scan, "vessel")
    file.unlink()
    slicer.run("vessel")
    shown = slicer.segment("vessel")
    assert dice(shown, draft > 0) > 0.99
    stored = nib.load(team.server.studies / f"labels/final/{slicer.submit()['label']}.nii.gz")
    assert np.allclose(stored.affine, slicer.affine(), atol=1e-3) and np.array_equal(stored.dataobj, shown)


def test_a_click_lands_where_it_was_made_and_deleting_it_acts_on_update(slicer, team):
    _, draft = drafted(slicer, team, "tumor")
    spot = tuple(np.argwhere(stroke_in(draft == ENHANCING))[0])
    slicer.click("tumor_clicks", "necrotic_core", spot)
    clicked = slicer.classes(TUMOR.labels)
    assert clicked[spot] == NECROSIS
    slicer.delete_points()
    assert np.array_equal(slicer.classes(TUMOR.labels), clicked)
    slicer.update_clicks("tumor_clicks")
    assert np.array_equal(slicer.classes(TUMOR.labels), draft)


def test_scribbles_that_slicer_hides_are_stored(slicer, team):
    scan, draft = drafted(slicer, team, "tumor")
    slicer.scribble("tumor_scribbles", "necrotic_core", stroke_in(draft == ENHANCING, 2))
    necrosis = slicer.segment("necrotic_core")
    assert (necrosis & slicer.segment("enhancing_tumor")).any()
    # The next request hides the first scribble too.
    slicer.scribble("tumor_scribbles", "edema", np.flip(stroke_in(np.flip(draft == ENHANCING), 2)))
    meant = np.where(slicer.segment("edema"), EDEMA, on_top(slicer, "necrotic_core"))
    assert (meant[draft == ENHANCING] == NECROSIS).any() and (meant[draft == ENHANCING] == EDEMA).any()
    submit_after_scribbles(slicer)
    assert np.array_equal(team.stored(slicer, scan), meant)
    assert slicer.overlapping(), "The brush could have hidden more by now, so the question comes again."
    submit_after_scribbles(slicer)
    assert np.array_equal(team.stored(slicer, scan), meant)
    slicer.update_clicks("tumor_clicks")
    assert np.array_equal(slicer.classes(TUMOR.labels), meant)


def test_a_scribble_over_brush_work_is_stored_and_a_new_draft_forgets_it(slicer, team):
    scan, draft = drafted(slicer, team, "tumor")
    slicer.paint("enhancing_tumor", draft == EDEMA)
    slicer.scribble("tumor_scribbles", "necrotic_core", stroke := stroke_in(draft == EDEMA))
    submit_after_scribbles(slicer)
    stored = team.stored(slicer, scan)
    assert (stored[stroke] == NECROSIS).all() and np.array_equal(stored, on_top(slicer, "necrotic_core"))
    slicer.run("tumor")
    submit_after_scribbles(slicer)
    assert np.array_equal(team.stored(slicer, scan), draft)


def test_scribbles_are_not_laid_over_a_label_that_was_imported_since(slicer, team, tmp_path):
    scan, draft = drafted(slicer, team, "tumor")
    slicer.scribble("tumor_scribbles", "necrotic_core", stroke_in(draft == ENHANCING))
    submit_after_scribbles(slicer)
    other = draft.copy()
    other[CORNER] = EDEMA
    nib.save(nib.Nifti1Image(other, slicer.affine()), tmp_path / "other.nii.gz")
    slicer.import_label(tmp_path / "other.nii.gz")
    for _ in range(2):
        with pytest.raises(Refused, match=r"has been edited since.*\.seg\.nrrd"):
            slicer.submit()
    slicer.change_settings(**LAYERS)
    slicer.press("fetchServerInfoButton")
    slicer.submit()
    assert np.array_equal(team.stored(slicer, scan), other)


def test_a_scribble_that_could_not_be_remembered_is_refused(team):
    scan = team.add("tumor")
    files = [("file", (path.name, path.read_bytes())) for path in team.server.studies.glob(f"{scan.id}_*")]
    for name, _ in (file for _, file in files):
        (team.server.studies / name).unlink()
    strokes = np.zeros(scan.truth.shape, np.uint8)
    strokes[CORNER] = 1
    files.append(("label", ("strokes.nii", nib.Nifti1Image(strokes, scan.truth.affine).to_bytes())))

    def scribbled(overlapping):
        names = [{"name": "foreground_scribbles", "id": 1}]
        params = {"selected_label_name": "edema", "label_info": names, "overlapping": overlapping}
        return team.server.request("POST", "/infer/tumor_scribbles", files=files, data={"params": json.dumps(params)})

    assert "Press Upload Volume" in scribbled(True).json()["detail"]
    assert scribbled(False).ok


def test_brush_work_after_a_scribble_is_stored_by_the_refusals_remedy(slicer, team):
    scan, draft = drafted(slicer, team, "tumor")
    slicer.scribble("tumor_scribbles", "necrotic_core", stroke := stroke_in(draft == ENHANCING))
    erased = tuple(np.argwhere(stroke)[0])
    slicer.paint("necrotic_core", erased, erase=True)
    meant = on_top(slicer, "necrotic_core")
    brushed = stroke_in(meant == ENHANCING, 30) & ~stroke
    slicer.paint("edema", brushed)
    assert slicer.overlapping() and slicer.segment("enhancing_tumor")[brushed].all()
    with pytest.raises(Refused, match="Not stored yet"):
        slicer.submit()
    slicer.change_settings(**LAYERS)
    slicer.press("fetchServerInfoButton")
    for _ in range(2):
        slicer.submit()
        assert np.array_equal(team.stored(slicer, scan), np.where(brushed, EDEMA, meant))
    assert meant[erased] == ENHANCING
    slicer.change_settings(allowOverlappingSegments=0)
    slicer.next_sample(case=scan.id)
    assert not slicer.overlapping()


def test_a_background_scribble_removes_one_class_and_clicks_go_on_from_there(slicer, team):
    scan = team.add("tumor")
    slicer.next_sample(case=scan.id)
    slicer.run("tumor_slices")
    draft, slices, false = slicer.classes(TUMOR.labels), framed(slicer), np.s_[32:38, 8:14, 8:14]
    assert not draft[false].any()
    slicer.paint("edema", false)
    slicer.scribble("tumor_scribbles", "edema", background=np.s_[33:37, 10, 10])
    mended = slicer.classes(TUMOR.labels)
    assert not mended[false].any() and np.array_equal(mended == ENHANCING, draft == ENHANCING)
    slicer.update_clicks("tumor_clicks")
    assert np.array_equal(slicer.classes(TUMOR.labels), mended) and framed(slicer) == slices


def test_scribbles_change_one_segment_within_the_box_and_vessels_need_no_second_submission(slicer, team):
    scan, draft = drafted(slicer, team, "vessel", oblique=False, left_handed=False)
    inside, outside = np.s_[3:6, 3, 3], np.s_[3:6, 44, 3]
    strokes = np.zeros(draft.shape, bool)
    strokes[inside] = strokes[outside] = True
    slicer.scribble("vessel_scribbles", "vessel", strokes, box=[(0, 0, 0), (43, 20, 39)])
    shown = slicer.segment("vessel")
    assert shown[inside].all() and np.array_equal(shown[:, 22:], draft[:, 22:])
    slicer.submit()
    assert np.array_equal(team.stored(slicer, scan), shown)


@pytest.mark.parametrize(("left_handed", "oblique"), [(False, False), (False, True), (True, True)])
def test_all_layers_are_taken_on_whatever_grid_slicer_saves_them(core, team, left_handed, oblique):
    """Slicer splits these scans' voxels in eight, or pads them by a plane."""
    slicer = core.with_stock_module(team.server.url, **LAYERS)
    scan, draft = drafted(slicer, team, "tumor", left_handed=left_handed, oblique=oblique)
    slicer.submit()
    assert np.array_equal(team.stored(slicer, scan), draft)
    spot = tuple(np.argwhere(stroke_in(draft == ENHANCING))[0])
    slicer.click("tumor_clicks", "necrotic_core", spot)
    meant = slicer.classes(TUMOR.labels)
    # Newer than the click, though the draft had it there.
    slicer.paint("enhancing_tumor", spot)
    slicer.paint("edema", CORNER)
    meant[spot], meant[CORNER] = ENHANCING, EDEMA
    slicer.submit()
    assert np.array_equal(team.stored(slicer, scan), meant)
    slicer.paint("edema", meant > 0)
    with pytest.raises(Refused, match="All of necrotic_core lies under"):
        slicer.submit()


def test_import_label_never_shifts_a_class(slicer, team, tmp_path):
    def imported(scan, voxels):
        nib.save(nib.Nifti1Image(voxels, scan.truth.affine), tmp_path / "mask.nii.gz")
        slicer.next_sample(case=scan.id)
        slicer.import_label(tmp_path / "mask.nii.gz")

    glioma, angiogram = team.add("tumor"), team.add("vessel")
    slicer.press("fetchServerInfoButton")
    truth = np.asarray(glioma.truth.dataobj)
    without_necrosis = truth * (truth != NECROSIS)
    imported(glioma, without_necrosis)
    slicer.submit()
    assert np.array_equal(team.stored(slicer, glioma), glioma.as_in(slicer, without_necrosis))
    imported(glioma, np.where(truth == ENHANCING, np.uint8(4), truth))
    with pytest.raises(Refused, match="If it is enhancing_tumor, rename it"):
        slicer.submit()
    slicer.rename_segment("whole_tumor", "enhancing_tumor")
    slicer.submit()
    assert np.array_equal(team.stored(slicer, glioma), glioma.as_in(slicer))
    imported(angiogram, np.asarray(angiogram.truth.dataobj))
    with pytest.raises(Refused, match="Rename it to one of vessel"):
        slicer.submit()
    slicer.rename_segment("necrotic_core", "vessel")
    slicer.submit()
    assert np.array_equal(team.stored(slicer, angiogram), angiogram.as_in(slicer))


def test_a_second_vessel_segment_is_refused_until_one_is_deleted(slicer, team):
    scan, draft = drafted(slicer, team, "vessel")
    slicer.delete_segment("vessel")
    slicer.add_segment("vessel")
    slicer.paint("vessel", draft > 0)
    slicer.submit()
    spot = tuple(np.argwhere(draft)[0])
    slicer.click("vessel_clicks", "background", spot)
    assert slicer.names().count("vessel") == 2
    with pytest.raises(Refused, match="Two segments are named 'vessel'"):
        slicer.submit()
    slicer.delete_segment("vessel")
    slicer.paint("vessel", CORNER)
    slicer.submit()
    stored = team.stored(slicer, scan)
    assert not stored[spot] and np.array_equal(stored, slicer.segment("vessel"))


def test_our_segmentation_opens_with_names_colours_and_voxels(slicer, team, tmp_path):
    scan, draft = drafted(slicer, team, "tumor")
    files = tmp_path / scan.id
    files.mkdir()
    for path in team.server.studies.glob(f"{scan.id}_*"):
        (files / path.name).write_bytes(path.read_bytes())
    assert main(["segment", str(files), "--model", "tumor", "--output", str(tmp_path / "mask.seg.nrrd")]) == 0
    opened = slicer.open_segmentation(str(tmp_path / "mask.seg.nrrd"))
    assert list(opened) == list(TUMOR.labels)
    for name, (colour, voxels) in opened.items():
        assert "#" + bytes(round(255 * level) for level in colour).hex() == TUMOR.colours[name]
        assert np.array_equal(voxels, draft == TUMOR.labels[name])


def dab(slicer, voxel, *, view_normal=None, sphere=False):
    """Paints a 5 mm dab, in a view along the scan's slices unless given another's normal in RAS."""
    affine = slicer.affine()
    offsets = apply_affine(affine, np.moveaxis(np.indices(slicer.scan().shape), 0, -1)) - apply_affine(affine, voxel)
    thickness = np.linalg.norm(affine[:3, 2])
    height = offsets @ (affine[:3, 2] / thickness if view_normal is None else view_normal)
    slicer.paint("checked_slices", (np.linalg.norm(offsets, axis=-1) <= 2.5) & (sphere | (abs(height) < thickness / 2)))


def framed(slicer):
    return np.flatnonzero(slicer.segment("to_check").any((0, 1))).tolist()


def test_checked_slices_count_reopen_and_are_not_suggested_again(slicer, team):
    scan = team.add("tumor")
    slicer.next_sample(case=scan.id)
    slicer.run("tumor_slices", slices=3)
    slices = framed(slicer)
    dab(slicer, (6, 6, slices[0]))
    # A click replaces the brush's work, so what was marked as checked no longer is.
    slicer.update_clicks("tumor_clicks")
    with pytest.raises(Refused, match="which were checked"):
        slicer.submit()
    for corner, index in zip([(6, 6), (6, 42), (38, 42)], slices, strict=True):
        slicer.paint("edema", np.s_[36:39, 5:8, index])
        dab(slicer, (*corner, index))
    shown = slicer.classes(TUMOR.labels)
    assert slicer.submit()["tag"] == "partial"
    record = team.record(scan, "partial")
    assert (record["checked_slices"], record["change"]["voxels"]) == (3, 27)
    assert team.server.client.info()["datastore"]["partly_labelled"]
    assert scan.id not in team.server.request("GET", "/datastore/?output=train").text.split('"')

    slicer.next_sample(case=scan.id)
    assert np.array_equal(slicer.classes(TUMOR.labels), shown) and framed(slicer) == slices
    with pytest.raises(Refused, match="which were checked"):
        slicer.submit()
    slicer.run("tumor_slices", slices=3)
    assert len(framed(slicer)) == 3 and not {*framed(slicer)} & {*slices}
    assert np.array_equal(slicer.classes(TUMOR.labels)[..., slices], shown[..., slices])
    dab(slicer, (6, 6, framed(slicer)[0]))
    slicer.run("tumor")
    with pytest.raises(Refused, match="has replaced the label"):
        slicer.submit()


def test_a_dab_in_an_axial_view_of_an_oblique_scan_counts_on_a_framed_slice(slicer, team):
    scan = team.add("vessel")
    slicer.next_sample(case=scan.id)
    slicer.run("vessel_slices", slices=1)
    (index,), axial = framed(slicer), np.array([0, 0, 1])
    elsewhere = 8 if index > 20 else 30
    for voxel, brush in (((7, 8, elsewhere), {"view_normal": axial}), ((7, 8, index), {"sphere": True})):
        dab(slicer, voxel, **brush)
        position = "({:.1f}, {:.1f}, {:.1f})".format(*apply_affine(slicer.affine(), voxel))
        with pytest.raises(Refused, match=re.escape(f"voxel {voxel}, RAS {position}, does not lie in one slice")):
            slicer.submit()
        slicer.paint("checked_slices", np.s_[:], erase=True)
    dab(slicer, (7, 8, index), view_normal=axial)
    assert slicer.segment("checked_slices").any((0, 1)).sum() > 1
    slicer.submit()
    assert team.server.client.infer("vessel_slices", f"{scan.id}@right-handed", {})[1]["checked_before"] == [index]


def test_import_label_never_swaps_classes_that_two_tasks_share(slicer, team, tmp_path):
    tasks = Workspace(team.server.studies).tasks
    scan = team.add("tumor")
    tasks.write(new_task("swapped", ["tof"], ["edema", "necrotic_core", "enhancing_tumor", "a", "b"], ["other*"]))
    try:
        slicer.press("fetchServerInfoButton")
        slicer.next_sample(case=scan.id)
        nib.save(scan.truth, tmp_path / "mask.nii.gz")
        slicer.import_label(tmp_path / "mask.nii.gz")
        for given, meant in {"vessel": "necrotic_core", "Imported 2: rename it": "edema"}.items():
            with pytest.raises(Refused, match=f"'{given}' is not part of"):
                slicer.submit()
            slicer.rename_segment(given, meant)
        slicer.submit()
        assert np.array_equal(team.stored(slicer, scan), scan.as_in(slicer))
    finally:
        tasks.path_of("swapped").unlink()
