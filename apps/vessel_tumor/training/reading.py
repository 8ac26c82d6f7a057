"""The work on one case that a run can do for several at once, and the order in which it takes them."""

import random
import threading
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import require_known_input
from vessel_tumor.learning.appearance import Traits, oddities, traits_of
from vessel_tumor.learning.model import Model, Prediction
from vessel_tumor.learning.prepare import Prepared, prepare
from vessel_tumor.options import TrainOptions
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example, labels_of, read_example
from vessel_tumor.training.plan import Plan
from vessel_tumor.training.slips import slip_in


class Draft(NamedTuple):
    """The served version's prediction for a scan, and the seconds that it took."""

    prediction: Prediction
    seconds: float


class Reading(NamedTuple):
    example: Example
    prepared: Prepared
    # None if the served version refuses the scan, or its mask is not needed.
    draft: Draft | None
    # Only a labelled case has these.
    label_digest: str = ""
    traits: Traits = {}  # noqa: RUF012
    slip: str | None = None


class CaseReader:
    def __init__(
        self, workspace: Workspace, task: Task, plan: Plan, options: TrainOptions, served: Model | None
    ) -> None:
        """`served` is the rival's model."""
        self._workspace, self._task, self._plan, self._options = workspace, task, plan, options
        self._served, self._predicting = served, threading.Lock()
        self._labels_learned = {(use.scan, use.label) for use in plan.rival.card.trained_on} if plan.rival else set()

    def labelled_cases(self, learned_patients: Collection[str]) -> list[Case]:
        """Return the cases in the order to read them in.

        Validation patients, new ones and learned ones take turns, so that a run short of time has some of each.
        """
        cases, validation = list(self._plan.cases), self._plan.validation_patients
        # If time runs out, runs with other seeds read other cases.
        random.Random(self._options.seed).shuffle(cases)
        taken = Counter[tuple[bool, bool]]()

        def turn(case: Case) -> int:
            kind = case.patient_digest() in validation, case.patient_digest() in learned_patients
            taken[kind] += 1
            return taken[kind]

        return sorted(cases, key=turn)

    def unlabelled_cases(self) -> list[Case]:
        """Return those that are at hand and that the rival accepts, in random order."""
        if not self._plan.rival:
            return []
        card, labelled = self._plan.rival.card, labels_of(self._workspace, self._task)
        cases = [
            case
            for case in self._workspace.studies.at_hand.cases.values()
            if case.task is self._task and case.fetched and case.id not in labelled
            if card.can_use(case.inputs) and all(map(card.accepts, case.grids.values()))
        ]
        return random.Random(self._options.seed).sample(cases, len(cases))

    def read_labelled(self, case: Case) -> Reading:
        example, rival = read_example(self._workspace, self._task, case), self._plan.rival
        label, traits, trusted = example.label.digest(), traits_of(self._task, example.scan), self._options.trust_labels
        # Such a case can be neither evidence nor a slip.
        is_settled = rival and rival.card.has_seen(example.digests)
        is_settled = is_settled and (trusted or (example.digests[0], label) in self._labels_learned)
        draft, slip = None if is_settled else self._draft(example.scan), None
        if rival and draft and not trusted:
            is_familiar = not oddities(traits, rival.card.appearance or {})
            slip = slip_in(self._task, example, draft.prediction, is_familiar=is_familiar)
        return Reading(example, prepare(example.scan, self._plan.recipe.preparation), draft, label, traits, slip)

    def read_unlabelled(self, case: Case) -> Reading:
        """Read a case with the rival's mask in place of a label."""
        case.require_fit(self._task)
        scan = align(self._task, case.read(), self._workspace.alignments).scan(case.reference)
        if not (draft := self._draft(scan)):
            raise Refusal("The served version refuses it.")
        example = Example(scan, draft.prediction.labels, unknown=draft.prediction.unknown)
        return Reading(example, prepare(scan, self._plan.recipe.preparation), draft)

    def _draft(self, scan: Scan) -> Draft | None:
        if self._served and self._plan.rival:
            # One at a time, since its seconds tell how long scoring will take.
            with suppress(Refusal), self._predicting:
                require_known_input(self._task, self._plan.rival, scan)
                started = time.monotonic()
                return Draft(self._served.segment(scan), time.monotonic() - started)
        return None
