"""Correcting masks by clicks and scribbles, on generated lesions and vessels."""

from unittest.mock import Mock

import numpy as np
import pytest
from scipy import ndimage

from clicker import next_click
from harness import dice
from vessel_tumor.annotation.clicks import correction
from vessel_tumor.annotation.clicks.correction import correct_labels
from vessel_tumor.annotation.clicks.gestures import apply_per_axis
from vessel_tumor.annotation.clicks.lattice import Lattice
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.tasks.editing import new_task

SHAPE = (84, 72, 60)
PLACES = np.moveaxis(np.indices(SHAPE), 0, -1)
NECROSIS, EDEMA, ENHANCING, OUTLINE = 1, 2, 3, 4
# By class, in the order of the task's sequences.
BRIGHTNESS = np.array([(100, 100, 100, 100), (65, 150, 200, 70), (95, 175, 170, 88), (190, 160, 150, 90)])


def ball(centre, radius):
    return np.linalg.norm(PLACES - centre, axis=-1) <= radius


def tube(start, stop, radius):
    way = np.subtract(stop, start)
    along = ((PLACES - start) @ way / (way @ way)).clip(0, 1)
    return np.linalg.norm(PLACES - start - along[..., None] * way, axis=-1) <= radius


HEAD = (np.abs(PLACES - np.array(SHAPE) / 2) < np.array(SHAPE) / 2 - 7).all(axis=-1)
MIDDLE, LOBE, ASIDE = (32, 36, 30), (50, 36, 30), (68, 18, 16)
BODY = (2 * ball(MIDDLE, 15) + ball(MIDDLE, 9) - 2 * ball(MIDDLE, 5)).astype(np.uint8)
EXTRA = ball(LOBE, 9) & (BODY == 0)
LOBED = BODY + np.uint8(EDEMA) * EXTRA
TRUNK = tube((20, 9, 30), (20, 63, 30), 3.2)
BRANCH = tube((20, 36, 30), (70, 46, 34), 1.6) & ~TRUNK
CENTRE_LINE = tube((20, 36, 30), (70, 46, 34), 0.7) & ~TRUNK
ON_BRANCH = (45, 41, 32)


def evidence_of(task: Task, channels, draft, spacing, recipe="default", measured=True) -> Evidence:
    """Of a model that is sure of its draft."""
    grid = Grid(draft.shape, np.diag([*spacing, 1.0]), measured)
    prepared = prepare(Scan(tuple(channels), grid), task.recipes[recipe].preparation)
    regions = [ndimage.gaussian_filter(1.0 * np.isin(draft, task.values_of(name)), 0.7) for name in task.regions]
    return Evidence.of(prepared, np.stack([prepared.to_working(region) for region in regions]), grid)


def noisy(image):
    return HEAD * ndimage.gaussian_filter(image + np.random.default_rng(0).normal(0, 30, SHAPE), 0.7)


def glioma(truth, draft, step=1, lacking=(), **options) -> Evidence:
    channels = [noisy(BRIGHTNESS[truth, index]) * (name not in lacking) for index, name in enumerate(TUMOR.sequences)]
    return evidence_of(TUMOR, [one[..., ::step] for one in channels], draft[..., ::step], (1, 1, step), **options)


def angiogram(vessels, draft, size=0.6, **options) -> Evidence:
    return evidence_of(VESSEL, [noisy(100 + 250.0 * vessels)], draft, (size,) * 3, **options)


def steps(*clicks):
    return [{value: np.array([at])} for value, at in clicks]


@pytest.fixture(scope="module")
def missed_lobe():
    return glioma(LOBED, BODY)


@pytest.fixture(scope="module")
def missed_branch():
    return angiogram(TRUNK | BRANCH, TRUNK)


def test_a_click_adds_a_lobe_that_the_model_was_sure_of_missing(missed_lobe):
    draft = BODY.copy()
    result = correct_labels(TUMOR, missed_lobe, draft, steps((EDEMA, (53, 36, 30))))
    changed = result != BODY
    assert np.mean(result[EXTRA] == EDEMA) > 0.75
    assert not changed[~ball(LOBE, 15) | (BODY > 0)].any()
    assert ndimage.label(changed, np.ones((3, 3, 3)))[1] == 1
    assert np.array_equal(draft, BODY)


