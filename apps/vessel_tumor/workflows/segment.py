"""Segmenting a case."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from vessel_tumor.errors import Busy, Refusal
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.labels import Label
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.model import Model
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task, task_named
from vessel_tumor.workspace.cases import Case, View
from vessel_tumor.workspace.labels import DRAFT
from vessel_tumor.workspace.listing import stamp_of
from vessel_tumor.workspace.versions import Version
from vessel_tumor.workspace.workspace import Workspace

logger = logging.getLogger(__name__)
MOST_WAITING = 24
_waiting = threading.BoundedSemaphore(MOST_WAITING)
_running = threading.Lock()


@dataclass(frozen=True)
class Segmentation:
    label: Label
    model_version: str
    uncertainty: float

    def summary(self) -> dict[str, Any]:
        task, volume = self.label.task, self.label.volume
        voxels = volume.voxels.ravel("K")
        counts = np.bincount(voxels[voxels > 0], minlength=len(task.names) + 1)
        # A file that states no voxel size has no volume in ml.
        volumes = {
            name: float(f"{counts[task.values_of(name)].sum() * volume.grid.voxel_ml:.6g}")
            if volume.grid.measured
            else None
            for name in (*task.labels, *task.regions)
        }
        return {
            "label_names": dict(task.labels),
            "model_version": self.model_version,
            "volumes_ml": volumes,
            "uncertainty": round(self.uncertainty, 4),
        }

    def write(self, path: Path, dtype: str = "uint8", *, compress: bool = True) -> None:
        volume = Volume(self.label.volume.voxels.astype(dtype, copy=False), self.label.volume.grid)
        write_volume(path, volume, self.label.notes, compress=compress)


@lru_cache(maxsize=4)
def _loaded(task: str, recipe: Recipe, weights: Path, int8: Path | None, device: torch.device, _stamp: object) -> Model:
    try:
        model = Model(task_named(task), recipe, device, weights)
    except (OSError, SafetensorError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise Refusal(f"The weights of version {weights.parent.name} are missing or damaged.") from error
    if int8:
        try:
            return model.finish(int8.read_bytes())
        # ONNX Runtime's errors share no base class.
        except Exception:
            logger.warning("The 8-bit copy of version %s is unusable, so it runs more slowly.", weights.parent.name)
    return model.finish()


def model_of(version: Version, device: torch.device) -> Model:
    # A workspace that was replaced or restored may hold other weights under the same name.
    stamp = stamp_of(version.weights)
    return _loaded(version.card.task, version.card.recipe, version.weights, version.int8, device, stamp)


def has_skull(task: Task, scan: Scan) -> bool:
    return bool(task.largest_brain_ml and scan.grid.measured and scan.tissue_ml > task.largest_brain_ml)


def require_known_input(task: Task, version: Version, scan: Scan) -> None:
    version.card.require_voxel_size(scan.grid)
    if version.card.skull_stripped_only and has_skull(task, scan):
        raise Refusal(
            f"The {task.name} model {version.id} has seen only skull-stripped scans, and this one shows "
            f"{scan.tissue_ml:.0f} ml of tissue, more than a brain. Remove the skull first."
        )


@contextmanager
def _turn() -> Iterator[None]:
    """One scan at a time: each uses every core, and a gigabyte of memory."""
    if not _waiting.acquire(blocking=False):
        raise Busy(f"{MOST_WAITING} segmentations are already waiting. Try again in a minute.")
    try:
        with _running:
            yield
    finally:
        _waiting.release()


def segment(task: Task, view: View, version: Version, device: str = "auto", grid: Grid | None = None) -> Segmentation:
    """The mask on the view's grid, or on `grid` where the client holds the same voxels in another order."""
    view.case.require_fit(task)
    version.card.require_voxel_size(view.case.grids[view.case.reference])
    target = device_named(device)
    with _turn():
        scan = view.case.scan(task)
        require_known_input(task, version, scan)
        prediction = model_of(version, target).segment(scan)
        volume = resampled(prediction.labels, grid or view.source.header.grid, labels=True)
    notes = Notes(labels=dict(task.labels), scan=(view.case.reference, scan.digest), model_version=version.id)
    return Segmentation(Label(task, volume, view.sequence, notes), version.id, prediction.uncertainty)


def store_draft(workspace: Workspace, case: Case, result: Segmentation, tag: str = DRAFT) -> None:
    # Slicer takes a draft's segment names from params.label_names.
    info = {"model": result.label.task.name, "params": result.summary()}
    workspace.labels.save(case, tag, result.label, info, result.model_version)
