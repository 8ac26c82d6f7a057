"""What an annotator's viewer shows of a case, as far as the server knows. A click does not bring its mask along."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.mask_cache import ANYONE, About, CachedMask, MaskCache, Slot

# A label's name and a voxel.
Click = list[str | int]


class Segments(NamedTuple):
    """What Slicer's segments hold. They may overlap."""

    # Each voxel's newest class.
    top: np.ndarray
    # An older class that is still there too, or 0.
    covered: np.ndarray
    # Where `covered` is only a guess, as under a scribble's stroke.
    guessed: np.ndarray | None = None

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Segments":
        """Return the segments with each of their arrays changed alike."""
        return Segments(change(self.top), change(self.covered), None if self.guessed is None else change(self.guessed))


_SEGMENT_SLOTS: tuple[Slot, ...] = ("held", "covered", "guessed")


@dataclass(frozen=True)
class ViewerState:
    mask_cache: MaskCache
    case: Case
    annotator: str

    def last_mask(self) -> CachedMask | None:
        """Returns the mask on show. Its facts may list its last `clicks`, and those `spent`, whose effect it holds."""
        return self.mask_cache.last_for(self.case, "shown", self.annotator)

    def show(self, mask: Volume, sequence: str, notes: Notes | None = None) -> None:
        """Note a mask as sent. If its `notes` name a model version, the label will be compared with it."""
        facts = {name: (notes or {}).get(name) for name in ("model_version", "scan")}
        slots: tuple[Slot, ...] = ("sent", "shown") if facts["model_version"] else ("shown",)
        self.mask_cache.put(self.case, slots, self.annotator, self._cached(mask, sequence, **facts))
        self._drop(*_SEGMENT_SLOTS, "warned")

    def origin_of_draft(self) -> Notes:
        """Return notes that name the scan under the last draft that the viewer was sent, if that is known."""
        sent = next(self._about("sent"), None)
        return Notes(scan=sent.facts["scan"]) if sent and sent.facts.get("scan") else Notes()

    def _about(self, slot: Slot) -> Iterator[About]:
        """Yield what is known of the annotator's own mask, and then of the last that anyone downloaded."""
        return filter(None, (self.mask_cache.about(self.case, slot, key) for key in (self.annotator, ANYONE)))

    def take_back(self, mask: Volume, sequence: str) -> None:
        """Note a mask that came from the viewer. Slicer goes on sending the points whose effect is in it."""
        facts = next((shown.facts for shown in self._about("shown") if shown.is_current), {})
        spent = [*facts.get("spent", ()), *facts.get("clicks", ())]
        self.mask_cache.put(self.case, ("shown",), self.annotator, self._cached(mask, sequence, spent=spent))
        self._drop(*_SEGMENT_SLOTS, "warned")

    def note_clicks(self, shown: CachedMask, clicks: list[Click]) -> None:
        self.mask_cache.put(
            self.case, ("shown",), self.annotator, replace(shown, facts=shown.facts | {"clicks": clicks})
        )

    def segments(self, sequence: str, grid: Grid) -> Segments:
        """Return what the segments held when the server last saw or filled them."""

        def on_grid(mask: CachedMask | None) -> np.ndarray:
            if not mask or mask.sequence != sequence:
                return np.zeros(grid.shape, np.uint8, order="F")
            return resampled(mask.volume, grid, labels=True).voxels

        top, covered, guessed = (self.mask_cache.get(self.case, slot, self.annotator) for slot in _SEGMENT_SLOTS)
        with_frames = on_grid(top or self.last_mask())
        classes = with_frames * (with_frames <= len(self.case.task.names))
        return Segments(classes, on_grid(covered), on_grid(guessed) > 0 if guessed else None)

    def may_overlap(self) -> bool:
        """Return whether Slicer has let segments overlap since the case was handed out."""
        return any(self.mask_cache.has(self.case, slot, self.annotator) for slot in ("scribbled", "covered"))

    def note_segments(self, segments: Segments, sequence: str, grid: Grid) -> None:
        """Note what the segments hold, where that is more than the last mask says."""
        for slot, voxels in zip(_SEGMENT_SLOTS, segments, strict=True):
            if voxels is not None and (slot == "held" or voxels.any()):
                mask = Volume(voxels.astype(np.uint8, copy=False), grid)
                self.mask_cache.put(self.case, (slot,), self.annotator, self._cached(mask, sequence))
            else:
                self._drop(slot)

    def note_scribbling(self) -> None:
        """Note that Slicer's brush no longer replaces other segments. It stays so until the next sample."""
        self.mask_cache.mark(self.case, "scribbled", self.annotator)

    def note_warning(self) -> None:
        """Note that the annotator was told of hidden edits. That holds until the next draft, scribble or submission."""
        self.mask_cache.mark(self.case, "warned", self.annotator)

    def was_warned(self) -> bool:
        return self.mask_cache.has(self.case, "warned", self.annotator)

    def _drop(self, *slots: Slot) -> None:
        for slot in slots:
            self.mask_cache.drop(self.case, slot, self.annotator)

    def clear(self) -> None:
        self._drop(*_SEGMENT_SLOTS, "scribbled", "warned")
        for key in (self.annotator, ANYONE):
            self.mask_cache.drop(self.case, "shown", key)
            if (sent := self.mask_cache.about(self.case, "sent", key)) and not sent.is_current:
                self.mask_cache.drop(self.case, "sent", key)

    def _cached(self, mask: Volume, sequence: str, **facts: object) -> CachedMask:
        return CachedMask(resampled(mask, self.case.grids[sequence], labels=True), sequence, facts)