def test_a_click_removes_a_false_bulge_and_keeps_the_tumour():
    result = correct_labels(TUMOR, glioma(BODY, LOBED), LOBED, steps((0, (53, 36, 30))))
    assert np.mean(result[EXTRA] == 0) > 0.75
    assert np.array_equal(result[ball(MIDDLE, 12)], BODY[ball(MIDDLE, 12)])


def test_a_click_on_the_edge_of_a_false_piece_removes_just_that(missed_lobe):
    edited = BODY + np.uint8(EDEMA) * ball(ASIDE, 6)
    assert np.array_equal(correct_labels(TUMOR, missed_lobe, edited, steps((0, (68, 18, 21)))), BODY)
    vouched = correct_labels(TUMOR, missed_lobe, edited, steps((EDEMA, (68, 18, 13)), (0, (68, 18, 21))))
    assert vouched[ball((68, 18, 13), 2)].all()


def test_a_click_clears_a_healthy_scan():
    draft = np.uint8(EDEMA) * ball(MIDDLE, 12)
    assert not correct_labels(TUMOR, glioma(0 * draft, draft), draft, steps((0, (34, 35, 31)))).any()


def test_a_second_click_takes_back_part_of_the_first(missed_lobe):
    first, second = (EDEMA, (51, 33, 30)), (0, (53, 41, 30))
    assert correct_labels(TUMOR, missed_lobe, BODY, steps(first))[ball(second[1], 2)].all()
    result = correct_labels(TUMOR, missed_lobe, BODY, steps(first, second))
    assert not result[ball(second[1], 2)].any()
    assert result[ball(first[1], 2)].all()


def test_seeds_that_are_right_already_change_nothing(missed_lobe):
    right = steps((0, (53, 36, 30)), (NECROSIS, MIDDLE), (0, (2, 2, 2)))
    for given in (right, [{EDEMA: np.zeros((0, 3), int)}], []):
        assert np.array_equal(correct_labels(TUMOR, missed_lobe, BODY, given), BODY)


def test_each_click_is_worked_out_once_and_earlier_requests_do_not_matter(monkeypatch):
    clicks = steps((EDEMA, (53, 36, 30)), (0, (53, 41, 30)), (ENHANCING, (44, 36, 30)))
    evidence, asked = glioma(LOBED, BODY), Mock(wraps=correction.lesion_patch)
    monkeypatch.setattr(correction, "lesion_patch", asked)
    for count in (1, 2, 3, 2):
        correct_labels(TUMOR, evidence, BODY, clicks[:count])
    assert asked.call_count == 3
    # Without its first click, and then on another mask.
    for mask in (BODY, np.roll(BODY, 2, axis=1)):
        fresh = correct_labels(TUMOR, glioma(LOBED, BODY), mask, clicks[1:])
        assert np.array_equal(correct_labels(TUMOR, evidence, mask, clicks[1:]), fresh)


@pytest.mark.parametrize("contrasts", [[100], [-30], [0, 10, 0, 0, 90]], ids=["bright", "dark", "in a fifth sequence"])
def test_a_teams_own_lesion_is_drawn_from_an_empty_mask(contrasts):
    task = new_task("cysts", [f"echo{letter}" for letter in "abcde"[: len(contrasts)]], ["wall", "cyst"], ["*"])
    cyst, empty = ball(MIDDLE, 10), np.zeros(SHAPE, np.uint8)
    evidence = evidence_of(task, [noisy(100.0 + contrast * cyst) for contrast in contrasts], empty, (1, 1, 1))
    result = correct_labels(task, evidence, empty, steps((2, MIDDLE)))
    assert dice(result == 2, cyst) > 0.8


def test_a_click_leaves_alone_a_class_beside_its_own():
    task = new_task("cysts", ["t2"], ["wall", "cyst"], ["*"])
    cyst = ball(MIDDLE, 10)
    draft = np.uint8(cyst & (PLACES[..., 0] < 28))
    evidence = evidence_of(task, [noisy(100.0 + 100 * cyst)], draft, (1, 1, 1))
    result = correct_labels(task, evidence, draft, steps((2, (35, 36, 30))))
    assert np.array_equal(result == 1, draft)
    assert np.mean(result[cyst & (draft == 0)] == 2) > 0.7


