import subprocess
import sys
import zipfile
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import harness
import raw_scans
from harness import dice
from loop import glioma
from raw_scans import Study, in_header, thickened
from support import AFFINE, ORIENTATIONS, noise
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.preprocessing import raw_study, registration
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.preprocessing.raw_study import LARGEST_BRAIN_ML
from vessel_tumor.preprocessing.skull import SequenceProfile
from vessel_tumor.tasks import TUMOR, VESSEL

# Brightness of air, white matter, grey matter and fluid.
CONTRASTS = {"t1c": (0, 110, 80, 35), "flair": (0, 80, 110, 30), "t2": (0, 60, 100, 200)}
FLAIR, T2, T1 = (TUMOR.sequences.index(name) for name in ("flair", "t2", "t1"))


def folded_brain(seed, names=("flair", "t2")):
    """The same outline for every seed, with other folds."""
    random, shape = np.random.default_rng(seed), (56, 64, 52)
    places = np.moveaxis(np.indices(shape), 0, -1)
    folds = ndimage.gaussian_filter(random.normal(size=shape), 1.5)
    inside = np.linalg.norm((places - np.divide(shape, 2)) / (21, 25, 19), axis=-1) < 1
    tissues = (1 + np.digitize(folds / folds.std(), (0, 1))) * inside
    grid = Grid(shape, from_matvec(np.eye(3) * 2, (-50, -70, -30)))
    volumes = {
        name: Volume(
            (ndimage.gaussian_filter(np.take(CONTRASTS[name], tissues) * 1.0, 0.5) + random.normal(0, 3, shape))
            * inside,
            grid,
        )
        for name in names
    }
    ball = np.linalg.norm(places - (38, 42, 30), axis=-1) < 6
    return Study(volumes, Volume(ball.astype(np.uint8), grid), dict.fromkeys(names, np.eye(4)))


def reoriented(volume, orientation):
    affine = volume.grid.affine @ nib.orientations.inv_ornt_aff(orientation, volume.grid.shape)
    voxels = nib.orientations.apply_orientation(volume.voxels, orientation)
    return Volume(voxels, Grid(voxels.shape, affine))


def slices(volume, start, stop):
    voxels = volume.voxels[:, :, start:stop]
    return Volume(voxels, Grid(voxels.shape, volume.grid.affine @ from_matvec(np.eye(3), (0, 0, start))))


def centre_of(label):
    return apply_affine(label.grid.affine, np.argwhere(label.voxels).mean(axis=0))


def has_skull(volume):
    return SequenceProfile(volume).has_skull(LARGEST_BRAIN_ML)


def same_channels(first, second):
    return all(np.array_equal(one, other) for one, other in zip(first.channels, second.channels, strict=True))


def test_prepared_sequences_pass_through_and_missing_ones_are_blank():
    sequences, _ = tumor_phantom(1)
    volumes = {name: sequences[name] for name in TUMOR.sequences}
    volumes["t2"] = reoriented(volumes["t2"], ORIENTATIONS[29])
    aligned = align(TUMOR, volumes, None)
    assert not aligned.notes
    assert same_channels(aligned.scan("t2"), Scan.of(volumes))

    scan = align(TUMOR, {"t2": volumes["t2"]}, None).scan("t2")
    assert scan.missing == ("t1c", "flair", "t1")
    assert [channel.any() for channel in scan.channels] == [False, False, True, False]
    assert {channel.shape for channel in scan.channels} == {scan.grid.shape}


def test_what_cannot_be_a_brain_passes_through():
    small = {name: Volume(noise(seed), Grid(noise().shape, AFFINE)) for seed, name in enumerate(TUMOR.sequences)}
    huge = Grid(noise().shape, np.diag([20.0, 20, 20, 1]))
    unmeasured = {name: Volume(one.voxels, replace(huge, measured=False)) for name, one in small.items()}
    for task, volumes in ((TUMOR, small), (TUMOR, unmeasured), (VESSEL, {"tof": Volume(noise(), huge)})):
        assert same_channels(align(task, volumes, None).scan(next(iter(volumes))), Scan.of(volumes))


