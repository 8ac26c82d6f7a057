"""Choosing the next case to label."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vessel_tumor.errors import ArchiveFault, Busy, Refusal
from vessel_tumor.tasks import TASKS, task_named
from vessel_tumor.workflows.options import PickOptions
from vessel_tumor.workflows.segment import Segmentation, segment
from vessel_tumor.workspace.cases import Case, View
from vessel_tumor.workspace.catalog import chosen_sequence
from vessel_tumor.workspace.workspace import Workspace

STRATEGIES = {
    "random": "Any unlabelled case",
    "first": "Unlabelled cases in the order of their ids",
    "uncertainty": "The case on which the served model expects its largest error",
}
# A case handed out this recently goes to the back of the queue.
BUSY_SECONDS = 3600
# Cases that the model refuses have no score, and come after all that have one.
REFUSED = -1.0
MOST_ARCHIVE_FAULTS = 3


@dataclass(frozen=True)
class Pick:
    view: View | None
    reason: str
    # The cases found unreadable on the way, and why.
    skipped: dict[str, str]


class Picker:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # By case stamp, so that a mended file is tried again.
        self._unreadable: set[str] = set()

    def candidates(self, model: str = "any") -> list[Case]:
        task = None if model == "any" else task_named(model)
        cases = self._workspace.studies.catalog.cases.values()
        return self._needs_label([case for case in cases if task in (None, case.task)])

    def _needs_label(self, cases: list[Case]) -> list[Case]:
        labelled = self._workspace.labels.finished({case.id: case for case in cases})
        return [
            case
            for case in cases
            if case.id not in labelled
            and case.task.can_use(case.inputs)
            and not (self._unreadable and case.stamp in self._unreadable)
        ]

    def pick(self, strategy: str, options: PickOptions) -> Pick:
        sequence = chosen_sequence(options.sequence)
        if options.case:
            view = self._workspace.studies.view(options.case)
            return Pick(
                replace(view, chosen=view.chosen if view.series_uid else sequence or view.sequence),
                "Asked for by name",
                {},
            )
        cases = self.candidates(options.model)
        scores = self.scores(cases) if strategy == "uncertainty" else {}
        if strategy != "first":
            random.shuffle(cases)
        if strategy == "uncertainty":
            cases.sort(key=lambda case: -scores.get(case.id, REFUSED / 2))
        skipped: dict[str, str] = {}
        failures = 0
        while cases:
            case = self._hand_out(cases)
            try:
                opened = self._workspace.studies.view(case.id).case
                opened.read()
            except ArchiveFault:
                # Another study may be whole, or here already.
                cases.remove(case)
                if (failures := failures + 1) >= MOST_ARCHIVE_FAULTS or not cases:
                    raise
                continue
            except Refusal as refusal:
                self._unreadable.add(case.stamp)
                skipped[case.id] = str(refusal)
                cases.remove(case)
                continue
            # Fetching it may have brought a label, or shown that it lacks what its metadata promised.
            if opened.study and not self._needs_label([opened]):
                cases.remove(case)
                continue
            reason = STRATEGIES[strategy]
            if strategy == "uncertainty":
                score = scores.get(case.id, REFUSED)
                expected = f"Expected error {score:.2f}" if score >= 0 else "No score"
                reason = f"{expected}; {len(scores)} of {len(cases)} unlabelled cases are scored"
            return Pick(View(opened, sequence if sequence in opened.sequences else None), reason, skipped)
        if self._workspace.archive and self._workspace.archive.fault:
            raise ArchiveFault(str(self._workspace.archive.fault))
        return Pick(None, "No case is left", skipped)

    def _hand_out(self, ranked: list[Case]) -> Case:
        with self._workspace.database.writing() as connection:
            recent = connection.execute("SELECT * FROM handouts WHERE at > ?", (time.time() - BUSY_SECONDS,))
            busy = dict(recent)
            case = min(ranked, key=lambda case: busy.get(case.id, 0))
            connection.execute("REPLACE INTO handouts VALUES (?, ?)", (case.id, time.time()))
        return case

    def scores(self, cases: list[Case]) -> dict[str, float]:
        """Uncertainty by case id, where it is known for these files and the served version."""
        served = self._served_ids()
        stored = {row[0]: row[1:] for row in self._workspace.database.read("SELECT * FROM uncertainty")}
        return {
            case.id: stored[case.id][2]
            for case in cases
            if case.id in stored and stored[case.id][:2] == (case.stamp, served[case.task.name])
        }

    def unscored(self, model: str = "any") -> list[Case]:
        cases = self.candidates(model)
        scores = self.scores(cases)
        served = self._served_ids()
        return [case for case in cases if case.id not in scores and served[case.task.name]]

    def remember(self, case: Case, result: Segmentation) -> None:
        if result.model_version == self._served_ids()[case.task.name]:
            self._store(case, result.model_version, result.uncertainty)

    def score(self, cases: list[Case]) -> Iterator[Case]:
        """Score each case in turn, yielding after each."""
        for case in cases:
            version = self._workspace.versions.get(case.task)
            try:
                view = View(self._workspace.studies.fetched(case))
                self.remember(case, segment(case.task, view, version, alignments=self._workspace.alignments))
            except ArchiveFault:
                raise
            except Refusal as refusal:
                if not isinstance(refusal, Busy):
                    self._store(case, version.id, REFUSED)
            yield case

    def _store(self, case: Case, version: str, value: float) -> None:
        self._workspace.database.write(
            "REPLACE INTO uncertainty VALUES (?, ?, ?, ?)", case.id, case.stamp, version, value
        )

    def _served_ids(self) -> dict[str, str | None]:
        return {name: self._workspace.versions.served_id(task) for name, task in TASKS.items()}