def test_a_stroke_longer_than_the_network_sees_is_extended_at_both_ends():
    lesion = np.uint8(EDEMA) * tube((14, 36, 30), (70, 36, 30), 5)
    evidence = evidence_of(TUMOR, [noisy(one) for one in BRIGHTNESS.T[:, lesion]], 0 * lesion, (2, 2, 2))
    result = correct_labels(TUMOR, evidence, 0 * lesion, [{EDEMA: np.argwhere(tube((14, 36, 30), (70, 36, 30), 0.5))}])
    for end in (np.s_[14:22], np.s_[62:70]):
        assert np.mean(result[end][lesion[end] > 0] == EDEMA) > 0.9
    assert not result[~tube((14, 36, 30), (70, 36, 30), 18)].any()


@pytest.mark.parametrize("seed", range(5))
def test_the_lattice_puts_the_mask_and_the_beliefs_where_they_are(seed):
    rng = np.random.default_rng(seed)
    spacing, centre = rng.uniform(0.6, 2.5, 3), rng.integers(25, 40, 3)
    blob = np.uint8(EDEMA) * (np.linalg.norm((PLACES - centre) * spacing, axis=-1) < 9)
    evidence = evidence_of(TUMOR, [noisy(one) for one in BRIGHTNESS.T[:, blob]], blob, spacing)
    lattice = Lattice.round((centre + rng.integers(-4, 5, 3))[None, ::-1], evidence.grid)
    for on_lattice in (lattice.class_shares(blob.T, 5)[EDEMA], lattice.sample(evidence, evidence.beliefs)[0]):
        back = np.zeros(SHAPE)
        back.T[lattice.box] = apply_per_axis(on_lattice, lattice.to_scan(lattice.box))
        assert np.abs((ndimage.center_of_mass(back) - centre) * spacing).max() < 0.15


def test_a_stroke_is_extended_to_the_whole_error(missed_lobe):
    result = correct_labels(TUMOR, missed_lobe, BODY, [{EDEMA: np.argwhere(tube((51, 36, 30), (57, 36, 30), 1))}])
    assert np.mean(result[EXTRA] == EDEMA) > 0.75
    assert np.count_nonzero((result != BODY)[~ball(LOBE, 15)]) < 10


