"""Choosing the next case to label, and reserving it."""

import random
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np

from vessel_tumor.errors import ArchiveFault, Refusal
from vessel_tumor.learning.ranking import combined, coverage_gain, standing
from vessel_tumor.tasks import TASKS, task_named
from vessel_tumor.workflows.options import PickOptions, ServerOptions
from vessel_tumor.workflows.screens import Screen
from vessel_tumor.workspace.assessments import Assessment
from vessel_tumor.workspace.cases import Case, View
from vessel_tumor.workspace.catalog import chosen_sequence
from vessel_tumor.workspace.label_info import annotator_of
from vessel_tumor.workspace.reservations import Reservation
from vessel_tumor.workspace.workspace import Workspace

# Clients take the first one unless told otherwise.
STRATEGIES = {
    "auto": "A case that the model is unsure of, and that stands for many unlabelled ones",
    "uncertainty": "The case on which the served model expects its largest error",
    "diversity": "The case that best stands for those unlike the labelled ones",
    "random": "Any unlabelled case",
    "first": "Unlabelled cases in the order of their ids",
}
DEFAULT_STRATEGY = next(iter(STRATEGIES))
# A case without a score counts as the median of those with one, and as no less than this.
UNKNOWN_ERROR = 0.1
MOST_ARCHIVE_FAULTS = 3
FEW_CASES = 50
UNASSESSED = Assessment()


@dataclass(frozen=True)
class Pick:
    view: View | None
    reason: str
    # The cases found unreadable on the way, and why.
    skipped: dict[str, str]
    reservation: Reservation | None = None


@dataclass(frozen=True)
class _Ranking:
    cases: list[Case]
    found: Mapping[str, Assessment]
    # By case id, its coverage gain's standing among its task's candidates.
    typical: Mapping[str, float]


