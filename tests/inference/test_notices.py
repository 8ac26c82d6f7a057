"""What a result warns of."""

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine

from support import AFFINE, ORIENTATIONS, example_of, save, tilted
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference import notices, segment
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.learning.appearance import appearance_of, traits_of
from vessel_tumor.learning.engines import Engine
from vessel_tumor.learning.metrics import ExpectedError, expected_errors
from vessel_tumor.learning.model import Model, PossibleLesion
from vessel_tumor.learning.pieces import drop_doubtful_pieces
from vessel_tumor.store.models.cards import Card
from vessel_tumor.store.models.versions import CARD, SHIPPED_STARTERS
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, VESSEL


def test_a_scan_unlike_the_training_scans():
    *learned, scan = (example_of(TUMOR, seed, (40, 44, 40)).scan for seed in (1, 2, 3))
    starter = Card.model_validate_json((SHIPPED_STARTERS / TUMOR.name / CARD).read_bytes())
    card = starter.model_copy(update={"appearance": appearance_of(traits_of(TUMOR, one) for one in learned)})

    def given(*channels, missing=(), card=card):
        return list(notices.unlike(card, traits_of(TUMOR, Scan(channels, scan.grid, missing))))

    t1c, flair, t2, t1 = scan.channels
    static = np.random.default_rng(0).integers(20, 200, t2.shape) * (t2 > 0)
    assert given(t1c, flair, t2, t1) == given(t1c * 7.5, flair, 0 * t2, t1, missing=("t2",)) == []
    assert given(t1c, flair, t1, t2)[0]["kind"] == "unlike"
    assert "of the T2" in given(t1c, flair, static, t1)[0]["text"]
    assert given(*scan.channels, card=card.model_copy(update={"appearance": None}))[0]["kind"] == "unchecked"


@pytest.mark.parametrize(
    ("errors", "empty", "regions", "text"),
    [
        ((0.02, 0.02, 0.02), False, None, None),
        ((0.02, 0.6, 0.02), False, ["tumor_core"], "unsure of the tumour core, though not of the outline"),
        ((0.6, 0.02, 0.6), False, ["whole_tumor", "enhancing_tumor"], "Check the outline"),
        ((0.02, 0.02, 0.02), True, ["whole_tumor"], "marked nothing"),
    ],
)
def test_doubt_names_its_regions(errors, empty, regions, text):
    found = list(
        notices.unsure(
            {name: ExpectedError(lost, lost / 4) for name, lost in zip(TUMOR.regions, errors, strict=True)}, empty=empty
        )
    )
    assert [notice["regions"] for notice in found] == ([regions] if regions else [])
    assert not text or text in found[0]["text"]


def test_a_few_doubtful_enhancing_voxels_are_no_cause_for_a_notice():
    whole, few = np.full(100_000, 0.97), np.zeros(100_000)
    few[:200] = 0.4
    errors = expected_errors(TUMOR, TUMOR.recipes["default"], [whole, whole, few])
    assert errors["enhancing_tumor"].dice_lost > 0.9
    assert not list(notices.unsure(errors, empty=False))


@pytest.mark.parametrize(("first", "kept"), [(0.95, True), (0.6, False)])
def test_a_second_lesion_needs_a_convincing_first(first, kept):
    probability = np.zeros((30, 30, 30), np.float32)
    probability[2:12, 2:12, 2:12], probability[20:26, 20:26, 20:26] = first, 0.55
    dropped = drop_doubtful_pieces(probability, TUMOR.recipes["default"])
    assert probability[5, 5, 5] and bool(probability[22, 22, 22]) == kept
    assert dropped.sizes.tolist() == ([] if kept else [216])


