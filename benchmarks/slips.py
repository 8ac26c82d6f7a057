"""Which spoiled labels a run holds back for review, and which true ones."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import pools
from bench import Bench
from figures import Result, figure
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.appearance import oddities, traits_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import Example
from vessel_tumor.training.slips import slip_in

SHIFT_MM = 10


def _spoiled(example: Example, stranger: Example) -> Iterator[tuple[str, np.ndarray]]:
    label = example.label.voxels
    yield "shifted", np.roll(label, round(SHIFT_MM / example.scan.grid.spacing[1]), axis=1)
    centred = stranger.label.grid.affine.copy()
    centred[:3, 3] += _centre(example) - _centre(stranger)
    moved = Volume(stranger.label.voxels, replace(stranger.label.grid, affine=centred))
    yield "another patient's", resampled(moved, example.label.grid, labels=True).voxels
    if example.has_parts(TUMOR):
        yield "edema left out", label * (label != TUMOR.labels["edema"])
        yield "edema and enhancing swapped", np.array([0, 1, 3, 2], np.uint8)[label]


def _centre(example: Example) -> np.ndarray:
    return (example.scan.grid.affine @ [*np.argwhere(example.scan.tissue).mean(0), 1])[:3]


def slips(bench: Bench) -> Result:
    """The share of true labels, and of spoiled ones, that a run from the starter would hold back for review."""
    starter = bench.starter(TUMOR)
    model, held = model_of(starter, device_named("auto")), {}
    for kind in (pools.gliomas, pools.low_grade):
        examples = list(bench.examples(TUMOR, bench.scored(kind)).values())
        for example, stranger in zip(examples, [*examples[1:], examples[0]], strict=True):
            bench.require_unseen(starter, example)
            prediction = model.segment(example.scan)
            is_judged = not oddities(traits_of(TUMOR, example.scan), starter.card.appearance or {})
            for name, voxels in [("true", example.label.voxels), *_spoiled(example, stranger)]:
                spoiled = replace(example, label=Volume(voxels, example.label.grid))
                held.setdefault(name, []).append(slip_in(TUMOR, spoiled, prediction) if is_judged else None)
    figures = [figure(f"{name}, of {len(why)}", sum(map(bool, why))) for name, why in held.items()]
    return {"figures": figures, "reasons": held}
