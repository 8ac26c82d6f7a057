"""Making a run's candidate from its folds' weights, and judging it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vessel_tumor.learning.metrics import Overlap
from vessel_tumor.learning.model import Model
from vessel_tumor.store.models.cards import CaseUse, Comparison, PatientScores, Scores
from vessel_tumor.tasks import Task
from vessel_tumor.training.folds import Fold, Weights, blend
from vessel_tumor.training.promotion import (
    FEWEST_PATIENTS,
    PairedScores,
    Verdict,
    judge,
    judge_first,
    large_shift,
    too_few_patients,
    untested_shift,
)
from vessel_tumor.training.validation import Scored, ValidationCase, by_patient

# How far the candidate may lie from the parent's weights, towards the trained ones. Half-way forgets far less, so all
# the way must remove this share of the error that half-way leaves, as it does where a team has its own convention.
CAUTIOUS, BOLD = 0.5, 1.0
WORTH_FORGETTING = 0.2
Results = list[tuple[ValidationCase, Scored]]


@dataclass(frozen=True)
class Validation:
    """How some weights did on patients that they had not learned from."""

    task: Task
    served_id: str | None
    results: Results
    served: Results

    @cached_property
    def paired(self) -> PairedScores:
        return PairedScores(self.task, by_patient(self.served), by_patient(self.results))

    @property
    def error(self) -> float:
        """1 - the mean Dice over the patients and regions."""
        return 1 - float(self.paired.means(self.paired.candidate).mean())

    @property
    def uses(self) -> list[CaseUse]:
        return [case.use for case, _ in self.results]

    @property
    def scores(self) -> Scores:
        return _pooled(self.task, self.results).dice() if self.results else {}

    def verdict(self) -> Verdict:
        assert self.served_id
        return judge(self.paired, self.served_id)

    def comparison(self) -> Comparison | None:
        if self.served_id is None or not self.results:
            return None
        paired = self.paired
        patients = {
            name: PatientScores(
                rival=paired.served[name].dice(),
                own=own.dice(),
                unmarked=tuple(region for region in self.task.regions if not own.is_labelled(region)),
            )
            for name, own in paired.candidate.items()
        }
        return Comparison(rival=self.served_id, scores=_pooled(self.task, self.served).dice(), patients=patients)


def _pooled(task: Task, results: Results) -> Overlap:
    return sum((scored.with_label for _, scored in results), Overlap(task))


def _score(cases: Sequence[ValidationCase], model: Model | None) -> Results:
    return [(case, case.score(model)) for case in cases]


def choose_share(
    task: Task,
    served_id: str,
    folds: Sequence[Fold],
    parent: Weights,
    trained: Sequence[Weights],
    model_with: Callable[[Weights], Model],
    *,
    adds_class: bool,
) -> tuple[float, Validation]:
    """Return how far to go from the parent's weights, with the folds' evidence for going that far."""
    served = _score([case for fold in folds for case in fold.scored], None)
    # An added class starts as absent, and short of the whole way it is so still.
    found, least = {}, BOLD if adds_class else CAUTIOUS
    for share in {least, BOLD} if served else {least}:
        results: Results = []
        for fold, weights in zip(folds, trained, strict=True):
            results += _score(fold.scored, model_with(blend(parent, [weights], share))) if fold.scored else []
        found[share] = Validation(task, served_id, results, served)
    cautious, bold = found[least], found.get(BOLD)
    if bold and bold.verdict().serve and bold.error < (1 - WORTH_FORGETTING) * cautious.error:
        return BOLD, bold
    return least, cautious


def validate(task: Task, served_id: str | None, cases: Sequence[ValidationCase], model: Model) -> Validation:
    return Validation(task, served_id, _score(cases, model), _score(cases, None) if served_id else [])


def first_verdict(evidence: Validation, training_dice: Mapping[str, float]) -> Verdict:
    """Judge a candidate that has no served version to beat."""
    task = evidence.task
    if evidence.results or task.validation:
        return judge_first(task, evidence.scores)
    # A label of a few slices has no slab to spare, and the task must still get its first model.
    return judge_first(task, {**training_dice}, "its own training patches, since nothing could be held out")


def final_verdict(
    evidence: Validation, candidate: Model, unlabelled: Sequence[ValidationCase], patients: int, *, is_scored: bool
) -> Verdict:
    """Judge the candidate against the served version by the evidence, and then by its own masks.

    `patients` is how many could have been evidence. Unless it `is_scored`, the evidence is that of its folds.
    """
    assert evidence.served_id
    task = evidence.task
    if not evidence.results:
        lacking = Verdict(False, "It needed all its patients to learn from, so none could test it. Label two more.")
        return too_few_patients(task, evidence.served_id, patients) if patients < FEWEST_PATIENTS else lacking
    verdict = evidence.verdict()
    if not verdict.serve:
        return verdict
    cases = [case for case, _ in evidence.results]
    own = evidence if is_scored else replace(evidence, results=_score(cases, candidate))
    if own.paired.gains.mean() <= 0:
        return Verdict(
            False, f"{verdict.reason} But its final weights are no better even on patients that they learned."
        )
    moved, explained = (
        sum((scored.with_served for _, scored in results), Overlap(task))
        for results in (_score(unlabelled, candidate), own.results)
    )
    if shift := large_shift(task, moved, explained) or untested_shift(task, moved + explained, evidence.scores):
        return Verdict(False, f"{verdict.reason} But {shift}. Look at its masks, and serve it if they are right.")
    return verdict
