"""Reading a run's cases, and deciding which of them train, which are evidence, and which wait for a reviewer."""

import random
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import require_known_input
from vessel_tumor.learning.appearance import Traits, oddities, traits_of
from vessel_tumor.learning.model import SLAB_CONTEXT, Model, Prediction
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import Prepared, prepare
from vessel_tumor.learning.threads import work_ahead
from vessel_tumor.options import TrainOptions
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.record import APPROVED
from vessel_tumor.store.models.cards import CaseUse
from vessel_tumor.store.models.holdouts import Holdout
from vessel_tumor.store.models.runs import HeldBack
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example, labels_of, read_example
from vessel_tumor.training.plan import Plan
from vessel_tumor.training.slips import slip_in
from vessel_tumor.training.validation import Cost, ValidationCase

# More patients than this add little certainty, and cost a run its minutes.
MOST_SCORED_PATIENTS = 12
# Labelled cases that are read however late it is. With fewer, a run could seldom earn promotion.
FEWEST_READ = 4
# Unlabelled cases on which the two versions are compared, and further ones on which the parent teaches.
COMPARED_CASES, DISTILLED_CASES = 3, 3
# How many times as long a candidate takes, since the served version may have an 8-bit copy.
WITHOUT_8_BITS = 1.5


@dataclass(frozen=True)
class TrainingCase:
    """What a version's card needs to know of a case that it learned from."""

    use: CaseUse
    patient: str
    # Of each sequence.
    digests: tuple[str, ...]
    sequences: frozenset[str]
    has_parts: bool
    grid: Grid
    traits: Traits
    # Where it is in the bank.
    places: range


class _Draft(NamedTuple):
    """The served version's prediction for a scan, and the seconds that it took."""

    prediction: Prediction
    seconds: float


