"""The rule for serving a candidate: it must beat the served version on whole patients that neither has learned."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from vessel_tumor.imaging.names import title_of
from vessel_tumor.learning.metrics import Overlap, as_number, mean_over_regions
from vessel_tumor.tasks import Task

FEWEST_PATIENTS = 2
# More patients than this add little certainty, and cost a run its minutes.
MOST_SCORED_PATIENTS = 12
# The mean gain must reach the second in any case. A few patients seldom include a kind that is harmed, so until there
# are this many, it must also reach the first over the square of their number.
MARGIN_OF_FEW, LEAST_MARGIN, ENOUGH_PATIENTS = 0.2, 0.002, 6
# How sure it must be that other patients lose no more than a region may.
CONFIDENCE = 0.9
# The mean Dice that a region may lose. A class that is only what is left of a region is smaller, and varies more.
MOST_LOST_BY_REGION, MOST_LOST_BY_CLASS = 0.01, 0.03
# A model below this mean Dice has not learned, whatever it is compared with.
LEAST_DICE = 0.3
# On unlabelled cases: the factor by which the marked volume may change, and how much less the two versions may agree
# there than on the labelled ones.
LARGEST_VOLUME_FACTOR, MOST_UNEXPLAINED = 1.35, 0.2
# A region with less of the marked voxels is a few specks, whose Dice says nothing.
LEAST_SHARE = 0.05


class Verdict(NamedTuple):
    serve: bool
    reason: str


@dataclass(frozen=True)
class PairedScores:
    """By patient, the overlap of the served version's masks with their labels, and that of the candidate's.

    Where a label lacks a region, one false voxel makes its Dice 0 in place of 1. So that can show harm, but no gain.
    """

    task: Task
    served: Mapping[str, Overlap]
    candidate: Mapping[str, Overlap]

    def means(self, overlaps: Mapping[str, Overlap]) -> np.ndarray:
        """Return the mean Dice over the regions that the label marks, for each patient whose label marks any."""
        by_patient = (
            {name: dice for name, dice in overlaps[patient].dice().items() if overlap.is_labelled(name)}
            for patient, overlap in self.candidate.items()
        )
        return np.array([mean_over_regions(self.task, scores) for scores in by_patient if scores])

    @property
    def gains(self) -> np.ndarray:
        return self.means(self.candidate) - self.means(self.served)

    def losses(self) -> dict[str, float]:
        """Return the mean Dice that each region and class loses, over the patients whose labels give it."""
        lost: dict[str, list[float]] = {}
        for patient, overlap in self.candidate.items():
            marked, labelled = self.served[patient].volumes
            # The gain on one scan that the served version refuses would hide losses on many that it serves.
            if labelled and not marked:
                continue
            before = self.served[patient].dice()
            for name, dice in overlap.dice().items():
                loss = as_number(before[name]) - as_number(dice)
                if loss > 0 or overlap.is_labelled(name):
                    lost.setdefault(name, []).append(loss)
        return {name: float(np.mean(values)) for name, values in lost.items()}


def judge_first(task: Task, scores: Mapping[str, float | None], data: str = "held-out data") -> Verdict:
    """Decide on a task's first model, which need only have learned something. `data` says what the scores are of."""
    if not scores:
        return Verdict(False, "No labelled data is left that it was not trained on. Label another case.")
    mean = mean_over_regions(task, scores)
    # Regions that are rightly empty score 1, so the floor also looks at what is marked.
    marked = max(scores.get(list(task.regions)[index]) or 0 for index in task.roots)
    if min(mean, marked) < LEAST_DICE:
        return Verdict(False, f"Mean Dice {mean:.3f} on {data}: too little learned. Train for longer.")
    return Verdict(True, f"Mean Dice {mean:.3f} on {data}.")


def _patients(task: Task, more: int) -> str:
    return f"{more} more patient{'s' if more > 1 else ''}{' for the validation set' if task.validation else ''}"


def too_few_patients(task: Task, served_id: str, count: int) -> Verdict:
    return Verdict(
        False,
        f"A comparison takes at least {FEWEST_PATIENTS} patients whose labels mark something, and whom neither it nor "
        f"the served version {served_id} has learned from. There {'is 1' if count == 1 else f'are {count}'}. "
        f"Label {_patients(task, FEWEST_PATIENTS - count)}, and train again.",
    )