def test_prepared_data_needs_neither_simpleitk_nor_deepbet():
    script = """if True:
        import sys
        sys.modules.update(SimpleITK=None, deepbet=None)
        from vessel_tumor.tasks import TUMOR
        from vessel_tumor.preprocessing.alignment import align
        from vessel_tumor.admin.demo import tumor_phantom
        volumes, label = tumor_phantom(1)
        aligned = align(TUMOR, volumes, None)
        aligned.scan("flair"), aligned.carried(label, "t1c", "flair")
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_motion_in_the_voxels_and_in_the_header_is_undone(seed):
    random, still = np.random.default_rng(seed), folded_brain(seed)
    study = raw_scans.moved(still, seed)
    volumes, motions = dict(study.volumes), dict(study.motions)
    if seed % 2:
        elsewhere = raw_scans.motion(random, np.zeros(3), 400, 15)
        if seed == 3:
            elsewhere = elsewhere[[1, 2, 0, 3]]
        volumes["t2"] = reoriented(in_header(volumes["t2"], elsewhere), ORIENTATIONS[random.integers(48)])
        motions["t2"] = elsewhere @ motions["t2"]
    aligned = align(TUMOR, volumes, None)

    expected = resampled(in_header(still.volumes["t2"], motions["flair"]), volumes["flair"].grid, labels=False)
    assert np.corrcoef(aligned.scan("flair").channels[T2].ravel(), expected.voxels.ravel())[0, 1] > 0.98
    assert np.corrcoef(aligned.shown("t2", "flair").voxels.ravel(), expected.voxels.ravel())[0, 1] > 0.98
    for source, target in (("flair", "t2"), ("t2", "flair")):
        label = aligned.carried(in_header(still.tumor, motions[source]), source, target)
        assert np.array_equal(label.grid.affine, aligned.scan(target).grid.affine)
        assert np.linalg.norm(centre_of(label) - apply_affine(motions[target], centre_of(still.tumor))) < 0.7


@pytest.mark.parametrize("axis", range(3))
def test_a_thick_slice_is_the_mean_of_the_thin_ones(axis):
    thin = Volume(noise(axis, (20, 15, 10)), Grid((20, 15, 10), AFFINE))
    thick = thickened(thin, axis)
    assert np.allclose(
        registration.resample_mean(reoriented(thin, ORIENTATIONS[21]), thick.grid), thick.voxels, atol=1e-3
    )


def test_the_cache_changes_nothing_and_follows_content_geometry_and_method(tmp_path, monkeypatch):
    volumes = raw_scans.moved(folded_brain(0), 0).volumes
    calls, register = [], registration.register
    plain = align(TUMOR, volumes, None)
    monkeypatch.setattr(registration, "register", lambda *pair: calls.append(1) or register(*pair))

    def registrations(volumes, same=True):
        calls.clear()
        aligned = align(TUMOR, volumes, tmp_path)
        if same:
            assert aligned.notes == plain.notes
            assert all(same_channels(aligned.scan(name), plain.scan(name)) for name in volumes)
        return len(calls)

    assert [registrations(volumes), registrations(volumes)] == [1, 0]
    for path in tmp_path.rglob("outline.npz"):
        path.unlink()
    assert registrations(volumes) == 0
    for path in tmp_path.rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert [registrations(volumes), registrations(volumes)] == [1, 0]
    t2 = volumes["t2"]
    monkeypatch.setattr(registration, "register", lambda *_: calls.append(1) or registration.Fit(np.eye(4), 1.0))
    for changed in (Volume(t2.voxels * 2, t2.grid), in_header(t2, from_matvec(np.eye(3), (3, 0, 0)))):
        assert registrations(volumes | {"t2": changed}, same=False) == 1
    monkeypatch.setattr(raw_study, "METHOD_VERSION", -1)
    assert registrations(volumes, same=False) == 1


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert align(TUMOR, raw_scans.moved(folded_brain(0), 0).volumes, tmp_path / "file").notes


def test_another_persons_sequence_is_refused_by_name():
    stranger = in_header(folded_brain(1).volumes["t2"], from_matvec(np.eye(3), (3, 0, 0)))
    with pytest.raises(Refusal, match="T2 and FLAIR could not be registered, and either"):
        align(TUMOR, folded_brain(0).volumes | {"t2": stranger}, None)


@pytest.mark.parametrize("odd", ["t1c", "t2"])
def test_one_odd_sequence_among_several_is_left_out_and_named(odd):
    names = ("t1c", "flair", "t2")
    stranger = in_header(folded_brain(1, names).volumes[odd], from_matvec(np.eye(3), (3, 0, 0)))
    aligned = align(TUMOR, folded_brain(0, names).volumes | {odd: stranger}, None)
    assert aligned.scan("flair").missing == (odd, "t1") and "was left out" in aligned.notes[0]
    with pytest.raises(Refusal, match="could not be registered"):
        aligned.scan(odd)


@pytest.mark.parametrize("blanked", [False, True])
def test_a_short_stack_is_filled_and_noted_and_a_much_shorter_one_has_a_large_gap(blanked):
    volumes = folded_brain(0).volumes

    def up_to(stop):
        short = slices(volumes["t2"], 0, stop)
        return volumes | {"t2": resampled(short, volumes["t2"].grid, labels=False) if blanked else short}

    aligned = align(TUMOR, up_to(37), None)
    assert any("T2 misses" in note for note in aligned.notes)
    channel, brain = aligned.scan("flair").channels[T2], volumes["flair"].voxels > 0
    above = channel[:, :, 38:][brain[:, :, 38:]]
    assert np.ptp(above) == 0
    assert above[0] == pytest.approx(np.median(volumes["t2"].voxels[brain]), rel=0.1)
    assert not channel[~ndimage.binary_dilation(brain, iterations=2)].any()
    assert not aligned.large_gaps
    short = align(TUMOR, up_to(27), None)
    assert 0.2 < short.large_gaps["t2"] < 0.6
    upper, grid = brain & (np.arange(brain.shape[2]) > 30), volumes["flair"].grid
    assert short.hides("t2", Volume(upper, grid), "flair")
    assert not short.hides("t2", Volume(brain & (np.arange(brain.shape[2]) < 24), grid), "flair")


def test_a_large_object_that_is_no_head_is_refused():
    voxels = np.pad(noise(0, (50, 50, 50)), 5)
    with pytest.raises(Refusal, match="brain could not be found in FLAIR"):
        align(TUMOR, {"flair": Volume(voxels, Grid(voxels.shape, np.diag([3.0, 3, 3, 1])))}, None)


@pytest.fixture(scope="module")
def patient(real_scans):
    """Its tumour is large, and reaches the brain's surface."""
    name = "Brats18_TCIA01_201_1"
    return raw_scans.prepared(glioma(real_scans(f"glioma/pool/{name}"), "pool", name))


