"""Reading a run's cases, and deciding which of them train, which are evidence, and which wait for a reviewer."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.learning.appearance import Traits
from vessel_tumor.learning.model import SLAB_CONTEXT, Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.threads import work_ahead
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.record import APPROVED
from vessel_tumor.store.models.cards import CaseUse
from vessel_tumor.store.models.holdouts import Holdout
from vessel_tumor.store.models.runs import HeldBack
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example
from vessel_tumor.training.plan import Plan
from vessel_tumor.training.promotion import MOST_SCORED_PATIENTS
from vessel_tumor.training.reading import CaseReader, Reading
from vessel_tumor.training.validation import Cost, ValidationCase

# Labelled cases that are read however late it is. With fewer, a run could seldom earn promotion.
FEWEST_READ = 6
# Unlabelled cases on which the two versions are compared.
COMPARED_CASES = 3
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


class TrainingData:
    def __init__(
        self,
        workspace: Workspace,
        task: Task,
        plan: Plan,
        options: TrainOptions,
        folder: Path,
        served: Model | None,
        held_back: Mapping[str, HeldBack],
        *,
        hold_out: bool,
    ) -> None:
        """Start empty. `served` is the rival's model, and `held_back` what the last run listed.

        Without `hold_out`, every label trains.
        """
        self._workspace, self._task, self._plan = workspace, task, plan
        self._folder, self._hold_out = folder, hold_out
        self._reader = CaseReader(workspace, task, plan, options, served)
        self.bank = PatchBank(folder, plan.recipe, options.seed)
        self.notes: list[str] = []
        self.cases: list[TrainingCase] = []
        # The places in the bank of cases that turned out to be copies of validation cases.
        self.withdrawn: list[int] = []
        # By case id. A label stays listed until a run has read it again.
        self.held_back = {case.id: held_back[case.id] for case in plan.cases if case.id in held_back}
        self.unlabelled: list[ValidationCase] = []
        # How many labelled and unlabelled cases were read, if time cut that short.
        self.cases_read: int | None = None
        self._scored: list[ValidationCase] = []
        self._count = 0
        # A patient stays learned even if this run does not read the visit that was.
        ids = {
            name for version in (plan.rival, plan.parent) for name in workspace.versions.cases_learned(task, version)
        }
        cases = workspace.studies.at_hand.cases
        self._learned_patients = {cases[name].patient_digest() for name in ids & cases.keys()}
        # By a scan's digest, the first case that had it.
        self._first_with: dict[str, Case] = {}

    @property
    def scored(self) -> list[ValidationCase]:
        """The cases of patients whom neither the served version nor the parent has learned from."""
        return [case for case in self._scored if case.patient not in self._learned_patients]

    def read(self, deadline: float, cases_read: int | None, report: Callable[[str], object]) -> None:
        """Read cases until the monotonic `deadline` or, to resume a run, the same number as that read."""
        reader, take = self._reader, partial(self._take, report)
        labelled, unlabelled = reader.labelled_cases(self._learned_patients), reader.unlabelled_cases()

        def is_late() -> bool:
            is_over = self._count == cases_read if deadline == math.inf else time.monotonic() > deadline
            if is_over and self.cases_read is None:
                self.cases_read = self._count
            return is_over

        def has_enough_labels(taken: int) -> bool:
            return taken >= FEWEST_READ and self.bank.has_foreground and is_late()

        # These come first, so that no shortage of time can skip the check on them.
        take("unlabelled case", unlabelled[:COMPARED_CASES], reader.read_unlabelled, self._add_compared)
        taken = take("case", labelled, reader.read_labelled, self._add, has_enough_labels)
        if taken < len(labelled):
            self.notes.append(f"There was time to read only {taken} of {len(labelled)} cases. Allow more minutes.")
        if not self.bank.has_foreground_without(self.withdrawn):
            raise Conflict(" ".join([f"No usable {self._task.name} label marks anything to learn.", *self.notes]))

    def _take(
        self,
        report: Callable[[str], object],
        kind: str,
        cases: Sequence[Case],
        read: Callable[[Case], Reading],
        add: Callable[[Case, Reading], None],
        is_enough: Callable[[int], bool] = lambda _: False,
    ) -> int:
        """Read cases side by side, and add them in order until their number `is_enough`. Return that number."""
        with closing(work_ahead(read, cases)) as readings:
            for taken, case in enumerate(cases):
                if is_enough(taken):
                    return taken
                report(f"Reading {kind} {taken + 1} of {len(cases)}")
                self._count += 1
                self.held_back.pop(case.id, None)
                try:
                    add(case, next(readings).result())
                except Refusal as refusal:
                    self.notes.append(f"Skipped {case.id}: {refusal}")
        return len(cases)

    def _add(self, case: Case, reading: Reading) -> None:
        plan, example, patient = self._plan, reading.example, case.patient_digest()
        self._keep_one_copy(case, example.digests[0])
        if any(version and version.card.has_seen(example.digests) for version in (plan.rival, plan.parent)):
            self._learned_patients.add(patient)
        if reading.slip and not self._is_approved(case):
            self.held_back[case.id] = HeldBack(reason=reading.slip, label=example.state)
            self.notes.append(f"Held back {case.id} for review: {reading.slip}. If the label is right, approve it.")
            return
        learned = patient in self._learned_patients
        holdout = self._holdout(example, patient, learned=learned)
        checked = None if example.checked is None else float(example.checked.mean())
        use = CaseUse(
            case=case.id, scan=example.digests[0], label=reading.label_digest, slab=holdout.slab, checked=checked
        )
        if holdout.role != "patient":
            self._train_on(use, reading, holdout, patient)
        if self._is_evidence(holdout, patient) and not learned:
            self._scored.append(self._stored(use, patient, reading))

    def _keep_one_copy(self, case: Case, scan: str) -> None:
        """Refuse a scan that was read before. A validation case takes the place of its copy, which must not train."""
        first, validation = self._first_with.setdefault(scan, case), self._plan.validation_patients
        if first is case:
            return
        if first.patient_digest() in validation or case.patient_digest() not in validation:
            raise Refusal(f"It is the same scan as {first.id}.")
        self._first_with[scan] = case
        self.withdrawn += [place for one in self.cases if one.use.case == first.id for place in one.places]
        self.cases = [one for one in self.cases if one.use.case != first.id]
        self.notes.append(f"Skipped {first.id}: It is the same scan as {case.id}.")

    def _is_approved(self, case: Case) -> bool:
        reviews = self._workspace.reviews
        label = reviews.counted([case]).get(case.id)
        return label is not None and reviews.verdicts().get((case.id, label.tag)) == APPROVED

    def _holdout(self, example: Example, patient: str, *, learned: bool) -> Holdout:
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

    def _train_on(self, use: CaseUse, reading: Reading, holdout: Holdout, patient: str) -> None:
        task, example, place = self._task, reading.example, len(self.bank)
        self.bank.add(reading.prepared, example.regions(task), holdout.hidden, example.checked)
        scan = example.scan
        self.cases.append(
            TrainingCase(
                use=use,
                patient=patient,
                digests=example.digests,
                sequences=frozenset(task.sequences) - {*scan.missing},
                has_parts=example.has_parts(task),
                grid=scan.grid,
                traits=reading.traits,
                places=range(place, len(self.bank)),
            )
        )

    def _add_compared(self, case: Case, reading: Reading) -> None:
        self.unlabelled.append(self._stored(CaseUse(case=case.id, scan="", label="", slab=None), case.id, reading))

    def _stored(self, use: CaseUse, patient: str, reading: Reading) -> ValidationCase:
        example, prepared, draft = reading.example, reading.prepared, reading.draft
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
