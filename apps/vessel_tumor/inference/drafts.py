"""Drafts: made once for the served version, kept waiting, and made ahead of time when no request needs the cores."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from vessel_tumor import __version__
from vessel_tumor.errors import Refusal
from vessel_tumor.inference.empty_draft import empty_draft
from vessel_tumor.inference.kept_beliefs import keep_beliefs, kept_beliefs
from vessel_tumor.inference.segment import Segmentation, segment, store_draft, with_evidence
from vessel_tumor.inference.turns import segmentation_slot, wait_while_wanted
from vessel_tumor.learning.devices import chosen_device
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

# The evidence of some fifteen gliomas or six angiograms.
EVIDENCE_BYTES = 400_000_000


def _key(view: View, version: Version) -> tuple[object, ...]:
    return view.source.path, view.sequence, version.weights, view.case.task, *_made_by(view, version)


class Drafter:
    """Makes and caches drafts, and lets requests go before background work.

    Every draft lies on its sequence's own grid.
    """

    def __init__(self, workspace: Workspace, evidence_bytes: int = EVIDENCE_BYTES) -> None:
        self._workspace, self._evidence_bytes = workspace, evidence_bytes
        self._recent: OrderedDict[object, Segmentation] = OrderedDict()
        self._changed = threading.Condition()
        self._requests = 0
        self._awaited: Counter[object] = Counter()
        self._in_background: object = None
        self._for_requests: set[object] = set()

    @contextmanager
    def interactive(self) -> Iterator[None]:
        """Mark a request as running. Background work pauses while any is."""
        with self._changed:
            self._requests += 1
        try:
            yield
        finally:
            with self._changed:
                self._requests -= 1
                self._changed.notify_all()

    def in_demand(self) -> bool:
        return bool(self._requests)

    def give_way(self, key: object = None) -> None:
        """Wait for the requests to end, unless one of them is waiting for this very draft."""
        with self._changed:
            self._changed.wait_for(lambda: not self._requests or self._awaited[key])

    def draft(
        self, task: Task, view: View, version: Version, device: str, *, stored: bool = True, evidence: bool = False
    ) -> Segmentation:
        """Return a case's draft, from the cache if it is there.

        Only a `stored` case's draft is kept on disk. With `evidence`, the result is sure to have that.
        """
        view.case.require_fit(task)
        chosen_device(device)
        key = _key(view, version)
        if cached := self._cached(view, version, stored=stored, evidence=evidence):
            return cached
        with self._changed:
            self._awaited[key] += 1
            self._changed.notify_all()
            try:
                # Whoever is making this very draft is waited for.
                wait_while_wanted(self._changed, lambda: key not in (self._in_background, *self._for_requests))
            finally:
                self._awaited -= Counter([key])
            self._for_requests.add(key)
        try:
            if cached := self._cached(view, version, stored=stored, evidence=evidence):
                return cached
            if stored and (restored := self._restored(view, version, segmentation_slot())):
                return restored
            result = segment(task, view, version, device, self._workspace.alignments)
            if stored:
                self._store(view, version, result, is_ahead=False)
            return self._remember(key, result)
        finally:
            with self._changed:
                self._for_requests.remove(key)
                self._changed.notify_all()

    def ahead(self, view: View, version: Version, *, evidence: bool = False) -> Segmentation:
        """Make a draft in the background, one case at a time. It stops for each request within a batch of slices."""
        key = _key(view, version)
        with self._changed:
            self._changed.wait_for(lambda: not self._requests and self._in_background is None)
            self._in_background = key
        try:
            if known := self._cached(view, version, stored=True, evidence=evidence):
                return known
            if restored := self._restored(view, version, nullcontext()):
                return restored
            pause = partial(self.give_way, key)
            result = segment(view.case.task, view, version, "auto", self._workspace.alignments, pause)
            self._store(view, version, result, is_ahead=True)
            return self._remember(key, result, in_use=evidence)
        finally:
            with self._changed:
                self._in_background = None
                self._changed.notify_all()

    def empty(self, task: Task, view: View) -> Segmentation:
        """Return what clicks work from while the task has no model."""
        view.case.require_fit(task)
        key = view.source.path, view.sequence, task, view.case.cache_key
        return self._recalled(key) or self._remember(key, empty_draft(task, view, self._workspace.alignments))

    def _recalled(self, key: object) -> Segmentation | None:
        with self._changed:
            if key in self._recent:
                self._recent.move_to_end(key)
            return self._recent.get(key)

    def _cached(self, view: View, version: Version, *, stored: bool, evidence: bool) -> Segmentation | None:
        if (stored or evidence) and (known := self._recalled(_key(view, version))):
            return known
        if evidence or not stored:
            return None
        waiting = self._workspace.mask_cache.get(view.case, "waiting", view.sequence)
        if waiting and waiting.facts["made_by"] == _made_by(view, version):
            return Segmentation.from_cache(view.case.task, waiting)
        return None

    def _restored(self, view: View, version: Version, turn: AbstractContextManager[None]) -> Segmentation | None:
        """Return a waiting draft with its evidence, if its beliefs were kept. Its scans are read in their `turn`."""
        waiting = self._cached(view, version, stored=True, evidence=False)
        if not waiting or (beliefs := kept_beliefs(self._workspace, view, _made_by(view, version))) is None:
            return None
        with turn:
            result = with_evidence(waiting, beliefs, view, version, self._workspace.alignments)
        return self._remember(_key(view, version), result)

    def _store(self, view: View, version: Version, result: Segmentation, *, is_ahead: bool) -> None:
        """Keep the served version's draft waiting on disk: with its beliefs if it was made ahead, or else its score."""
        case, workspace, made_by = view.case, self._workspace, _made_by(view, version)
        if version.id != workspace.versions.served_id(case.task):
            return
        if is_ahead:
            # First, since storing the mask then clears up after a deletion of the case.
            keep_beliefs(workspace, view, made_by, evidence_of(result).beliefs)
        workspace.mask_cache.put(case, ("waiting",), view.sequence, result.to_cache(made_by=made_by))
        if not is_ahead and view.sequence == case.reference:
            workspace.assessments.update(case, version=version.id, uncertainty=result.uncertainty)

    def _remember(self, key: object, result: Segmentation, *, in_use: bool = True) -> Segmentation:
        """Keep a draft in memory. One that is not `in_use` is kept only if there is room."""
        if self._evidence_bytes:
            result = replace(result, evidence=evidence_of(result).compact())
        with self._changed:
            if self._evidence_bytes and (in_use or self._bytes() + _size(result) <= self._evidence_bytes):
                self._recent[key] = replace(result, aligned=None)
                # A case that was only scored must not push out one that someone is clicking on.
                self._recent.move_to_end(key, last=in_use)
            while len(self._recent) > 1 and self._bytes() > self._evidence_bytes:
                self._recent.popitem(last=False)
        return result

    def _bytes(self) -> int:
        return sum(map(_size, self._recent.values()))


def _size(result: Segmentation) -> int:
    return result.label.volume.voxels.nbytes + evidence_of(result).nbytes


def _made_by(view: View, version: Version) -> list[str]:
    """Return all that a draft and its notes depend on."""
    case, card = view.case, version.card
    # A starter's recipe can change while its weights, and so its id, stay.
    return [case.cache_key, version.id, card.created, repr(card.recipe), __version__, case.task.text, *case.notes]


def evidence_of(result: Segmentation) -> Evidence:
    assert result.evidence
    return result.evidence


def draft_cases(
    workspace: Workspace, task: Task, case_ids: Iterable[str], version: Version, device: str, tag: str
) -> Iterator[tuple[str, str | None]]:
    """Store each case's draft as a label. Yield each case, with the reason if it was refused."""
    drafter = Drafter(workspace, evidence_bytes=0)
    for case_id in case_ids:
        try:
            view = workspace.studies.view(case_id)
            result = drafter.draft(task, view, version, device)
            workspace.labels.note_draft(view.case, result.label)
            store_draft(workspace, view.case, result, tag)
        except Refusal as refusal:
            yield case_id, str(refusal)
        else:
            yield case_id, None
