"""What an annotator's viewer shows of a case, as far as the server knows. A click does not bring its mask along."""

from dataclasses import dataclass, replace

from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.mask_cache import ANYONE, CachedMask, MaskCache, Slot
from vessel_tumor.store.labels.store import was_drawn_on

# A label's name and a voxel.
Click = list[str | int]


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

    def has_draft_of_replaced_scan(self) -> bool:
        """Return whether the last draft that the viewer was sent lay on a scan that the case no longer has."""
        for key in (self.annotator, ANYONE):
            if facts := self.mask_cache.outdated(self.case, "sent", key):
                return bool(facts.get("scan")) and not was_drawn_on(self.case, Notes(scan=facts["scan"]))
            if self.mask_cache.get(self.case, "sent", key):
                break
        return False

    def take_back(self, mask: Volume, sequence: str) -> None:
        """Note a mask that came from the viewer. Slicer goes on sending the points whose effect is in it."""
        facts = shown.facts if (shown := self.last_mask()) else {}
        spent = [*facts.get("spent", ()), *facts.get("clicks", ())]
        self.mask_cache.put(self.case, ("shown",), self.annotator, self._cached(mask, sequence, spent=spent))

    def note_clicks(self, shown: CachedMask, clicks: list[Click]) -> None:
        self.mask_cache.put(
            self.case, ("shown",), self.annotator, replace(shown, facts=shown.facts | {"clicks": clicks})
        )

    def clear(self) -> None:
        for key in (self.annotator, ANYONE):
            self.mask_cache.drop(self.case, "shown", key)
            if self.mask_cache.outdated(self.case, "sent", key):
                self.mask_cache.drop(self.case, "sent", key)

    def _cached(self, mask: Volume, sequence: str, **facts: object) -> CachedMask:
        return CachedMask(resampled(mask, self.case.grids[sequence], labels=True), sequence, facts)
