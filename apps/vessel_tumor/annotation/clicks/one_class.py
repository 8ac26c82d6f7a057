"""Gestures on any task's classes, put as gestures on one class against the rest, which is all that the rules know."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vessel_tumor.annotation.clicks.gestures import Gesture, Patch, Seeds
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.tasks import Task

Proposer = Callable[[Gesture, Seeds], Patch]


class OneClassProposer:
    """Asks a proposer that was made for the `standard` task, whose last value stands for all that it marks."""

    def __init__(
        self,
        task: Task,
        evidence: Evidence,
        labels: np.ndarray,
        standard: Task,
        proposer_for: Callable[[Evidence, np.ndarray], Proposer],
    ) -> None:
        self._task, self._evidence, self._labels = task, evidence, labels
        self._standard, self._proposer_for = standard, proposer_for
        self._proposers: dict[int, Proposer] = {}

    def __call__(self, gesture: Gesture, seeds: Seeds) -> Patch:
        """Return a gesture's patch.

        One on a class takes from that class, and one on the background adds to the class that it asks for.
        """
        value = gesture.found or gesture.wanted
        foreground = max(self._standard.names.values())
        if value not in self._proposers:
            labels = (self._labels == value) * np.uint8(foreground)
            self._proposers[value] = self._proposer_for(self._evidence_for(value), labels)
        others = [voxels for wanted, voxels in seeds.items() if wanted != value]
        own_seeds = {foreground: seeds[value]} if value in seeds else {}
        if others:
            own_seeds[0] = np.concatenate(others)
        wanted, found = (0, foreground) if gesture.found else (foreground, 0)
        patch = self._proposers[value](Gesture(wanted, found, gesture.voxels), own_seeds)
        return replace(patch, mask=patch.mask & (self._labels[patch.box] == gesture.found))

    def _evidence_for(self, value: int) -> Evidence:
        """Return the evidence as the standard task would have it.

        That is the belief in the smallest region that holds the class, and the sequences in that task's order.
        """
        task, evidence = self._task, self._evidence
        assessed = list(task.regions)[: len(evidence.beliefs)]
        holding = [index for index, region in enumerate(assessed) if value in task.values_of(region)]
        belief = evidence.beliefs[holding[-1]] if holding else np.zeros_like(evidence.beliefs[0])
        image = evidence.prepared.image
        channels = image.new_zeros(len(self._standard.sequences), *image.shape[1:])
        # Sequences that the standard task does not know take the places that are left.
        spare = (index for index, name in enumerate(task.sequences) if name not in self._standard.sequences)
        for place, name in enumerate(self._standard.sequences):
            index = task.sequences.index(name) if name in task.sequences else next(spare, None)
            if index is not None:
                channels[place] = image[index]
        return replace(evidence, prepared=replace(evidence.prepared, image=channels), beliefs=belief[None])
