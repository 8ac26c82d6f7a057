"""What an interrupted run leaves behind, so that the same request goes on from there."""

import hashlib
import json
import pickle
from pathlib import Path
from typing import Any

import torch

from vessel_tumor.learning.training import Trainer
from vessel_tumor.workspace.files import replacing


def load_state(path: Path) -> dict[str, Any]:
    return dict(torch.load(path, map_location="cpu", weights_only=True))


class Checkpoint:
    def __init__(self, path: Path, request: Any) -> None:
        """`request` is JSON that covers whatever shapes the weights: labels, settings and the starting point."""
        self.path = path
        self._request = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()

    def fits(self) -> bool:
        try:
            return bool(load_state(self.path).get("request") == self._request)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            return False

    def save(self, trainer: Trainer) -> None:
        with replacing(self.path) as partial:
            torch.save(trainer.state() | {"request": self._request}, partial)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
