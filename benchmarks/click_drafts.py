"""Drafts of the pools' patients with their true labels, on which clicks are simulated."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.labels import is_outline
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.metrics import as_outline
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.prepare import Prepared
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, Task
from vessel_tumor.training.examples import Example, labelled_cases, read_example

# What a spoiled scan with all four sequences may lack.
LACKING = (("t2", "t1"), ("flair",), ("t1c", "t1"), ("flair", "t1"), ("t1",))


@dataclass(frozen=True)
class Draft:
    """Its masks run (z, y, x)."""

    task: Task
    evidence: Evidence
    labels: np.ndarray
    truth: np.ndarray

    def save(self, path: Path) -> None:
        prepared, grid = self.evidence.prepared, self.evidence.grid
        box = [(side.start, side.stop) for side in prepared.box]
        image = prepared.voxels.astype(np.float16)
        arrays = (image, box, prepared.spacing, self.evidence.beliefs, grid.affine, self.labels, self.truth)
        torch.save([torch.from_numpy(np.ascontiguousarray(one)) for one in arrays], path)

    @classmethod
    def load(cls, path: Path) -> "Draft":
        image, box, spacing, beliefs, affine, labels, truth = (one.numpy() for one in torch.load(path, mmap=True))
        prepared = Prepared(image, tuple(slice(*side) for side in box.tolist()), spacing)
        return cls(TUMOR, Evidence(prepared, beliefs, Grid(labels.T.shape, affine)), labels, truth)


def spoiled(scan: Scan, truth: np.ndarray, rng: np.random.Generator) -> Scan:
    """The scan with fewer sequences, and with its lesion's contrast changed unevenly, so that a model errs anew."""
    if not scan.missing:
        for name in LACKING[rng.integers(len(LACKING))]:
            scan = scan.without(TUMOR.sequences.index(name), name)
    near = torch.from_numpy(ndimage.gaussian_filter(np.float32(truth[::4, ::4, ::4] > 0), 1.0))[None, None]
    knots = torch.from_numpy(rng.uniform(-0.3, 0.9, (1, 1, 10, 10, 8))).float()
    fading = near * torch.nn.functional.interpolate(knots, near.shape[2:], mode="trilinear")
    fading = torch.nn.functional.interpolate(fading, truth.shape, mode="trilinear")[0, 0].numpy()
    channels = []
    for name, channel in zip(TUMOR.sequences, scan.channels, strict=True):
        if name not in scan.missing:
            usual = np.float32(np.median(channel[::4, ::4, ::4][scan.tissue[::4, ::4, ::4]]))
            channel = np.asfortranarray(channel + fading * (usual - channel) * (channel > 0))
        channels.append(channel)
    return replace(scan, channels=tuple(channels))


def _draft(model: Model, scan: Scan, truth: np.ndarray) -> Draft:
    prediction = model.segment(scan)
    labels = prediction.labels.voxels
    if prediction.outline_only or is_outline(TUMOR, truth):
        labels, truth = as_outline(TUMOR, labels), as_outline(TUMOR, truth)
    return Draft(TUMOR, prediction.evidence, labels.T, truth.T)


def _drafts_of(example: Example, models: Sequence[Model], rng: np.random.Generator) -> Iterator[Draft]:
    """One by each model; then more of a spoiled scan, where the label has classes, since those are few."""
    truth = example.label.voxels
    for model in models:
        yield _draft(model, example.scan, truth)
    if truth.any():
        for model in models if example.has_parts(TUMOR) else models[:1]:
            yield _draft(model, spoiled(example.scan, truth, rng), truth)


def write_drafts(studies: Path, starters: Sequence[Path], folder: Path) -> None:
    """Write each labelled case's drafts as CASE.NUMBER.pt, unless they are there. The first starter's is number 0."""
    folder.mkdir(exist_ok=True)
    versions = [Workspace(studies, starters=one).versions.get(TUMOR, "starter") for one in starters]
    models = [model_of(version, "cpu", TUMOR) for version in versions]
    workspace = Workspace(studies, starters=None)
    for case in labelled_cases(workspace, TUMOR):
        name = Path(case.id).name
        if not (folder / f"{name}.0.pt").exists():
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            drafts = list(_drafts_of(read_example(workspace, TUMOR, case), models, rng))
            for number, draft in reversed(list(enumerate(drafts))):
                draft.save(folder / f"{name}.{number}.pt")
