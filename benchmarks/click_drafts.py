"""Drafts of the pools' patients with their true labels, on which clicks are simulated."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

import pools
from bench import Bench
from loop import Patient
from rendering.studies import read
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.labels import is_outline
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.metrics import as_outline
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.prepare import Prepared, prepare
from vessel_tumor.store.models.cards import Card
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, Task
from vessel_tumor.tasks.editing import new_task
from vessel_tumor.training.examples import Example, labelled_cases, read_example

DRAFTER_MINUTES = 6
# A team's own task, of which the click network knows nothing.
OWN = new_task("lesions", ["t1c"], ["lesion"], ["*"])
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
        evidence = Evidence(prepared, beliefs, Grid(labels.T.shape, affine))
        return cls(TUMOR if len(beliefs) else OWN, evidence, labels, truth)


def undrafted(patient: Patient) -> Draft:
    """The patient's first scan, with its skull, as the case of a team's own task that has no model."""
    scan, truth = Scan.of({"t1c": read(patient.scans[0])}), np.uint8(read(patient.label).voxels > 0)
    prepared = prepare(scan, OWN.recipes["default"].preparation)
    evidence = Evidence(prepared, np.zeros((0, *prepared.voxels.shape[1:]), np.uint8), scan.grid)
    return Draft(OWN, evidence, np.zeros_like(truth.T), truth.T)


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


def _drafts_of(example: Example, models: Sequence[tuple[Card, Model]], rng: np.random.Generator) -> Iterator[Draft]:
    """One by the first model, and one by each other that has not learned the patient. Then some of a spoiled scan."""
    truth = example.label.voxels
    drafting = [models[0][1], *(model for card, model in models[1:] if not card.has_seen(example.digests))]
    for model in drafting:
        yield _draft(model, example.scan, truth)
    if truth.any():
        # Labels with classes are few, so they get more.
        for model in drafting[: 3 if example.has_parts(TUMOR) else 1]:
            yield _draft(model, spoiled(example.scan, truth, rng), truth)


def train_drafters(bench: Bench, kinds: Sequence[Sequence[Patient]]) -> list[Version]:
    """Models of half the patients of each kind, halved in two ways. They err on the others as one does in use."""
    learned = [[one for one in kind if one.id not in pools.VALIDATION] for kind in kinds]
    versions = []
    for run, half in product((1, 2), (0, 1)):
        patients = [one for kind in learned for place, one in enumerate(kind) if place // run % 2 == half]
        versions.append(bench.train(f"drafter-{run}-{half}", TUMOR, patients, DRAFTER_MINUTES, hold_out=False).version)
    return versions


def write_drafts(studies: Path, versions: Sequence[Version], folder: Path) -> None:
    """Write each labelled case's drafts as CASE.NUMBER.pt."""
    folder.mkdir(exist_ok=True)
    models = [(version.card, model_of(version, "cpu", TUMOR)) for version in versions]
    workspace = Workspace(studies, starters=None)
    for case in labelled_cases(workspace, TUMOR):
        name = Path(case.id).name
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        for number, draft in enumerate(_drafts_of(read_example(workspace, TUMOR, case), models, rng)):
            draft.save(folder / f"{name}.{number}.pt")
