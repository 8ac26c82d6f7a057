"""Scans, steps and checks that the tests of OHIF share."""

import gzip
import json

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from playwright.sync_api import expect
from scipy.ndimage import distance_transform_edt, gaussian_filter, map_coordinates

from harness import dice
from loop import angiogram, glioma
from support import tilted, wait_for
from vessel_tumor.tasks import BUILT_IN

GLIOMA, ANGIOGRAM = "Brats18_2013_11_1", "MNI_0656"
BRUSH_MM = 3
DRAFTED = "This is the model's draft. Correct it, then save."
SAVED = "Saved, and counted as this case's label."
DISCARD = "The label has unsaved changes. Discard them?"
MARKUP = "<img src=x id=injected>"
REOPENED = "This is the case's saved label."


def small_scans(real_scans):
    """By sequence, with the outlines that people drew. Coarse or cropped, so that the lesion is off centre."""
    data = real_scans(f"glioma/pool/{GLIOMA}", f"mra/manual/{ANGIOGRAM}", f"mra/manual/labels/final/{ANGIOGRAM}")
    tumor, vessels = glioma(data, "pool", GLIOMA), angiogram(data, ANGIOGRAM)
    coarse, cropped = np.s_[44:196:2, 30:220:2, 60:156:4], np.s_[102:182, 104:144, 40:104]
    names = zip(("t1", "t1c", "t2", "flair", "tumor"), (*tumor.scans, tumor.label), strict=True)
    return {name: nib.load(path).slicer[coarse] for name, path in names} | {
        "tof": nib.load(vessels.scans[0]).slicer[cropped],
        "vessel": nib.load(vessels.label).slicer[cropped],
    }


def voxels(image):
    return np.asanyarray(image.dataobj)


def acquired(scans, names, axes, *, oblique=False):
    """With its columns, rows and slices running towards these sides."""
    images = {}
    for name in names:
        image = scans[name].as_reoriented(ornt_transform(io_orientation(scans[name].affine), axcodes2ornt(axes)))
        images[name] = nib.Nifti1Image(voxels(image), tilted(image.affine) if oblique else image.affine)
    return images


def sampled(values, affine, points, order=0):
    indices = apply_affine(np.linalg.inv(affine), points)
    # A scan reaches half a voxel beyond its outermost centres.
    inside = ((indices >= -0.5) & (indices < np.array(values.shape) - 0.5)).all(axis=1)
    return map_coordinates(values.astype(float), indices.T, order=order, mode="nearest") * inside


def mask_in(reply):
    reply.raise_for_status()
    return nib.Nifti1Image.from_bytes(gzip.decompress(reply.content))


def on_grid_of(scan, mask):
    points = apply_affine(scan.affine, np.indices(scan.shape).reshape(3, -1).T)
    return voxels(mask)[tuple(index_of(mask, points).T)].reshape(scan.shape)


def index_of(image, points):
    return np.rint(apply_affine(np.linalg.inv(image.affine), points)).astype(int)


def inferred(server, model, series, output="image", **params):
    query, form = {"image": series, "output": output}, {"params": json.dumps(params)}
    return server.request("POST", f"/infer/{model}", params=query, data=form)


def draft_of(server, task, series, scan):
    return on_grid_of(scan, mask_in(inferred(server, task, series)))


def label_of(server, series, scan):
    return on_grid_of(scan, mask_in(server.request("GET", "/datastore/label", params={"label": series})))


def label_info(server, series, tag):
    return server.request("GET", "/datastore/label/info", params={"label": series, "tag": tag}).json()


def completed(server):
    return server.client.info()["datastore"]["completed"]


def deepest(region, scan):
    depth = distance_transform_edt(np.pad(region, 1), scan.header.get_zooms())[1:-1, 1:-1, 1:-1]
    return np.unravel_index(depth.argmax(), depth.shape)


