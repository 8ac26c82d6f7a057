"""Making the web page's results: from a person's label where one counts, and only once for what is unchanged."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vessel_tumor import __version__
from vessel_tumor.errors import Busy, Refusal
from vessel_tumor.inference.segment import segment
from vessel_tumor.inference.turns import one_at_a_time, segmentation_slot
from vessel_tumor.reporting.drawn_labels import NoLabel, label_findings
from vessel_tumor.reporting.findings import Findings
from vessel_tumor.reporting.follow_up.comparison import REPEATS, require_comparable
from vessel_tumor.reporting.follow_up.visits import Visit
from vessel_tumor.reporting.page_comparison import write_page_comparison
from vessel_tumor.reporting.page_result import Facts, FindingsWithVessels, PageResult, write_page_result
from vessel_tumor.server.service import Service
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.labels.tags import PARTIAL

# Each visit is held in memory, and a model's is segmented several times.
MOST_VISITS, MOST_COMPARISONS = 8, 2
NOT_THE_LABEL = "A person's label of this case exists, and this is not it."
_comparing = threading.BoundedSemaphore(MOST_COMPARISONS)


@dataclass(frozen=True)
class OpenedCase:
    """A case that the page asks for."""

    service: Service
    view: View
    # The folder of the upload that it is in.
    upload: Path | None = None
    # False for an upload or a passing choice of series, which always get the model's mask, and no waiting draft.
    is_stored: bool = True
    notes: Sequence[str] = ()

    def label_state(self) -> str:
        """Return a text that changes with the whole label that counts. It is empty if none does."""
        workspace, case = self.service.workspace, self.view.case
        label = None if self.upload else workspace.reviews.counted([case]).get(case.id)
        if not label or label.tag == PARTIAL:
            return ""
        return " ".join(workspace.labels.cache_key(case, label.tag, path) for path in label.paths)

    def state(self) -> tuple[object, ...]:
        """Return all that its result depends on."""
        case = self.view.case
        scans = case.cache_key, self.view.sequence, case.doubts, case.notes, self.upload, self.notes
        return (
            *scans,
            case.title,
            self.is_stored,
            case.task.text,
            self.service.workspace.versions.served_id(case.task),
            self.label_state(),
        )

    def visit(self, *, by_model: bool) -> Visit:
        """Return the case with its label, or with the model's mask if that is wanted or no label can be measured."""
        if not self.label_state():
            return self._models_visit()
        if by_model or not self.is_stored:
            return self._models_visit(NOT_THE_LABEL)
        with segmentation_slot():
            try:
                return Visit(label_findings(self.service.workspace, self.view), None, self.view.case.identity.date)
            except NoLabel:
                why_not = "A person's label of this case covers only some slices, so it is not measured."
            except Refusal as refusal:
                why_not = f"A person's label of this case exists, but cannot be used. {refusal}"
        try:
            return self._models_visit(why_not)
        except Refusal as refusal:
            raise type(refusal)(f"{refusal} {why_not}") from None

    def _models_visit(self, *notes: str) -> Visit:
        workspace, view, task = self.service.workspace, self.view, self.view.case.task
        version = workspace.versions.get(task)
        # What is cached of an upload goes when it does.
        alignments = self.upload / "alignments" if self.upload else workspace.alignments
        if self.is_stored:
            result = self.service.drafter.draft(task, view, version, "auto")
        else:
            result = segment(task, view, version, "auto", alignments)
        workspace.labels.note_draft(view.case, result.label)
        result = replace(result, notes=[*notes, *result.notes, *self.notes])
        with segmentation_slot():
            return Visit(Findings.of(view, version, result, alignments), version, view.case.identity.date)


def result_of(owner: str, opened: OpenedCase, vessels: OpenedCase | None, *, by_model: bool) -> PageResult:
    """Return a case's result and, with `vessels`, its distance from those."""

    def write(folder: Path) -> Facts:
        findings = opened.visit(by_model=by_model).findings
        tree = vessels and vessels.visit(by_model=by_model).findings
        with segmentation_slot():
            if tree:
                try:
                    findings = FindingsWithVessels.joining(findings, tree)
                except Refusal as refusal:
                    return write_page_result(folder, findings) | {"no_vessels": str(refusal)}
            return write_page_result(folder, findings)

    return _made_once(owner, [opened, *filter(None, [vessels])], ("result", by_model), write)


def comparison_of(owner: str, cases: Sequence[OpenedCase], *, by_model: bool) -> PageResult:
    """Return what changed between two or more visits."""
    task = cases[0].view.case.task
    require_comparable(task, len(cases), None, REPEATS)
    if any(one.view.case.task is not task for one in cases):
        raise Refusal("These cases are for different models, so they cannot be compared.")

    def write(folder: Path) -> Facts:
        if not _comparing.acquire(blocking=False):
            raise Busy(f"{MOST_COMPARISONS} comparisons are already running. Try again in a minute.")
        try:
            return write_page_comparison(folder, [one.visit(by_model=by_model) for one in cases])
        finally:
            _comparing.release()

    return _made_once(owner, cases, ("comparison", by_model), write)


def _made_once(owner: str, cases: Sequence[OpenedCase], asked: object, write: Callable[[Path], Facts]) -> PageResult:
    """Return the owner's result of these very scans, labels and versions. Like requests wait for the first one's."""
    with one_at_a_time((owner, asked, *(one.view.case.cache_key for one in cases))):
        return _kept_or_new(owner, cases, asked, write)


def _kept_or_new(owner: str, cases: Sequence[OpenedCase], asked: object, write: Callable[[Path], Facts]) -> PageResult:
    first = cases[0]
    results = first.service.workspace.results
    made_from = _digest_of(asked, cases)
    # What may show more than one patient is filed under no case, and so goes with every deletion.
    filed_under = "" if first.upload or len(cases) > 1 else first.view.case.id
    for folder in results.owned(owner, filed_under):
        # It may be unfinished, or just have expired.
        with suppress(OSError, ValueError, Refusal):
            if (result := PageResult(folder)).facts.get("made_from") == made_from:
                results.open(owner, folder.name)
                return result
    about = {
        "case": first.view.case.id,
        "cases": [one.view.case.id for one in cases],
        "model": first.view.case.task.name,
        "uploaded": bool(first.upload),
        "has_label": any(one.label_state() for one in cases),
    }
    with results.new(owner, filed_under) as folder:
        facts = write(folder) | about
        # If a label or a version changed meanwhile, nothing says which one it shows, so it is not used again.
        is_unchanged = _digest_of(asked, cases) == made_from
        return PageResult.finish(folder, facts | {"made_from": made_from if is_unchanged else None})


def _digest_of(asked: object, cases: Sequence[OpenedCase]) -> str:
    return hashlib.sha256(repr([__version__, asked, *(one.state() for one in cases)]).encode()).hexdigest()
