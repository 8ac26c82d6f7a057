"""Which spoiled labels a run holds back for review, and which true ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from skimage.transform import resize

import pools
from bench import Bench
from figures import Result, figure
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.appearance import oddities, traits_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.slips import slip_in

SHIFT_MM = 10
FAULTS = LEFT_OUT, SHIFTED, SWAPPED, STRANGERS = "class left out", "shifted", "classes swapped", "another patient's"
# These take a label with classes.
OF_CLASSES = (LEFT_OUT, SWAPPED)


def spoiled(
    fault: str, label: np.ndarray, spacing: Sequence[float], values: Mapping[str, int], stranger: np.ndarray
) -> np.ndarray:
    """Return a glioma's label with the fault. `values` numbers its classes, and `stranger` is another's label."""
    edema, enhancing = values["edema"], values["enhancing_tumor"]
    if fault == LEFT_OUT:
        return label * (label != edema)
    if fault == SWAPPED:
        return np.select([label == edema, label == enhancing], [enhancing, edema], label).astype(label.dtype)
    if fault == SHIFTED:
        return np.roll(label, round(SHIFT_MM / spacing[1]), axis=1)
    return resize(stranger, label.shape, order=0)


def slips(bench: Bench) -> Result:
    """The share of true labels, and of spoiled ones, that a run from the starter would hold back for review."""
    starter = bench.starter(TUMOR)
    model, held = model_of(starter, device_named("auto")), {}
    for kind in (pools.gliomas, pools.low_grade):
        examples = list(bench.examples(TUMOR, bench.scored(kind)).values())
        for example, stranger in zip(examples, [*examples[1:], examples[0]], strict=True):
            bench.require_unseen(starter, example)
            prediction = model.segment(example.scan)
            is_familiar = not oddities(traits_of(TUMOR, example.scan), starter.card.appearance or {})
            label, grid = example.label.voxels, example.label.grid
            labels = {"true": label} | {
                fault: spoiled(fault, label, grid.spacing, TUMOR.labels, stranger.label.voxels)
                for fault in FAULTS
                if fault not in OF_CLASSES or example.has_parts(TUMOR)
            }
            for name, voxels in labels.items():
                labelled = replace(example, label=Volume(voxels, grid))
                held.setdefault(name, []).append(slip_in(TUMOR, labelled, prediction, is_familiar=is_familiar))
    figures = [figure(f"{name}, of {len(why)}", sum(map(bool, why))) for name, why in held.items()]
    return {"figures": figures, "reasons": held}