class TrainingData:
    def __init__(
        self,
        workspace: Workspace,
        task: Task,
        plan: Plan,
        options: TrainOptions,
        folder: Path,
        served: Model | None,
        *,
        hold_out: bool,
    ) -> None:
        """Start empty. `served` is the served version's model. Without `hold_out`, every label trains."""
        self._workspace, self._task, self._plan, self._options = workspace, task, plan, options
        self._folder, self._served, self._hold_out = folder, served, hold_out
        self.bank = PatchBank(folder, plan.recipe, options.seed)
        self.notes: list[str] = []
        self.cases: list[TrainingCase] = []
        # By case id.
        self.held_back: dict[str, HeldBack] = {}
        self.unlabelled: list[ValidationCase] = []
        # How many labelled and unlabelled cases were read, if time cut that short.
        self.cases_read: int | None = None
        self._scored: list[ValidationCase] = []
        self._learned_patients: set[str] = set()
        # By a scan's digest, the first case that had it.
        self._first_with: dict[str, str] = {}

    @property
    def scored(self) -> list[ValidationCase]:
        """The cases of patients whom neither the served version nor the parent has learned from."""
        return [case for case in self._scored if case.patient not in self._learned_patients]

    def read(self, deadline: float, cases_read: int | None, report: Callable[[str], object]) -> None:
        """Read cases until the monotonic `deadline` or, to resume a run, the same number as that read."""
        labelled = list(self._plan.cases)
        # If time runs out, runs with other seeds read other cases.
        random.Random(self._options.seed).shuffle(labelled)
        unlabelled = self._unlabelled_cases()
        # However many labels there are, they must not crowd out the check on unlabelled cases.
        cases = [*labelled[:MOST_SCORED_PATIENTS], *unlabelled, *labelled[MOST_SCORED_PATIENTS:]]
        labelled_ids, taken = {case.id for case in labelled}, 0

        def read_one(case: Case) -> Example | Scan:
            return read_example(self._workspace, self._task, case) if case.id in labelled_ids else self._read_scan(case)

        with closing(work_ahead(read_one, cases)) as readings:
            for count, case in enumerate(cases):
                is_late = count == cases_read if deadline == np.inf else time.monotonic() > deadline
                if is_late and self.bank.has_foreground and taken >= min(len(labelled), FEWEST_READ):
                    self.cases_read = count
                    break
                is_labelled = case.id in labelled_ids
                taken += is_labelled
                report(f"Reading case {taken} of {len(labelled)}" if is_labelled else "Reading unlabelled cases")
                try:
                    found = next(readings).result()
                    if isinstance(found, Example):
                        self._add(case, found)
                    else:
                        self._add_unlabelled(case, found)
                except Refusal as refusal:
                    if is_labelled:
                        self.notes.append(f"Skipped {case.id}: {refusal}")
        if taken < len(labelled):
            self.notes.append(f"There was time to read only {taken} of {len(labelled)} cases. Allow more minutes.")
        if not self.bank.has_foreground:
            raise Conflict(" ".join([f"No usable {self._task.name} label marks anything to learn.", *self.notes]))

    def _unlabelled_cases(self) -> list[Case]:
        if not self._served:
            return []
        cases = [case for case in self._workspace.studies.at_hand.cases.values() if case.task is self._task]
        labelled = labels_of(self._workspace, self._task)
        usable = [case for case in cases if case.fetched and case.id not in labelled and case.task.can_use(case.inputs)]
        return random.Random(self._options.seed).sample(usable, min(len(usable), COMPARED_CASES + DISTILLED_CASES))

    def _add(self, case: Case, example: Example) -> None:
        plan, digests = self._plan, example.digests
        if (first := self._first_with.setdefault(digests[0], case.id)) != case.id:
            raise Refusal(f"It is the same scan as {first}.")
        patient = case.patient_digest()
        learned = any(version and version.card.has_seen(digests) for version in (plan.rival, plan.parent))
        if learned:
            self._learned_patients.add(patient)
        label = example.label.digest()
        is_settled = learned and (self._options.trust_labels or self._has_learned(label))
        draft = None if is_settled else self._draft(example.scan)
        traits = traits_of(self._task, example.scan)
        if draft and (slip := self._slip(case, example, draft.prediction, traits)):
            self.held_back[case.id] = HeldBack(reason=slip, label=example.state)
            self.notes.append(f"Held back {case.id} for review: {slip}. If the label is right, approve it.")
            return
        holdout = self._holdout(case, example, patient, learned=learned)
        checked = None if example.checked is None else float(example.checked.mean())
        use = CaseUse(case=case.id, scan=digests[0], label=label, slab=holdout.slab, checked=checked)
        prepared = prepare(example.scan, plan.recipe.preparation)
        if holdout.role != "patient":
            self._train_on(use, example, prepared, holdout, patient, traits)
        if self._is_evidence(holdout, patient) and not learned:
            self._scored.append(self._stored(use, patient, example, draft, prepared))

    def _has_learned(self, label: str) -> bool:
        return bool(self._plan.rival and any(use.label == label for use in self._plan.rival.card.trained_on))

    def _slip(self, case: Case, example: Example, prediction: Prediction, traits: Traits) -> str | None:
        """Say why the label should wait for a reviewer, or return None."""
        assert self._plan.rival
        # On scans unlike those it learned from, a model can be sure and wrong.
        if self._options.trust_labels or oddities(traits, self._plan.rival.card.appearance or {}):
            return None
        slip, reviews = slip_in(self._task, example, prediction), self._workspace.reviews
        is_approved = slip and reviews.verdicts().get((case.id, reviews.counted([case])[case.id].tag)) == APPROVED
        return None if is_approved else slip

    def _draft(self, scan: Scan) -> _Draft | None:
        """Return the served version's prediction, or None if there is none or it refuses the scan."""
        if self._served and self._plan.rival:
            with suppress(Refusal):
                require_known_input(self._task, self._plan.rival, scan)
                started = time.monotonic()
                return _Draft(self._served.segment(scan), time.monotonic() - started)
        return None

    def _holdout(self, case: Case, example: Example, patient: str, *, learned: bool) -> Holdout:
        if not self._hold_out:
            return Holdout("train")
        if self._task.validation:
            return Holdout("patient" if patient in self._plan.validation_patients else "train")
        kin = tuple(dict.fromkeys((*example.digests, patient)))
        holdout = self._workspace.holdouts.settle(self._task, kin, example.label, already_learned=learned)
        # A slab of a patient who is otherwise trained on shows that a first model learned, and no more.
        return Holdout("train") if holdout.slab and self._plan.rival else holdout

    def _is_evidence(self, holdout: Holdout, patient: str) -> bool:
        if holdout.role != "train":
            return True
        # Any other patient can be left out of one fold.
        patients = {case.patient for case in self.scored} | {patient}
        may_be_folded = self._hold_out and bool(self._plan.rival) and not self._task.validation
        return may_be_folded and len(patients) <= MOST_SCORED_PATIENTS

    def _train_on(
        self, use: CaseUse, example: Example, prepared: Prepared, holdout: Holdout, patient: str, traits: Traits
    ) -> None:
        task, place = self._task, len(self.bank)
        self.bank.add(prepared, example.regions(task), holdout.hidden, example.checked)
        scan = example.scan
        self.cases.append(
            TrainingCase(
                use=use,
                patient=patient,
                digests=example.digests,
                sequences=frozenset(task.sequences) - {*scan.missing},
                has_parts=example.has_parts(task),
                grid=scan.grid,
                traits=traits,
                places=range(place, len(self.bank)),
            )
        )

    def _read_scan(self, case: Case) -> Scan:
        case.require_fit(self._task)
        return align(self._task, case.read(), self._workspace.alignments).scan(case.reference)

    def _add_unlabelled(self, case: Case, scan: Scan) -> None:
        if not (draft := self._draft(scan)):
            return
        example = Example(scan, draft.prediction.labels, unknown=draft.prediction.unknown)
        prepared = prepare(scan, self._plan.recipe.preparation)
        if len(self.unlabelled) < COMPARED_CASES:
            use = CaseUse(case=case.id, scan="", label="", slab=None)
            self.unlabelled.append(self._stored(use, case.id, example, draft, prepared))
        elif self._plan.distils and example.label.voxels.any():
            self.bank.add(prepared, example.regions(self._task), is_draft=True)

    def _stored(
        self, use: CaseUse, patient: str, example: Example, draft: _Draft | None, prepared: Prepared
    ) -> ValidationCase:
        _, depth, height, width = prepared.image.shape
        if use.slab:
            slices = prepared.working_slices(*use.slab)
            depth = min(depth, slices.stop - slices.start + 2 * SLAB_CONTEXT)
        pixels = round(depth * height * width * self._plan.recipe.passes)
        cost = Cost(seconds=WITHOUT_8_BITS * draft.seconds) if draft else Cost(pixels=pixels)
        # A scan that the served version refuses gets no mask from it.
        served = draft.prediction.labels.voxels if draft else np.zeros_like(example.label.voxels)
        new_classes = draft.prediction.unknown if draft else frozenset()
        file = self._folder / f"scored-{len(self._scored) + len(self.unlabelled)}.npz"
        return ValidationCase.write(self._task, use, patient, example, served, new_classes, file, cost)
