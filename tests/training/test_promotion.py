"""The rule for serving a candidate, on masks whose scores are known."""

import numpy as np
import pytest

from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.learning.metrics import Overlap
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.promotion import PairedScores, judge, large_shift, patients_needed, untested_shift

LABEL = np.repeat(np.array([0, 1, 2, 3], np.uint8), 1000).reshape(4, 10, 100)


def overlap(necrotic=0, edema=0, enhancing=0):
    """A mask that misses this many voxels of each class's thousand."""
    mask = LABEL.copy().reshape(4, -1)
    for value, missed in enumerate((necrotic, edema, enhancing), 1):
        mask[value, :missed] = 0
    return Overlap.of(TUMOR, mask.reshape(LABEL.shape), LABEL)


def verdict(served, candidate):
    return judge(PairedScores(TUMOR, dict(enumerate(served)), dict(enumerate(candidate))), "v1")


def test_one_patient_is_no_evidence_however_large_the_gain():
    serve, reason = verdict([overlap(900, 900, 900)], [overlap()])
    assert not serve
    assert "Label 1 more patient," in reason


def test_a_small_gain_needs_more_patients_than_a_large_one():
    small, large, better = overlap(130, 130, 130), overlap(300, 300, 300), overlap(100, 100, 100)
    assert verdict([large] * 2, [better] * 2).serve
    serve, reason = verdict([small] * 2, [better] * 2)
    assert not serve
    assert "About 2 more patients" in reason
    assert verdict([small] * 4, [better] * 4).serve


def test_a_gain_that_one_patient_gives_and_the_others_lose_is_not_served():
    served = [overlap(500, 500, 500), *[overlap()] * 3]
    serve, reason = verdict(served, [overlap(), *[overlap(100, 100, 100)] * 3])
    assert not serve
    assert "worse on 3 of them" in reason


@pytest.mark.parametrize(
    ("gains", "needed"),
    [
        ([0.009, 0.004, -0.005, 0.006, 0.003, 0.002], 6),
        ([0.4, 0.004, -0.005, 0.006, 0.003, -0.002], 6),
        ([0.15, 0.15, 0.1, -0.1, -0.05, 0.0], 9),
        ([0.15, 0.15, 0.1, -0.2, -0.1, 0.0], None),
        ([0.3, *[-0.005] * 5], None),
        ([0.2, 0.03], 2),
        ([0.2, -0.02], None),
    ],
    ids=["steady", "one rescued", "erratic", "too erratic", "only one gains", "both gain", "one of two loses"],
)
def test_the_gains_must_rule_out_a_loss_on_other_patients(gains, needed):
    assert patients_needed(np.array(gains)) == needed


@pytest.mark.parametrize("count", [3, 4, 6, 12])
@pytest.mark.parametrize("spread", [0.01, 0.03, 0.1])
def test_a_candidate_that_loses_two_points_is_rarely_enough(count, spread):
    drawn = np.random.default_rng(count).normal(-0.02, spread, (300, count))
    assert np.mean([patients_needed(gains) == count for gains in drawn]) < 0.12


def test_a_better_mean_does_not_excuse_a_worse_region():
    serve, reason = verdict([overlap(800, 800, 0)] * 6, [overlap(0, 0, 60)] * 6)
    assert not serve
    assert "on the enhancing" in reason


def test_large_gains_on_a_few_patients_do_not_excuse_losses_on_most():
    served, candidate = [overlap(800, 800, 800)] * 2 + [overlap()] * 4, [overlap()] * 2 + [overlap(60, 60, 60)] * 4
    serve, reason = verdict(served, candidate)
    assert not serve
    assert "worse on 4 of them" in reason


def test_gains_on_scans_that_the_served_version_refuses_do_not_hide_losses_on_the_others():
    refused = [overlap(1000, 1000, 1000)] * 3
    assert not verdict(refused + [overlap()] * 3, [overlap(100, 100, 100)] * 6).serve
    assert verdict(refused + [overlap(100, 100, 100)] * 3, [overlap(100, 100, 100)] * 6).serve


def without(value, specks):
    """A patient whose label lacks this class, or all for None, and a perfect mask with so many false voxels."""
    label = LABEL * ~np.isin(LABEL, value or (1, 2, 3))
    mask = label.copy()
    mask[0, 0, :specks] = value or 2
    return Overlap.of(TUMOR, mask, label)


def test_a_speck_that_vanishes_where_a_label_marks_nothing_is_no_gain():
    served, candidate = [overlap(800, 800, 0)] * 5, [overlap(0, 0, 60)] * 5
    assert "on the enhancing" in verdict([*served, without(3, 3)], [*candidate, without(3, 0)]).reason
    assert "no better" in verdict([overlap(), *[without(3, 3)] * 2], [overlap(), *[without(3, 0)] * 2]).reason
    serve, reason = verdict([served[0], *[without(None, 3)] * 2], [overlap(), *[without(None, 0)] * 2])
    assert not serve
    assert "There is 1." in reason


def test_a_new_false_find_on_a_healthy_scan_is_a_loss():
    served, candidate = [overlap(300, 300, 300)] * 2 + [without(None, 0)], [overlap()] * 2
    assert verdict(served, [*candidate, without(None, 0)]).serve
    assert "it loses" in verdict(served, [*candidate, without(None, 90)]).reason


@pytest.mark.parametrize("seed", range(3))
def test_a_candidate_that_is_only_as_good_is_rarely_served(seed):
    random = np.random.default_rng(seed)
    overlaps = [overlap(missed, missed, missed) for missed in range(100, 160, 4)]

    def drawn(count):
        return [overlaps[index] for index in random.integers(len(overlaps), size=count)]

    assert np.mean([verdict(drawn(count), drawn(count)).serve for count in (2, 3, 4, 6) * 25]) < 0.12


def test_a_large_shift_on_unlabelled_cases_waits_for_a_person():
    mask = tumor_phantom(1)[1].voxels
    same = Overlap.of(TUMOR, mask, mask)
    assert large_shift(TUMOR, same, same) is None
    assert "of the served version's volume" in large_shift(TUMOR, Overlap.of(TUMOR, mask * (mask != 2), mask), same)
    assert "Dice" in large_shift(TUMOR, Overlap.of(TUMOR, np.roll(mask, 10, 0), mask), same)


def test_outlines_do_not_vouch_for_a_change_inside_them():
    served = tumor_phantom(1)[1].voxels
    changed = Overlap.of(TUMOR, np.where(served == 3, 1, served), served)
    assert "which no label tested" in untested_shift(TUMOR, changed, ["whole_tumor"])
    assert untested_shift(TUMOR, changed, TUMOR.regions) is None
    assert untested_shift(TUMOR, Overlap.of(TUMOR, served, served), ["whole_tumor"]) is None