@pytest.mark.parametrize(
    ("step", "options", "outline"),
    [
        pytest.param(5, {}, False, id="thick slices"),
        pytest.param(1, {"measured": False}, False, id="unmeasured"),
        pytest.param(1, {"recipe": "paper"}, False, id="resized slices"),
        pytest.param(1, {"lacking": ("t1c", "t1")}, False, id="classes with one belief"),
        pytest.param(1, {"lacking": ("t1c", "t1")}, True, id="outline with one belief"),
        pytest.param(1, {}, True, id="outline with three"),
    ],
)
def test_a_lobe_is_added_in_other_kinds_of_scan(step, options, outline):
    evidence = glioma(LOBED, BODY, step, **options)
    if "lacking" in options:
        evidence = Evidence(evidence.prepared, evidence.beliefs[:1], evidence.grid)
    draft, value = (np.uint8(OUTLINE) * (BODY > 0), OUTLINE) if outline else (BODY, EDEMA)
    result = correct_labels(TUMOR, evidence, draft[..., ::step], steps((value, (53, 36, 30 // step))))
    assert np.mean(result[EXTRA[..., ::step]] == value) > 0.65
    assert not (result != draft[..., ::step])[~ball(LOBE, 16)[..., ::step]].any()


@pytest.mark.parametrize("task", [TUMOR, VESSEL], ids=lambda task: task.name)
def test_every_seed_has_its_class_even_outside_the_head(task, missed_lobe, missed_branch):
    evidence, draft = (missed_branch, TRUNK.astype(np.uint8)) if task.clicks == "tube" else (missed_lobe, BODY)
    corners = np.array([(0, 0, 0), np.array(SHAPE) - 1])
    assert evidence.prepared.box[0].start > 0
    result = correct_labels(task, evidence, draft, [{1: corners}])
    assert result[tuple(corners.T)].all()
    assert not (result != draft)[~ball(corners[0], 12) & ~ball(corners[1], 12)].any()
    sheet, block = np.argwhere(PLACES[..., 2] == 29), np.argwhere(ball((60, 36, 45), 12))
    result = correct_labels(task, evidence, draft, [{0: sheet, 1: block}])
    assert not result[tuple(sheet.T)].any()
    assert (result[tuple(block.T)] == 1).all()


@pytest.mark.parametrize(
    "options", [{}, {"size": 0.001}, {"size": 1.0, "measured": False}, {"recipe": "paper"}], ids=str
)
def test_a_missed_branch_is_followed_along_its_length(options):
    other = tube((40, 14, 14), (70, 14, 20), 1.6)
    evidence = angiogram(TRUNK | BRANCH | other, TRUNK, **options)
    added = (correct_labels(VESSEL, evidence, TRUNK.astype(np.uint8), steps((1, ON_BRANCH))) > 0) & ~TRUNK
    assert added[CENTRE_LINE].mean() > 0.9
    assert added[BRANCH].mean() > 0.65
    assert not added[~tube((20, 36, 30), (70, 46, 34), 4)].any()


def test_a_branch_is_traced_across_its_gaps():
    gaps = np.isin(PLACES[..., 0], (32, 33, 34, 56, 57, 58))
    evidence = angiogram(TRUNK | (BRANCH & ~gaps), TRUNK)
    added = (correct_labels(VESSEL, evidence, TRUNK.astype(np.uint8), steps((1, ON_BRANCH))) > 0) & ~TRUNK
    assert ndimage.maximum_filter(added, 3)[CENTRE_LINE].mean() > 0.9
    assert np.count_nonzero(added & ~tube((20, 36, 30), (70, 46, 34), 4)) < 20


def test_a_background_click_stops_a_followed_branch(missed_branch):
    result = correct_labels(VESSEL, missed_branch, TRUNK.astype(np.uint8), steps((1, (35, 39, 31)), (0, (55, 43, 33))))
    assert result[CENTRE_LINE & (PLACES[..., 0] < 42)].all()
    assert not result[50:].any()


def test_a_click_where_no_vessel_is_does_not_flood(missed_branch):
    result = correct_labels(VESSEL, missed_branch, TRUNK.astype(np.uint8), steps((1, (55, 20, 40))))
    assert 0 < np.count_nonzero(result != TRUNK) < 30


def test_a_false_branch_goes_up_to_its_fork_with_what_hangs_on_it():
    false = BRANCH | tube((55, 43, 33), (60, 25, 40), 1.6)
    draft = (TRUNK | false).astype(np.uint8)
    result = correct_labels(VESSEL, angiogram(draft, draft), draft, steps((0, (35, 39, 31))))
    assert result[TRUNK].mean() > 0.99
    assert not result[26:].any()


def test_a_click_on_a_vessel_drawn_too_wide_trims_it(missed_branch):
    draft = (TRUNK | tube((20, 9, 30), (20, 63, 30), 5.1)).astype(np.uint8)
    result = correct_labels(VESSEL, missed_branch, draft, steps((0, (15, 20, 30))))
    assert result[tube((20, 9, 30), (20, 63, 30), 2.5)].all()
    assert np.count_nonzero(result != draft) > 20
    assert np.array_equal(result[:, 30:], draft[:, 30:])


def test_the_annotator_clicks_the_deepest_point_of_the_largest_error():
    truth = np.uint8(EDEMA) * ball(MIDDLE, 8) + np.uint8(ENHANCING) * ball(ASIDE, 4)
    assert next_click(np.zeros_like(truth), truth, (1, 1, 1)) == (EDEMA, MIDDLE)
    assert next_click(truth + ball(LOBE, 5), truth, (1, 1, 1)) == (0, LOBE)
    assert next_click(truth, truth, (1, 1, 1)) is None
