"""Choosing the next case to label, and reserving it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import cycle, islice

from vessel_tumor.active_learning.strategies import DEFAULT_STRATEGY, STRATEGIES, UNASSESSED, CaseRanking
from vessel_tumor.annotation.viewer_state import ViewerState
from vessel_tumor.errors import ArchiveFault, Refusal
from vessel_tumor.options import PickOptions, ServerOptions
from vessel_tumor.store.cases.assessments import Assessment
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.catalog import chosen_sequence
from vessel_tumor.store.labels.record import annotator_of
from vessel_tumor.store.labels.reservations import Reservation
from vessel_tumor.store.labels.tags import PARTIAL
from vessel_tumor.store.workspace import Workspace

MOST_ARCHIVE_FAULTS = 3
FEW_CASES, MANY_CASES = 50, 500
IN_USE_SECONDS = 24 * 3600
# Among many cases, this many of each strategy's first are read before they are asked for.
READ_AHEAD = 4


@dataclass(frozen=True)
class Pick:
    view: View | None
    reason: str
    # The cases found unreadable on the way, and why.
    skipped: dict[str, str]
    reservation: Reservation | None = None


def _first_free(ranking: CaseRanking) -> list[Case]:
    return [*islice((case for case in ranking.cases if case.id not in ranking.reserved), READ_AHEAD)]


class Picker:
    def __init__(self, workspace: Workspace, options: ServerOptions | None = None) -> None:
        self._workspace, self._reserve_seconds = workspace, 60 * (options or ServerOptions()).reserve_minutes
        # By each case's cache key, so that a mended file is tried again.
        self._unreadable: set[str] = set()
        self._readable: set[str] = set()
        self._rankings: dict[str, CaseRanking] = {}
        self._last_used: dict[str, float] = {}
        self._in_turn = cycle(STRATEGIES)

    def rank_ahead(self, pause: Callable[[], None] = lambda: None) -> None:
        """Rank the cases ahead of time, since many take longer than a pick may. Strategies out of use take turns."""
        cases = self._workspace.studies.at_hand.cases
        candidates, used = self._needs_label(cases), {DEFAULT_STRATEGY}
        used |= {strategy for strategy, at in list(self._last_used.items()) if time.monotonic() - at < IN_USE_SECONDS}
        used.add(next(self._in_turn))
        pause()
        assessments = self._workspace.assessments.of_all(cases)
        for strategy in STRATEGIES:
            before = self._rankings.get(strategy)
            if strategy in used or not before or before.everything is not cases:
                pause()
                ranking = CaseRanking(self._workspace, strategy, cases, candidates, assessments)
                if before and strategy == "random":
                    # What was drawn and read ahead stays drawn.
                    drawn = {case.id for case in _first_free(before)}
                    ranking.cases.sort(key=lambda case: case.id not in drawn)
                self._rankings[strategy] = ranking

    def unread(self) -> list[Case]:
        """Return the cases, among many, that a pick would soon have to read to know that they are whole."""
        unread = {
            case.id: case
            for ranking in list(self._rankings.values())
            if len(ranking.cases) > MANY_CASES
            for case in _first_free(ranking)
            if case.fetched and ranking.assessment(case.id).features is None
        }
        return [case for case in unread.values() if case.cache_key not in self._readable]

    def note_readable(self, case: Case) -> None:
        self._readable.add(case.cache_key)

    def line(self) -> list[Case]:
        """Returns the cases in the default order of handing out, as last ranked."""
        ranking = self._rankings[DEFAULT_STRATEGY]
        return sorted(ranking.cases, key=lambda case: case.id in ranking.reserved)

    def _ranking_for(self, strategy: str) -> CaseRanking:
        cases, ready = self._workspace.studies.last_catalog.cases, self._rankings.get(strategy)
        self._last_used[strategy] = time.monotonic()
        if ready and ready.everything is cases and len(ready.cases) > MANY_CASES:
            return ready
        candidates, assessments = self._needs_label(cases), self._workspace.assessments.of_all(cases)
        self._rankings[strategy] = ranking = CaseRanking(self._workspace, strategy, cases, candidates, assessments)
        return ranking

    def is_nearly_ready(self, strategy: str, model: str) -> bool:
        """Return whether the strategy lacks what it ranks by, but for a few cases only."""
        workspace = self._workspace
        if len(everything := workspace.studies.last_catalog.cases) > FEW_CASES:
            return False
        found = workspace.assessments.of_all(everything)
        served = {name: workspace.versions.served_id(task) for name, task in self._workspace.tasks.all().items()}
        return any(
            one.features is None or (strategy != "diversity" and served[case.task.name] not in (None, one.version))
            for case in self._needs_label(everything)
            if model in ("any", case.task.name) and case.fetched and (one := found.get(case.id, UNASSESSED))
        )

    def _needs_label(self, cases: Mapping[str, Case]) -> list[Case]:
        labelled = self._workspace.labels.finished(cases)
        return [
            case
            for case in cases.values()
            if case.id not in labelled
            and case.task.can_use(case.inputs)
            and not (self._unreadable and case.cache_key in self._unreadable)
        ]

    def pick(self, strategy: str, options: PickOptions) -> Pick:
        reservations, annotator = self._workspace.reservations, annotator_of({"client_id": options.client_id})
        if options.case:
            return self._by_name(options, annotator)
        own = [case_id for case_id, one in reservations.current().items() if annotator and one.annotator == annotator]
        while options.skip and own:
            reservations.skip(own.pop(), annotator)
        task = None if options.model == "any" else self._workspace.tasks.named(options.model)
        passed = reservations.skipped(annotator)
        ranking, failures = self._ranking_for(strategy), 0
        # A case that has come back since the ranking was made may be partly labelled by now.
        order = sorted(ranking.cases, key=lambda case: (passed.get(case.id, 0), case.id in ranking.reserved))
        left = {case.id: case for case in order if not task or case.task is task}
        skipped: dict[str, str] = {}
        while case_id := next(filter(left.get, own), None) or reservations.take(left, annotator, self._reserve_seconds):
            case = left.pop(case_id)
            ranking.reserved.add(case_id)
            try:
                opened = self._open(case, ranking.assessment(case_id))
            except ArchiveFault:
                # Another study may be whole, or here already.
                if (failures := failures + 1) >= MOST_ARCHIVE_FAULTS or not left:
                    reservations.release(case_id)
                    raise
                opened = None
            except Refusal as refusal:
                self._unreadable.add(case.cache_key)
                skipped[case_id], opened = str(refusal), None
            if not opened:
                reservations.release(case_id)
                continue
            if case_id in own:
                reservations.renew(case_id, annotator, self._reserve_seconds)
                reason = "It is still reserved for you. Submit it, or skip it."
            else:
                reason = ranking.reason(case)
            sequence = chosen_sequence(options.sequence) or self._begun_on(opened)
            view = View(opened, sequence if sequence in opened.sequences else None)
            return self._hand_out(view, options, annotator, reason, skipped)
        if self._workspace.archive and self._workspace.archive.fault:
            raise ArchiveFault(str(self._workspace.archive.fault))
        return Pick(None, f"All {len(left)} unlabelled cases are reserved." if left else "No case is left.", skipped)

    def _open(self, case: Case, found: Assessment) -> Case | None:
        """Returns the case, fetched and readable, or None if it is labelled by now or lacks the sequences needed."""
        opened = self._workspace.studies.view(case.id).case
        if not self._needs_label({opened.id: opened}):
            return None
        is_described = found.features and opened.stamp == case.stamp
        if not is_described and opened.cache_key not in self._readable:
            opened.read()
        return opened

    def _begun_on(self, case: Case) -> str | None:
        """Return the sequence of a partial label, unless it is the usual one. Further slices must be of its grid."""
        begun = self._workspace.labels.records.get(case.id, PARTIAL).sequence
        return begun if begun != case.reference and begun in case.sequences else None

    def _by_name(self, options: PickOptions, annotator: str) -> Pick:
        view, reservations = self._workspace.studies.view(options.case), self._workspace.reservations
        if not view.series_uid:
            asked = chosen_sequence(options.sequence) or view.chosen
            view = replace(view, chosen=asked or self._begun_on(view.case) or view.sequence)
        reason, held = "Asked for by name.", reservations.current().get(view.case.id)
        if held and (held.annotator != annotator or not annotator):
            until = datetime.fromtimestamp(held.until, UTC)
            reason += f" It is reserved for {held.annotator or 'an unnamed annotator'} until {until:%H:%M} UTC."
        elif self._needs_label({view.case.id: view.case}):
            reservations.take([view.case.id], annotator, self._reserve_seconds)
        return self._hand_out(view, options, annotator, reason, {})

    def _hand_out(self, view: View, options: PickOptions, annotator: str, reason: str, skipped: dict[str, str]) -> Pick:
        # The viewer opens the case afresh, so clicks must not go on from what it once showed.
        ViewerState(self._workspace.mask_cache, view.case, annotator).clear()
        reservation = self._workspace.reservations.current().get(view.case.id)
        return Pick(view.made_right_handed() if options.right_handed else view, reason, skipped, reservation)

    def scores(self) -> dict[str, float]:
        """Return the served versions' expected error on the unlabelled cases that have a score."""
        served = {name: self._workspace.versions.served_id(task) for name, task in self._workspace.tasks.all().items()}
        cases = {case.id: case for case in self._needs_label(self._workspace.studies.catalog.cases)}
        return {
            case_id: one.uncertainty
            for case_id, one in self._workspace.assessments.of_all(cases).items()
            if one.uncertainty is not None and one.version == served[cases[case_id].task.name]
        }