def patients_needed(gains: np.ndarray) -> int | None:
    """Return how many patients with gains like these would earn promotion, or None if more than a run scores.

    Retraining gains a little on most patients and much on a few, so a handful can seldom prove its gain. They can show
    that it does no harm.
    """
    # The best gain counts only as the second best. One label must not outvote the others, and one rescued patient
    # must not widen the interval as if they were a sign of harm.
    capped = np.minimum(gains, np.sort(gains)[-2])
    counts = np.arange(len(gains), max(len(gains), MOST_SCORED_PATIENTS) + 1)
    lower_bounds = capped.mean() - stdtrit(counts - 1, CONFIDENCE) * capped.std(ddof=1) / np.sqrt(counts)
    margins = np.where(counts < ENOUGH_PATIENTS, MARGIN_OF_FEW / counts**2, LEAST_MARGIN)
    enough = (capped.mean() >= 0) & (lower_bounds >= -MOST_LOST_BY_REGION) & (gains.mean() >= margins)
    return int(counts[enough][0]) if enough.any() else None


def judge(scores: PairedScores, served_id: str) -> Verdict:
    """Decide on a candidate from its paired scores, and say what would settle a doubt."""
    task, gains = scores.task, scores.gains
    if (count := len(gains)) < FEWEST_PATIENTS:
        return too_few_patients(task, served_id, count)
    gain, own = float(gains.mean()), float(scores.means(scores.candidate).mean())
    found = f"Mean Dice {own:.3f} on {count} unseen patients, against {own - gain:.3f} for {served_id}"
    if own < LEAST_DICE:
        return Verdict(False, f"{found}: too little learned. Train for longer.")
    if gain < LEAST_MARGIN:
        return Verdict(False, f"{found}: no better. More labels or more minutes may help.")
    for name, lost in scores.losses().items():
        if lost > (MOST_LOST_BY_REGION if name in task.regions else MOST_LOST_BY_CLASS):
            return Verdict(False, f"{found}, but it loses {lost:.3f} on the {title_of(name).lower()}.")
    needed = patients_needed(gains)
    # The patients who get labelled are those that the served version doubts, so a few large gains overstate the rest.
    if needed is None or np.median(gains) < -MOST_LOST_BY_REGION:
        worse = np.count_nonzero(gains < 0)
        return Verdict(False, f"{found}, but it is worse on {worse} of them. More labels or more minutes may help.")
    if needed > count:
        return Verdict(False, f"{found}: that may be chance. About {_patients(task, needed - count)} would settle it.")
    return Verdict(True, f"{found}.")


def large_shift(task: Task, unlabelled: Overlap, labelled: Overlap) -> str | None:
    """Say how far the candidate departs from the served version on unlabelled cases, if a person should look first.

    Each overlap is of the candidate's masks with the served version's.
    """
    new, old = unlabelled.volumes
    if max(new, old) > LARGEST_VOLUME_FACTOR * min(new, old):
        return (
            f"on unlabelled cases it marks {new / old:.0%} of the served version's volume"
            if old
            else "it marks unlabelled cases that the served version leaves empty"
        )
    explained = labelled.dice()
    for name, dice in unlabelled.dice().items():
        if name in task.regions and as_number(dice) < as_number(explained.get(name)) - MOST_UNEXPLAINED:
            return (
                f"on unlabelled cases its {title_of(name).lower()} has a Dice of {dice:.2f} with the served version's"
            )
    return None


def untested_shift(task: Task, agreement: Overlap, tested: Collection[str]) -> str | None:
    """Say if a region that no label `tested` has changed far more than the outline has.

    `agreement` is the overlap of the candidate's masks with the served version's.
    """
    scores = agreement.dice()
    least = as_number(scores[next(iter(task.regions))]) - MOST_UNEXPLAINED
    for name in (name for name in task.regions if name in scores and name not in tested):
        if as_number(scores[name]) < least and agreement.share_of(name) >= LEAST_SHARE:
            return (
                f"its {title_of(name).lower()}, which no label tested, "
                f"has a Dice of {scores[name]:.2f} with the served version's"
            )
    return None
