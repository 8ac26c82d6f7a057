"""The beliefs behind a draft that was made ahead. Clicks need them, and would otherwise run the networks again."""

import json
import zlib
from pathlib import Path

import numpy as np

from vessel_tumor.store.cases.case import View
from vessel_tumor.store.files import replacing
from vessel_tumor.store.labels.mask_cache import UNREADABLE, folder_name
from vessel_tumor.store.workspace import Workspace


def _path(workspace: Workspace, view: View) -> Path:
    """Return a file among the case's cached masks, so that it goes when they do."""
    return workspace.folder / "drafts" / folder_name(view.case.id) / f"beliefs-{folder_name(view.sequence)}.npz"


def keep_beliefs(workspace: Workspace, view: View, made_by: list[str], beliefs: np.ndarray) -> None:
    # NumPy's own compression takes several times as long.
    packed = np.frombuffer(zlib.compress(beliefs.tobytes(), 1), np.uint8)
    with replacing(_path(workspace, view)) as path:
        np.savez(path, origin=json.dumps(made_by), shape=beliefs.shape, packed=packed)


def kept_beliefs(workspace: Workspace, view: View, made_by: list[str]) -> np.ndarray | None:
    """Return the beliefs. None if there are none, or they are damaged, or of other files or another version."""
    try:
        with np.load(_path(workspace, view)) as stored:
            if str(stored["origin"]) != json.dumps(made_by):
                return None
            return np.frombuffer(bytearray(zlib.decompress(stored["packed"])), np.uint8).reshape(stored["shape"])
    except UNREADABLE:
        return None