class Picker:
    def __init__(self, workspace: Workspace, options: ServerOptions | None = None) -> None:
        self._workspace, self._reserve_seconds = workspace, 60 * (options or ServerOptions()).reserve_minutes
        # By case stamp, so that a mended file is tried again.
        self._unreadable: set[str] = set()

    def line(self, strategy: str) -> list[Case]:
        """The unlabelled cases in the order in which they would be handed out. Reserved ones come last."""
        reserved, cases = self._workspace.reservations.current(), self._workspace.studies.at_hand.cases
        return sorted(self._ranked(cases, strategy, "any", "", reserved).cases, key=lambda case: case.id in reserved)

    def is_nearly_ready(self, strategy: str, model: str) -> bool:
        """Whether the strategy lacks what it ranks by, but for a few cases only."""
        workspace = self._workspace
        if len(everything := workspace.studies.last_catalog.cases) > FEW_CASES:
            return False
        found = workspace.assessments.of_all(everything)
        served = {name: workspace.versions.served_id(task) for name, task in TASKS.items()}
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
            and not (self._unreadable and case.stamp in self._unreadable)
        ]

    def pick(self, strategy: str, options: PickOptions) -> Pick:
        reservations, annotator = self._workspace.reservations, annotator_of({"client_id": options.client_id})
        if options.case:
            return self._by_name(options, annotator)
        reserved = reservations.current()
        own = [case_id for case_id, one in reserved.items() if annotator and one.annotator == annotator]
        if options.skip:
            for held in own:
                reservations.skip(held, annotator)
            reserved, own = reservations.current(), []
        ranking = self._ranked(self._workspace.studies.last_catalog.cases, strategy, options.model, annotator, reserved)
        left, failures = {case.id: case for case in ranking.cases}, 0
        skipped: dict[str, str] = {}
        while case_id := next(filter(left.get, own), None) or reservations.take(left, annotator, self._reserve_seconds):
            case = left.pop(case_id)
            try:
                opened = self._opened(case, ranking.found.get(case_id, UNASSESSED))
            except ArchiveFault:
                # Another study may be whole, or here already.
                if (failures := failures + 1) >= MOST_ARCHIVE_FAULTS or not left:
                    reservations.release(case_id)
                    raise
                opened = None
            except Refusal as refusal:
                self._unreadable.add(case.stamp)
                skipped[case_id], opened = str(refusal), None
            if not opened:
                reservations.release(case_id)
                continue
            if case_id in own:
                reservations.renew(case_id, annotator, self._reserve_seconds)
                reason = "It is still reserved for you. Submit it, or set the option `skip`."
            else:
                reason = self._reason(strategy, case, ranking)
            sequence = chosen_sequence(options.sequence)
            view = View(opened, sequence if sequence in opened.sequences else None)
            return self._handed_out(view, options, annotator, reason, skipped)
        if self._workspace.archive and self._workspace.archive.fault:
            raise ArchiveFault(str(self._workspace.archive.fault))
        return Pick(None, f"All {len(left)} unlabelled cases are reserved." if left else "No case is left.", skipped)

    def _opened(self, case: Case, found: Assessment) -> Case | None:
        """None if fetching it has brought a label, or shown that it lacks what its metadata promised."""
        opened = self._workspace.studies.view(case.id).case
        if not found.features or opened.stamp != case.stamp:
            opened.read()
        return opened if not opened.study or self._needs_label({opened.id: opened}) else None

    def _by_name(self, options: PickOptions, annotator: str) -> Pick:
        view, reservations = self._workspace.studies.view(options.case), self._workspace.reservations
        if not view.series_uid:
            view = replace(view, chosen=chosen_sequence(options.sequence) or view.sequence)
        reason, held = "Asked for by name.", reservations.current().get(view.case.id)
        if held and (held.annotator != annotator or not annotator):
            until = datetime.fromtimestamp(held.until, UTC)
            reason += f" It is reserved for {held.annotator or 'an unnamed annotator'} until {until:%H:%M} UTC."
        elif self._needs_label({view.case.id: view.case}):
            reservations.take([view.case.id], annotator, self._reserve_seconds)
        return self._handed_out(view, options, annotator, reason, {})

    def _handed_out(
        self, view: View, options: PickOptions, annotator: str, reason: str, skipped: dict[str, str]
    ) -> Pick:
        # The viewer opens the case afresh, so clicks must not go on from what it once showed.
        Screen(self._workspace.shelf, view.case, annotator).clear()
        reservation = self._workspace.reservations.current().get(view.case.id)
        return Pick(view.made_right_handed() if options.right_handed else view, reason, skipped, reservation)

    def _ranked(
        self,
        everything: Mapping[str, Case],
        strategy: str,
        model: str,
        annotator: str,
        reserved: Mapping[str, Reservation],
    ) -> _Ranking:
        workspace, tasks = self._workspace, TASKS.values() if model == "any" else [task_named(model)]
        names = {task.name for task in tasks}
        cases = [case for case in self._needs_label(everything) if case.task.name in names]
        found, checked = workspace.assessments.of_all(everything), workspace.labels.checked_counts()
        scores: dict[str, float] = {}
        typical: dict[str, float] = {}
        if strategy == "random":
            random.shuffle(cases)
        elif strategy != "first":
            # Ties fall alike each time, so that the case which was drafted ahead is the one handed out.
            cases.sort(key=lambda case: (not found.get(case.id, UNASSESSED).features, zlib.crc32(case.id.encode())))
            untouched = {case.id for case in cases} - reserved.keys() - checked.keys()
            for task in tasks:
                if own := [case.id for case in cases if case.task is task]:
                    covered = [
                        case.id for case in everything.values() if case.id not in untouched and case.task is task
                    ]
                    errors, gains = _errors(own, found), _gains(own, covered, found)
                    worth = {"uncertainty": errors, "diversity": standing(gains), "auto": combined(errors, gains)}
                    scores |= zip(own, worth[strategy].tolist(), strict=True)
                    typical |= zip(own, standing(gains).tolist(), strict=True)
        skipped = workspace.reservations.skipped(annotator)
        # A case that the model refuses would come without a draft.
        refused = {case_id for case_id, one in found.items() if scores and one.version and one.uncertainty is None}
        cases.sort(
            key=lambda case: (
                skipped.get(case.id, 0),
                case.id in refused,
                checked.get(case.id, 0),
                -scores.get(case.id, 0),
            )
        )
        return _Ranking(cases, found, typical)

    def _reason(self, strategy: str, case: Case, ranking: _Ranking) -> str:
        if strategy in ("random", "first"):
            return f"{STRATEGIES[strategy]}."
        own, served = ranking.found.get(case.id, UNASSESSED), self._workspace.versions.served_id(case.task)
        others = [ranking.found.get(other.id, UNASSESSED) for other in ranking.cases if other.task is case.task]
        scored = sum(one.version == served for one in others)
        error = "It has no score"
        if own.uncertainty is not None:
            error = f"{own.version} expects an error of {own.uncertainty:.2f}"
        doubt = f"{error}; {scored} of {len(others)} unlabelled cases are scored." if served else "No model is served."
        likeness = "Its features are not known yet."
        if own.features:
            likeness = f"It stands for the unlabelled cases better than {ranking.typical[case.id]:.0%} of them."
        return {"uncertainty": doubt, "diversity": likeness, "auto": f"{doubt} {likeness}"}[strategy]

    def scores(self) -> dict[str, float]:
        """The served versions' expected error on the unlabelled cases that have a score."""
        served = {name: self._workspace.versions.served_id(task) for name, task in TASKS.items()}
        cases = {case.id: case for case in self._needs_label(self._workspace.studies.catalog.cases)}
        return {
            case_id: one.uncertainty
            for case_id, one in self._workspace.assessments.of_all(cases).items()
            if one.uncertainty is not None and one.version == served[cases[case_id].task.name]
        }


def _errors(case_ids: list[str], found: Mapping[str, Assessment]) -> np.ndarray:
    """An earlier version's score stands in until the served one's is known."""
    errors = np.array([found.get(case_id, UNASSESSED).uncertainty for case_id in case_ids], float)
    known = errors[~np.isnan(errors)]
    return np.nan_to_num(errors, nan=max(UNKNOWN_ERROR, float(np.median(known)) if known.size else 0))


def _gains(case_ids: list[str], covered: list[str], found: Mapping[str, Assessment]) -> np.ndarray:
    """NaN for a case whose features are not known."""
    own, others = ([found.get(one, UNASSESSED).features or b"" for one in ids] for ids in (case_ids, covered))
    described, gains = np.array([bool(features) for features in own]), np.full(len(own), np.nan)
    if described.any():
        width = max(map(len, own)) // 4
        tables = (np.frombuffer(b"".join(rows), np.float32).reshape(-1, width) for rows in (own, others))
        gains[described] = coverage_gain(*tables)
    return gains