def assert_overlay_shows(viewer, scan, mask, lesion, on=None):
    """The grey pixels prove that OHIF puts the scan where it says. The coloured ones must be the mask's.

    The mask lies `on` another scan's voxels, if not on this one's.
    """
    affine = (on or scan).affine

    def painted():
        pixels, points = viewer.picture()
        coloured = np.ptp(pixels, axis=1) > 25
        grey, expected = pixels[~coloured, 0], sampled(voxels(scan), scan.affine, points[~coloured], order=1)
        # Until the overlay comes, the only colour is that of OHIF's own marks.
        matches = dice(coloured, sampled(mask, affine, points) > 0) > 0.9
        return coloured.any() and matches and np.corrcoef(grey, expected)[0, 1] > 0.9 and (coloured, points)

    coloured, points = wait_for(painted)
    flipped = [dice(coloured, sampled(np.flip(mask, axis), affine, points) > 0) for axis in range(3)]
    on_lesion = coloured[sampled(voxels(lesion), lesion.affine, points) > 0].mean()
    assert max(flipped) < 0.8
    assert on_lesion > 0.7


def stroke_beside(viewer, scan, mask):
    """Drags over the slice on show, far from the mask. Gives each voxel's distance from the drag, on that slice."""
    index = index_of(scan, viewer.centre())[2]
    spacing = scan.header.get_zooms()[:2]
    free = np.pad((mask[..., index] == 0) & (voxels(scan)[..., index] > 0), 1)
    room = distance_transform_edt(free, spacing)[1:-1, 1:-1]
    column, row = np.unravel_index(room.argmax(), room.shape)
    viewer.drag(*apply_affine(scan.affine, [(column - 2, row, index), (column + 2, row, index)]))
    off_path = np.ones(room.shape, bool)
    off_path[column - 2 : column + 3, row] = False
    distance = np.full(scan.shape, np.inf)
    distance[..., index] = distance_transform_edt(off_path, spacing)
    return distance


def assert_painted(label, before, distance, value, radius=BRUSH_MM):
    assert not before[distance == 0].any()
    assert (label[distance == 0] == value).all()
    assert (label[label != before] == value).all()
    assert distance[label != before].max() <= radius + 1


def assert_one_history_holds_every_edit(viewer, scan, draft):
    """Leaves a stroke of edema on the draft."""
    states = [viewer.voxel_counts()]

    def note_edit():
        wait_for(lambda: viewer.voxel_counts() != states[-1])
        states.append(viewer.voxel_counts())

    viewer.segments.nth(1).click()
    viewer.choose_tool("Brush")
    stroke_beside(viewer, scan, draft)
    note_edit()
    viewer.choose_tool("Eraser")
    stroke_beside(viewer, scan, draft == 0)
    note_edit()
    viewer.press("Remove")
    viewer.click(apply_affine(scan.affine, deepest(draft == 2, scan)))
    assert wait_for(lambda: viewer.message().startswith("Removed"))
    note_edit()
    viewer.tick(ticked := viewer.shown_number())
    viewer.delete_segment(1)
    note_edit()
    assert 2 not in states[-1]

    for key, order in (("Control+z", states[-2::-1]), ("Control+Shift+z", states[1:]), ("Control+z", states[-2:0:-1])):
        for state in order:
            viewer.page.keyboard.press(key)
            said = viewer.message()
            assert viewer.voxel_counts() == state
            if ticked and state == states[2]:
                assert said == f"Undone. Changed, and so no longer ticked: {ticked}."
                ticked = None
    assert viewer.segment_names() == ["necrotic_core", "edema", "enhancing_tumor"]
    assert viewer.segment_colours()["edema"] == BUILT_IN["tumor"].colours["edema"]


def save_as_colleague(server, series, scan, mask, path):
    nib.save(nib.Nifti1Image(mask, scan.affine), path)
    params = {"client_id": MARKUP, "label_info": [{"name": name} for name in BUILT_IN["tumor"].labels]}
    form = {"data": {"params": json.dumps(params)}, "files": {"label": (path.name, path.read_bytes())}}
    server.request("PUT", "/datastore/label", params={"image": series}, **form).raise_for_status()


def random_placement(random, orientation):
    """Gives what puts a picture's voxels in this order, with sides of any length, and tilted and shifted at random."""
    turn, spacing = random.uniform(-25, 25, 3), random.uniform(0.6, 1.6, 3)
    affine = tilted(from_matvec(np.diag(spacing), random.uniform(-60, 20, 3)), turn)
    return lambda picture: nib.Nifti1Image(picture, affine).as_reoriented(orientation)


