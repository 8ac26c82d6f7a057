"""Scoring a candidate and the served version on labels that neither was trained on."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import require_known_input
from vessel_tumor.learning.metrics import Overlap, mean_over_regions
from vessel_tumor.learning.model import Model
from vessel_tumor.store.models.cards import CaseUse, Comparison, Scores
from vessel_tumor.store.models.versions import Version
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example

# With this many held-out patients, slabs of training patients no longer count.
ENOUGH_PATIENTS = 2
# A model below this mean Dice has not learned, whatever it is compared with.
LEAST_DICE = 0.3


@dataclass(frozen=True)
class _Part:
    use: CaseUse
    file: Path
    grid: Grid
    missing: tuple[str, ...]
    digests: tuple[str, ...]
    has_parts: bool
    unknown: frozenset[str]
    pixels: int


@dataclass(frozen=True)
class Verdict:
    scored_on: list[CaseUse]
    scores: Scores
    comparison: Comparison | None
    serve: bool
    reason: str


class Validator:
    """Keeps held-out parts on disk, so that labels edited during the run cannot tilt the comparison."""

    def __init__(self, task: Task, folder: Path, rival: Version | None) -> None:
        self._task, self._folder, self._rival = task, folder, rival
        self._held: list[_Part] = []
        self._by_rival: dict[str, Overlap] = {}

    def hold(self, use: CaseUse, example: Example, pixels: int) -> None:
        file = self._folder / f"held-{len(self._held)}.npz"
        checked = np.empty(0) if example.checked is None else example.checked
        np.savez(file, example.label.voxels, checked, *example.scan.channels)
        scan, has_parts = example.scan, example.has_parts(self._task)
        self._held.append(
            _Part(use, file, scan.grid, scan.missing, example.digests, has_parts, example.unknown, pixels)
        )

    @property
    def pixels(self) -> int:
        """How many pixels scoring the candidate will put through its network."""
        return sum(part.pixels for part in self._held)

    def score_rival(self, rival_model: Model | None, deadline: float) -> None:
        """Settle which parts count: those fair to both come first, and as many as there is time for."""
        fair = [part for part in self._held if not self._rival_has_seen(part)]
        parts = fair or self._held
        patients = [part for part in parts if not part.use.slab]
        self._held = patients if len(patients) >= ENOUGH_PATIENTS else parts
        if not (fair and self._rival and rival_model):
            return
        for count, part in enumerate(self._held):
            if count and time.monotonic() > deadline:
                self._held = self._held[:count]
                break
            self._by_rival[part.use.scan] = self._overlap(rival_model, part, self._rival)

    def verdict(self, candidate: Model, int8: bytes | None) -> Verdict:
        task, uses = self._task, [part.use for part in self._held]
        if not uses:
            reason = "No labelled data is left that it, or the model it started from, was not trained on."
            if self._rival:
                reason = f"The served version {self._rival.id} or the candidate has seen all the labelled data."
            return Verdict([], {}, None, False, f"{reason} Label more cases.")
        candidate.finish(int8)
        scores = sum((self._overlap(candidate, part) for part in self._held), Overlap(task)).dice()
        own = mean_over_regions(task, scores)
        if self._rival and not self._by_rival:
            reason = f"The served version {self._rival.id} has seen all the held-out data, so no comparison is fair."
            return Verdict(uses, scores, None, False, f"{reason} Label more cases.")
        comparison, to_beat, reason = None, 0.0, f"Mean Dice {own:.3f} on held-out data"
        if self._rival:
            rival_scores = sum(self._by_rival.values(), Overlap(task)).dice()
            comparison = Comparison(rival=self._rival.id, scores=rival_scores)
            to_beat = mean_over_regions(task, rival_scores)
            reason += f", against {to_beat:.3f} for {self._rival.id}"
        # Regions that are rightly empty score 1, so the floor looks at the outermost region too.
        outermost = scores[next(iter(task.regions))]
        if min(own, outermost or 0) < LEAST_DICE:
            return Verdict(uses, scores, comparison, False, f"{reason}: too little learned. Train for longer.")
        return Verdict(uses, scores, comparison, own > to_beat, f"{reason}.")

    def _rival_has_seen(self, part: _Part) -> bool:
        return bool(self._rival and self._rival.card.has_seen(part.digests, part.use.slab))

    def _overlap(self, model: Model, part: _Part, version: Version | None = None) -> Overlap:
        with np.load(part.file) as stored:
            truth, checked, *channels = stored.values()
        scan = Scan(tuple(channels), part.grid, part.missing)
        try:
            if version:
                require_known_input(self._task, version, scan)
        except Refusal:
            # A scan that the served version refuses gets no mask from it.
            predicted = np.zeros_like(truth)
        else:
            predicted = model.segment(scan, part.use.slab).labels.voxels
        if checked.size:
            predicted = predicted * checked
        scored = slice(*part.use.slab) if part.use.slab else slice(None)
        return Overlap.of(
            self._task,
            predicted[..., scored],
            truth[..., scored],
            outline_only=not part.has_parts,
            unknown=part.unknown,
        )
