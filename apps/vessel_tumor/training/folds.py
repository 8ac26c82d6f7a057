"""Splitting a run so that each patient who is evidence is scored by weights that did not learn from them.

From trained weights, two folds each leave out half of those patients. The candidate is the mean of both folds' weights
and the parent's, so every label is used twice: once to teach, and once to test.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from vessel_tumor.training.data import TrainingCase, TrainingData
from vessel_tumor.training.plan import Plan
from vessel_tumor.training.promotion import FEWEST_PATIENTS
from vessel_tumor.training.validation import ValidationCase

# With this many patients who never train, no other need be left out.
ENOUGH_HELD_OUT = 4
# A network that starts afresh gives patients up for testing only if it keeps this many.
FEWEST_TO_LEARN_FROM = 4
Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Fold:
    scored: list[ValidationCase]
    # The places in the bank of the cases that it does not learn from.
    left_out: list[int]


def folds_of(data: TrainingData, plan: Plan) -> list[Fold]:
    """Return one fold, whose weights are the candidate, or two, whose weights are to be averaged."""
    # Empty labels come last, so that each fold gets its share of those that can show a gain.
    patients = list(dict.fromkeys(case.patient for case in sorted(data.scored, key=lambda case: case.is_empty)))
    trained = {case.patient for case in data.cases}
    held_out = [patient for patient in patients if patient not in trained]

    def fold(scored: Sequence[str], *, leave_out: bool = True) -> Fold:
        places = [place for case in data.cases if leave_out and case.patient in scored for place in case.places]
        return Fold([case for case in data.scored if case.patient in scored], [*data.withdrawn, *places])

    if not plan.rival:
        # Slabs count only until whole patients can.
        return [fold(held_out if len(held_out) >= FEWEST_PATIENTS else patients, leave_out=False)]
    if rests_on_held_out(data) or held_out == patients or len(patients) < FEWEST_PATIENTS:
        return [fold(held_out)]
    ordered = [*held_out, *(patient for patient in patients if patient in trained)]
    if plan.distils:
        wanted = [fold(ordered[::2]), fold(ordered[1::2])]
    else:
        # Networks that began apart cannot be averaged, so these patients are lost to training.
        tested = ordered[: max(FEWEST_PATIENTS, len(held_out), len(ordered) // 3)]
        wanted = [fold(tested if len(trained - {*tested}) >= FEWEST_TO_LEARN_FROM else held_out)]
    return wanted if all(data.bank.has_foreground_without(one.left_out) for one in wanted) else [fold(held_out)]


def rests_on_held_out(data: TrainingData) -> bool:
    """Return whether so many patients never train that no other is evidence."""
    return len({case.patient for case in data.scored} - {case.patient for case in data.cases}) >= ENOUGH_HELD_OUT


def cases_learned(data: TrainingData, folds: Sequence[Fold]) -> list[TrainingCase]:
    """Return the cases that at least one fold learns from."""
    return [case for case in data.cases if any({*case.places}.isdisjoint(fold.left_out) for fold in folds)]


def blend(parent: Weights, trained: Sequence[Weights], share: float) -> dict[str, torch.Tensor]:
    """Return weights that lie `share` of the way from the parent's to the mean of the trained ones."""
    return {
        name: start.lerp(torch.stack([one[name] for one in trained]).mean(0), share)
        if start.is_floating_point()
        else trained[0][name]
        for name, start in parent.items()
    }