@pytest.mark.parametrize("seed", range(6))
def test_a_doubtful_piece_is_listed_at_its_place_and_a_speck_is_not(studies, monkeypatch, seed):
    """With a network that is as sure as the FLAIR is bright."""
    random = np.random.default_rng(seed)
    affine = tilted(np.diag([1.0, 1.0, 1.5, 1]), (4, -3, 5))
    flair = np.pad(random.normal(100, 1, (54, 54, 36)), 5)
    flair[10:25, 10:25, 10:20], flair[46:52, 46:52, 33:37], flair[15:17, 45:47, 30:31] = 112, 107, 112
    save(studies / "p1_flair.nii.gz", flair, affine, ORIENTATIONS[random.integers(48)])
    workspace = Workspace(studies)
    version = workspace.versions.get(TUMOR)
    model = Model(TUMOR, version.card.recipe.changed(coarse=None, least_confidence=0.7), torch.device("cpu"), None)
    model._engine = Engine(lambda slices: (slices[:, [1] * 3] / 12 - 0.1).clip(0, 1), 60_000)
    monkeypatch.setattr(segment, "model_of", lambda *_: model)
    view = workspace.studies.view("p1")
    result = Drafter(workspace).draft(TUMOR, view, version, "cpu")
    (notice,) = (one for one in result.summary()["notices"] if one["kind"] == "possible_lesion")
    (place,) = notice["places"]
    assert place["ras_mm"] == pytest.approx(apply_affine(affine, [48.5, 48.5, 34.5]), abs=0.8)
    assert "right, anterior, superior" in notice["text"]
    assert not result.label.volume.canonical().voxels[40:].any()
    assert Drafter(workspace).draft(TUMOR, view, version, "cpu").notices == result.notices


def test_a_piece_gets_no_side_or_level_along_an_axis_on_which_the_brain_is_cut():
    whole, piece = example_of(TUMOR, 1, (72, 72, 64)).scan, PossibleLesion(0.1, np.zeros(3), np.full(3, 0.1))

    def text(part):
        channels = tuple(one[part] for one in whole.channels)
        scan = Scan(channels, Grid(channels[0].shape, whole.grid.affine))
        return next(notices.possible_lesions([piece], scan, scan.grid))["text"]

    assert "ml, left, posterior, inferior, at RAS" in text(np.s_[:])
    assert "ml, posterior, inferior, at RAS" in text(np.s_[36:])
    assert "ml, left, posterior, at RAS" in text(np.s_[..., 32:])


def test_a_scan_or_a_mask_that_is_cut_off():
    example = example_of(TUMOR, 1, (64, 64, 48))

    def texts(slices, marked=True, task=TUMOR, **gaps):
        channels, mask = [one[..., slices] for one in example.scan.channels], example.label.voxels[..., slices]
        scan = Scan(tuple(channels), Grid(mask.shape, example.scan.grid.affine), large_gaps=gaps)
        return " ".join(notice["text"] for notice in notices.cut_off(task, scan, mask * marked))

    assert texts(np.s_[:]) == texts(np.s_[:24], task=VESSEL) == ""
    assert "mask reaches the edge" in texts(np.s_[:24])
    assert "ends inside the brain" in texts(np.s_[:24], marked=False)
    assert "FLAIR misses 33%" in texts(np.s_[:], flair=1 / 3)


@pytest.mark.parametrize(("kept", "cut"), [(64, False), (32, True)])
def test_missing_slices_that_were_left_blank_count_as_cut_off(kept, cut):
    whole = example_of(TUMOR, 1, (72, 72, 64)).scan
    scan = Scan(tuple(channel * (np.arange(64) < kept) for channel in whole.channels), whole.grid)
    assert bool(list(notices.cut_off(TUMOR, scan, np.zeros(scan.grid.shape)))) == cut


def test_only_slices_over_7_mm_apart_are_called_thick():
    grids = {name: Grid((9, 9, 9), AFFINE @ np.diag([1, 1, mm / 2, 1])) for name, mm in (("flair", 9), ("t2", 7.2))}
    (notice,) = notices.thick_slices(grids)
    assert "of the FLAIR lie up to 9 mm" in notice["text"]
