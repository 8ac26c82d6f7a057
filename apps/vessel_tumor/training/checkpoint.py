"""What an interrupted run leaves behind, so that the same request goes on from there."""

import io
import json
import pickle
from pathlib import Path
from typing import Any

import torch

from vessel_tumor.learning.training import Trainer
from vessel_tumor.store.files import replacing, unless_disk_is_full
from vessel_tumor.training.folds import Weights

# Changes with what a checkpoint holds, so that one from another release is not resumed.
LAYOUT = 4
# For each fold, the labels that it learns from.
Labels = list[list[str]]


def load_state(path: Path) -> dict[str, Any]:
    return dict(torch.load(path, map_location="cpu", weights_only=True))


class Checkpoint:
    def __init__(self, path: Path, settings: Any) -> None:
        """Read the checkpoint, if any. `settings` is JSON of whatever shapes the weights, beside the labels."""
        self.path, self._settings = path, json.dumps([LAYOUT, settings], sort_keys=True)
        try:
            state = load_state(path)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            state = {}
        self._labels = state.get("labels") if state.get("settings") == self._settings else None
        # If time cut the interrupted run's reading short, after how many cases.
        self.cases_read: int | None = state["cases_read"] if self._labels else None
        # The weights and the number of steps of each fold that it finished.
        self.finished: list[tuple[Weights, int]] = state.get("finished", [])

    @property
    def has_same_settings(self) -> bool:
        return self._labels is not None

    def fits(self, labels: Labels) -> bool:
        return self._labels == labels

    def save(
        self, trainer: Trainer, labels: Labels, cases_read: int | None, finished: list[tuple[Weights, int]]
    ) -> None:
        # torch's own writer does not say that the disk is full, and a run can do without its checkpoint.
        state, packed = (
            {"settings": self._settings, "labels": labels, "cases_read": cases_read, "finished": finished},
            io.BytesIO(),
        )
        torch.save(trainer.state() | state, packed)
        with unless_disk_is_full(), replacing(self.path) as partial:
            partial.write_bytes(packed.getbuffer())

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