@pytest.fixture(scope="module")
def real_head(real_scans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    with zipfile.ZipFile(harness.SCANS / "dicom.zip") as archive:
        sitk.WriteImage(sitk.ReadImage(archive.extract("siemens_enhanced_head/0001.dcm", folder)), folder / "t1.nii")
    image = nib.load(folder / "t1.nii")
    return Volume(np.asanyarray(image.dataobj), Grid(image.shape, image.affine)).canonical()


def test_a_real_prepared_case_passes_through_whatever_its_background(patient):
    assert same_channels(align(TUMOR, patient.volumes, None).scan("t1c"), Scan.of(patient.volumes))
    flair = patient.volumes["flair"]
    brain = flair.voxels > 0
    scores = (flair.voxels - flair.voxels[brain].mean(dtype=np.float32)) / np.float32(flair.voxels[brain].std())
    for voxels in (flair.voxels + 100, scores, scores * brain):
        assert not align(TUMOR, {"flair": Volume(voxels, flair.grid), "t2": patient.volumes["t2"]}, None).notes


@pytest.mark.parametrize(("mm", "degrees"), [(0, 0), (2, 0), (0, 4)])
@pytest.mark.parametrize("axis", range(3))
def test_sequences_that_were_stripped_one_by_one_are_registered_only_if_they_moved(patient, axis, mm, degrees):
    t1c, flair, along = patient.volumes["t1c"], patient.volumes["flair"], np.eye(3)[axis]
    brain = flair.voxels > 0
    tighter = Volume(flair.voxels * (brain & np.roll(brain, 1, axis) & np.roll(brain, -1, axis)), flair.grid)
    centre, turn = centre_of(flair), Rotation.from_rotvec(degrees * along, degrees=True).as_matrix()
    moved = resampled(
        in_header(tighter, from_matvec(turn, centre - turn @ centre + mm * along)), flair.grid, labels=True
    )
    first, second = SequenceProfile(t1c), SequenceProfile(reoriented(moved, ORIENTATIONS[7 * axis]))
    assert first.lies_on(second) == (not mm and not degrees)


def test_a_real_sequence_with_left_and_right_swapped_is_refused(patient):
    t1c, t1 = (thickened(patient.volumes[name], 2, 2) for name in ("t1c", "t1"))
    with pytest.raises(Refusal, match="T1 could not be registered"):
        align(TUMOR, {"t1c": t1c, "t1": Volume(t1.voxels[::-1], t1.grid)}, None)


def test_a_real_case_moved_in_a_skull_keeps_its_tumour_and_loses_the_skull(patient):
    head = raw_scans.thick(raw_scans.with_skull(patient.only("flair", "t2"), 0), t2=1)
    motion = raw_scans.motion(np.random.default_rng(0), centre_of(patient.tumor), 10, 10)
    volumes = head.volumes | {"t2": in_header(head.volumes["t2"], motion)}
    aligned = align(TUMOR, volumes, None)
    scan = aligned.scan("flair")
    brain = resampled(patient.volumes["flair"], scan.grid, labels=True).voxels > 0
    assert all(dice(scan.channels[index] > 0, brain) > 0.93 for index in (FLAIR, T2))
    assert np.mean(scan.channels[FLAIR][head.tumor_on("flair")] > 0) > 0.99
    label = aligned.carried(in_header(patient.tumor, motion), "t2", "flair")
    assert np.linalg.norm(centre_of(label) - centre_of(patient.tumor)) < 1


def test_the_real_heads_skull_is_seen_and_removed(real_head):
    voxels, grid = real_head.voxels, real_head.grid
    infant = in_header(real_head, np.diag([0.7, 0.7, 0.7, 1]))
    zeroed = Volume(infant.voxels * (voxels > 0.1 * np.percentile(voxels, 98)), infant.grid)
    for volume in (infant, zeroed, slices(real_head, 70, 90), slices(real_head, 90, 128)):
        assert SequenceProfile(volume).tissue_ml < LARGEST_BRAIN_ML
        assert has_skull(volume)

    brain = align(TUMOR, {"t1": real_head}, None).scan("t1").channels[T1] > 0
    assert 1400 < np.count_nonzero(brain) * grid.voxel_ml < 1700
    fat = voxels > np.percentile(voxels, 98)
    assert np.mean(brain[fat]) < 0.005
    assert not has_skull(Volume(voxels * ndimage.binary_dilation(brain), grid))
