"""The one way that a person's label is stored: compared with its draft and others' labels, and its case freed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.checked import canonical_planes
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import Label
from vessel_tumor.learning.metrics import Overlap, overlap_of
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.mask_cache import CachedMask, MaskCache
from vessel_tumor.store.labels.record import Agreement, Change, Draft, LabelRecord
from vessel_tumor.store.labels.reservations import ReservationStore
from vessel_tumor.store.labels.store import LabelStore
from vessel_tumor.store.labels.tags import FINAL, PARTIAL, SET_ASIDE

_locks = [threading.RLock() for _ in range(64)]


class SentDraft(NamedTuple):
    mask: CachedMask
    source: Draft


def _overlap(first: Label, second: Label, within: np.ndarray | None) -> Overlap:
    # Transposed, since indexing is many times slower on arrays in Fortran order.
    return overlap_of(first.task, first.volume.voxels.T, second.volume.voxels.T, None if within is None else within.T)


class Submissions:
    def __init__(self, labels: LabelStore, reservations: ReservationStore, mask_cache: MaskCache) -> None:
        self._labels, self._reservations, self._mask_cache = labels, reservations, mask_cache
        # Moves a label to another sequence. That takes registration, so the layer above supplies it.
        self.transfer: Callable[[Case, Label, str], Label] | None = None

    def lock(self, case: Case) -> AbstractContextManager[object]:
        """Returns the lock by which two people who submit one case at once each see the other's label."""
        return _locks[hash(case.id) % len(_locks)]

    def sent_draft(self, case: Case, annotator: str) -> SentDraft | None:
        """Return the draft that the annotator's label would be compared with."""
        if sent := self._mask_cache.last_for(case, "sent", annotator):
            return SentDraft(sent, Draft(model_version=sent.facts["model_version"], digest=sent.volume.digest()))
        return None

    def save(
        self,
        case: Case,
        tag: str,
        label: Label,
        record: LabelRecord,
        merged: Label | None = None,
        sent: SentDraft | None = None,
    ) -> None:
        """Store a label, or `merged` if it was added to earlier work. Only the `label` itself is compared.

        A caller who has the draft that was `sent` spares reading it here.
        """
        annotator, is_review = record.author, tag not in (FINAL, PARTIAL)
        with self.lock(case):
            record = replace(record, agreement=list(self._agreements(case, label, annotator)))
            if not is_review:
                record = replace(record, nullable=frozenset({"draft"}))
                with suppress(Refusal):
                    record = self._compare_with_draft(case, label, record, sent or self.sent_draft(case, annotator))
            self._labels.save(case, tag, merged or label, record)
        held = self._reservations.current().get(case.id)
        # A few slices from a colleague do not finish the case, so it must not go to a third person meanwhile.
        by_colleague = held and held.annotator and annotator and held.annotator != annotator
        if tag == FINAL or (tag == PARTIAL and not by_colleague):
            self._reservations.release(case.id)

    def _on_sequence(self, case: Case, label: Label, sequence: str) -> Label:
        if label.sequence == sequence:
            return label
        if not self.transfer:
            raise Refusal("Labels of two sequences cannot be compared without registration.")
        return self.transfer(case, label, sequence)

    def _compare_with_draft(self, case: Case, label: Label, record: LabelRecord, sent: SentDraft | None) -> LabelRecord:
        if not sent or label.task is not case.task:
            return record
        draft = self._on_sequence(case, Label(label.task, sent.mask.volume, sent.mask.sequence), label.sequence)
        overlap = _overlap(draft, label, label.checked)
        planes = None if label.checked is None else canonical_planes(Volume(label.checked, label.volume.grid))
        change = Change(
            voxels=overlap.differing,
            share=round(overlap.differing / max(1, overlap.marked), 4),
            dice=overlap.dice(),
            slices=sum(map(len, planes)) if planes else None,
        )
        return replace(record, draft=sent.source, change=change)

    def _agreements(self, case: Case, label: Label, annotator: str) -> Iterator[Agreement]:
        """Yields the Dice with each other person's latest label, where both checked."""
        labels = self._labels
        tags = [*(tag for tag in labels.tags() if tag.startswith(SET_ASIDE)), PARTIAL, FINAL]
        latest = {labels.records.get(case.id, tag).author: tag for tag in tags if labels.find([case], tag)}
        for other, tag in latest.items():
            with suppress(Refusal):
                if other == annotator or (theirs := labels.read(case, tag)).task is not label.task:
                    continue
                theirs = self._on_sequence(case, theirs, label.sequence)
                masks = [mask for mask in (theirs.checked, label.checked) if mask is not None]
                both = reduce(np.logical_and, masks) if masks else None
                if both is None or both.any():
                    dice = _overlap(theirs, label, both).dice()
                    yield Agreement(annotator=other, dice=dice)
