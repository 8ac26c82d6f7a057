"""Working out ahead of time what choosing and reviewing need: features, scores, drafts and disagreements."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from vessel_tumor.active_learning.features import features_of
from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.errors import ArchiveFault, Busy, Refusal
from vessel_tumor.failures import failure_reason, log_failure
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.learning.metrics import mean_over_regions, overlap_of
from vessel_tumor.store.cases.assessments import Assessment
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.labels.reviews import EffectiveLabel
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.training.examples import read_example

logger = logging.getLogger(__name__)
RETRY_SECONDS = 600
# Gives what went wrong, if anything did.
Step = Callable[[], str | None]
# The cases that are next in line are drafted before all else.
NEXT_IN_LINE = 2
# Features cost a tenth of a draft, so this many come before the other drafts.
DESCRIBED_FIRST = 100
# An archive may hold more studies than this disk, so only this many unlabelled ones are fetched unasked.
FETCHED_AHEAD = 20


@contextmanager
def _unless_case_is_refused() -> Iterator[None]:
    """Suppresses a refusal of the case itself, which is then stored. One that will pass is let through."""
    try:
        yield
    except (ArchiveFault, Busy):
        raise
    except Refusal:
        pass


class CaseScorer:
    def __init__(self, workspace: Workspace, picker: Picker, drafter: Drafter) -> None:
        self._workspace, self._picker, self._drafter = workspace, picker, drafter
        # By case id: when a case that failed may be tried again.
        self._resting: dict[str, float] = {}
        # The cases next in line that `to_draft` has dealt with, each with the version.
        self._drafted: set[tuple[str, str | None]] = set()
        with unless_disk_is_full():
            workspace.assessments.forget_refusals()

    def look_for_cases(self) -> None:
        """List and rank the cases, so that a request need not wait for a large folder."""
        self._drafter.give_way()
        # A walk's stream of system calls keeps the interpreter from every other thread.
        self._workspace.studies.poll(self._drafter.give_way)
        self._drafter.give_way()
        self._picker.rank_ahead(self._drafter.give_way)

    def read_ahead(self) -> None:
        """Spare the next picks reading their cases."""
        for case in self._awake(self._picker.unread()):
            self._attempt(self._read, case)

    def _awake(self, cases: list[Case]) -> list[Case]:
        now = time.monotonic()
        return [case for case in cases if self._resting.get(case.id, 0) <= now]

    def to_draft(self) -> Iterator[Step]:
        """Yield the steps that have a draft waiting for each person at work. They are for while a run trains.

        They store no score: that would move a case from the place in line for which it was drafted.
        """
        wanted = min(NEXT_IN_LINE + len(self._workspace.reservations.current()), FETCHED_AHEAD)
        line = {self._draft_key(case): case for case in self._awake(self._picker.line())[:wanted]}
        self._drafted &= line.keys()
        yield from (partial(self._attempt, self._draft, case) for key, case in line.items() if key not in self._drafted)

    def _draft_key(self, case: Case) -> tuple[str, str | None]:
        return case.cache_key, self._workspace.versions.served_id(case.task)

    def due(self, *, whole_archive: bool = False) -> Iterator[Step]:
        """Yields the steps that are left, the most useful first."""
        workspace = self._workspace
        cases = workspace.studies.at_hand.cases
        found = workspace.assessments.of_all(cases)
        served = {name: workspace.versions.served_id(task) for name, task in workspace.tasks.all().items()}
        line = self._awake(self._picker.line())
        if not whole_archive:
            room = max(0, FETCHED_AHEAD - sum(case.fetched for case in line))
            wanted = {case.id for case in [case for case in line if not case.fetched][:room]}
            line = [case for case in line if case.fetched or case.id in wanted]
        counted = workspace.reviews.counted([case for case in cases.values() if case.fetched])

        def known(case: Case) -> Assessment:
            return found.get(case.id, Assessment())

        def scoring(some: list[Case]) -> Iterator[Step]:
            for case in some:
                if known(case).features is None or served[case.task.name] not in (None, known(case).version):
                    yield partial(self._attempt, self._score, case)

        def describing(some: list[Case]) -> Iterator[Step]:
            yield from (partial(self._attempt, self._describe, case) for case in some if known(case).features is None)

        yield from scoring(line[:NEXT_IN_LINE])
        labelled = self._awake([cases[case_id] for case_id in counted])
        yield from describing([*labelled[:DESCRIBED_FIRST], *line[NEXT_IN_LINE:DESCRIBED_FIRST]])
        yield from scoring(line[NEXT_IN_LINE:])
        yield from describing(labelled[DESCRIBED_FIRST:])
        for case in labelled:
            version = served[case.task.name]
            if version and known(case).compared != counted[case.id].beside(version):
                yield partial(self._attempt, partial(self._compare, label=counted[case.id]), case)

    def all_due(self) -> list[Step]:
        """Returns the steps for every case that is there by now, in an archive too, and for those that failed."""
        self._resting.clear()
        self._workspace.assessments.forget_refusals()
        self._workspace.studies.refresh()
        self._picker.rank_ahead()
        return list(self.due(whole_archive=True))

    def make_ready(self, view: View) -> None:
        """Have the draft at hand, and what clicks need."""
        if version := self._workspace.versions.served(view.case.task):
            self._drafter.ahead(view, version, evidence=True)

    def _attempt(self, work: Callable[[Case], None], case: Case) -> str | None:
        self._drafter.give_way()
        try:
            work(self._workspace.studies.fetched(case))
        # One case must not keep the others from their turn.
        except Exception as error:
            self._resting[case.id] = time.monotonic() + RETRY_SECONDS
            logger.warning("Assessing the case %r failed with %s.", case.id, type(error).__name__)
            log_failure("Assessing", error)
            return f"{case.id}: {failure_reason(error)}"
        return None

    def _read(self, case: Case) -> None:
        case.read()
        self._picker.note_readable(case)

    def _draft(self, case: Case) -> None:
        key = self._draft_key(case)
        if version := self._workspace.versions.served(case.task):
            with _unless_case_is_refused():
                self._drafter.ahead(View(case), version)
                self._picker.note_readable(case)
        self._drafted.add(key)

    def _describe(self, case: Case) -> None:
        if self._workspace.assessments.of(case).features is None:
            features = b""
            with _unless_case_is_refused():
                volumes = dict(zip(case.inputs, case.read().values(), strict=True))
                channels = [
                    volumes[name].canonical().voxels if name in volumes else None for name in case.task.sequences
                ]
                features = features_of(channels, case.grids[case.reference]).tobytes()
            self._workspace.assessments.update(case, features=features)

    def _score(self, case: Case) -> None:
        self._describe(case)
        version = self._workspace.versions.served(case.task)
        if version and self._workspace.assessments.of(case).version != version.id:
            uncertainty = None
            with _unless_case_is_refused():
                uncertainty = self._drafter.ahead(View(case), version).uncertainty
            self._workspace.assessments.update(case, version=version.id, uncertainty=uncertainty)

    def _compare(self, case: Case, label: EffectiveLabel) -> None:
        task, version = case.task, self._workspace.versions.get(case.task)
        disagreement = trained_on = None
        with _unless_case_is_refused():
            draft = self._drafter.ahead(View(case), version).label.volume
            example = read_example(self._workspace, task, case, version.card.own_task)
            overlap = overlap_of(task, draft.canonical().voxels, example.label.voxels, example.checked)
            disagreement = 1 - mean_over_regions(task, overlap.dice())
            trained_on = version.card.has_seen(example.digests)
        self._workspace.assessments.update(
            case, compared=label.beside(version.id), disagreement=disagreement, trained_on=trained_on
        )