def labelled_blobs(random, orientation, shape=(44, 38, 32)):
    """A smooth scan with no symmetry, and a label off its centre, in a random placement."""
    field = gaussian_filter(random.normal(size=shape), 3)
    label = np.zeros(shape, np.uint8)
    label[4:17, 5:15, 3:14] = 1
    placed = random_placement(random, orientation)
    return placed((400 + 90 * field / field.std()).clip(10).astype(np.int16)), placed(label)


def assert_a_stroke_lands_where_it_was_painted(viewer, server, case, scan, label):
    """On a vessel case with this label. The scan's own file says where each voxel lies in the patient."""
    assert viewer.open_case(case) == REOPENED
    assert_overlay_shows(viewer, scan, voxels(label), label)
    viewer.choose_tool("Brush")
    distance = stroke_beside(viewer, scan, voxels(label))
    assert viewer.do("Save label") == SAVED
    listed = server.request("GET", "/datastore/", params={"output": "train"}).json()
    stored = nib.load(next(entry["label"] for entry in listed if entry["id"] == case))
    assert_painted(on_grid_of(scan, stored), voxels(label), distance, 1)
    assert on_grid_of(scan, stored)[distance <= BRUSH_MM / 2].all()
    viewer.leave()


def assert_no_work_is_lost(viewer, server, own, images, titles, folder):
    """On the draft of the scan `own`, a contrast T1. It and the FLAIR are series 1 and 2, with these titles."""
    scan = images["t1c"]
    draft = draft_of(server, "tumor", own, scan)
    assert_one_history_holds_every_edit(viewer, scan, draft)
    painted = viewer.voxel_counts()

    # Slices can be ticked again after MPR.
    viewer.choose_tool("Layout")
    viewer.page.get_by_text("MPR", exact=True).click()
    expect(viewer.part("tick")).to_be_disabled()
    viewer.choose_tool("Layout")
    viewer.choose_tool("Layout-0-0")
    viewer.part("tick").check()
    number = viewer.shown_number()
    assert viewer.listed_slices("ticked") == [number]
    assert_overlay_shows(viewer, scan, draft, images["tumor"])

    # The stroke and the tick outlast a reload, and show although frames are slow.
    viewer.delay_frames(500)
    viewer.answers = [True]
    viewer.page.reload()
    assert viewer.message() == "Your unsaved changes are back."
    assert (viewer.voxel_counts(), viewer.listed_slices("ticked")) == (painted, [number])
    assert_overlay_shows(viewer, scan, draft, images["tumor"])

    # Another series offers no slices that could not be saved.
    assert viewer.do("Save 1 ticked slice", answer=True).startswith("Saved 1 ticked slice")
    viewer.press(f"2: {titles['flair']}")
    wait_for(lambda: viewer.shown_sequences() == [titles["flair"]])
    assert viewer.do("Label this series", answer=True).startswith("The case's label is on t1c")
    assert viewer.do("Suggest slices").startswith("No suggestions. The case's label is on t1c")
    assert not viewer.listed_slices("unchecked")
    expect(viewer.part("tick")).to_be_disabled()
    wait_for(lambda: not viewer.kept_work())
    viewer.press(f"1: {titles['t1c']}")
    wait_for(lambda: viewer.shown_sequences() == [titles["t1c"]])
    viewer.do("Label this series")

    # A colleague's newer label is replaced only on this person's word.
    theirs = draft * (np.indices(draft.shape)[0] % 8 > 0).astype(np.uint8)
    save_as_colleague(server, own, scan, theirs, folder / "theirs.nii.gz")
    viewer.answers = [True, False]
    viewer.part("whole").click()
    assert viewer.message().startswith(f"Not saved. {MARKUP} saved a label of this case at ")
    assert viewer.questions[-1].endswith("which you have not seen. Replace it with yours?")
    assert np.array_equal(label_of(server, own, scan), theirs)
    viewer.keep_screenshot("colleague")
    assert viewer.do("Reopen") == REOPENED

    # A deleted segment leaves nothing behind, not even on a slice that was brushed.
    viewer.choose_tool("Brush")
    stroke_beside(viewer, scan, draft)
    viewer.delete_segment(0)
    assert viewer.do("Save label") == SAVED
    assert np.array_equal(label_of(server, own, scan), theirs * (theirs != 1))
    save_as_colleague(server, own, scan, theirs, folder / "theirs.nii.gz")
    assert viewer.do("Save label", answer=True) == SAVED
    assert not (label_of(server, own, scan) == 1).any()
