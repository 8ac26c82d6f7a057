"""A network with its recipe, and the mask it gives for a scan."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from scipy import ndimage
from torch import nn

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.engines import fastest_engine, torch_engine
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.metrics import expected_error
from vessel_tumor.learning.prepare import bounding_box, prepare
from vessel_tumor.learning.slicewise import probabilities
from vessel_tumor.networks.nnret import NNRET
from vessel_tumor.networks.uur_cgan import Generator
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

ARCHITECTURES = {"nnret": NNRET, "uur_cgan": Generator}
# Working slices predicted on each side of a slab, so that its edges see what they would in a whole scan.
SLAB_CONTEXT = 12


@dataclass(frozen=True)
class Prediction:
    labels: Volume
    uncertainty: float
    evidence: Evidence
    # Whether it gives the outermost region without its parts.
    outline_only: bool = False


@dataclass(frozen=True)
class Learned:
    """What a model's labelled scans showed it."""

    sequences: tuple[str, ...]
    outline_only: bool = False


class Model:
    def __init__(self, task: Task, recipe: Recipe, device: torch.device, weights: Path | None) -> None:
        """With no weights, the network is random and fit only to be trained."""
        self.task, self.recipe, self.device = task, recipe, device
        self.learned = Learned(task.sequences)
        self.input_channels = len(task.sequences) * (2 * recipe.network.neighbours + 1)
        architecture = ARCHITECTURES[recipe.network.architecture]
        self.network: nn.Module = architecture(self.input_channels, len(task.regions), recipe.network)
        if weights:
            self.network.load_state_dict(load_file(weights))
        self.network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self._engine = torch_engine(self.network, device)

    def finish(self, int8: bytes | None = None) -> "Model":
        """Predict by the fast path from now on. It holds a copy of the weights, so training must be over."""
        self._engine = fastest_engine(self.network, self.input_channels, self.device, int8)
        return self

    def serialised(self) -> bytes:
        return save({name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()})

    def segment(
        self, scan: Scan, slab: tuple[int, int] | None = None, pause: Callable[[], None] | None = None
    ) -> Prediction:
        """Labels on the scan's grid. With `slab`, only that range of axial slices is sure to be filled.

        `pause` is called before each batch of slices, so that other work can go first.
        """
        task, recipe = self.task, self.recipe
        prepared = prepare(scan, recipe.preparation)
        unseen = [name for name in task.sequences if name not in self.learned.sequences]
        prepared.image[[task.sequences.index(name) for name in unseen]] = 0
        outline_only = self.learned.outline_only or task.parts_need in (*scan.missing, *unseen)
        values = task.outline if outline_only else {name: task.shell_value(name) for name in task.regions}
        wanted = slice(None)
        if slab:
            inner = prepared.working_slices(*slab)
            wanted = slice(max(0, inner.start - SLAB_CONTEXT), inner.stop + SLAB_CONTEXT)
        regions = torch.zeros((len(task.regions), *prepared.image.shape[1:]))
        engine = self._engine.pausing(pause) if pause else self._engine
        probabilities(engine, recipe, prepared.image[:, wanted], out=regions[:, wanted])
        if not regions.sum().isfinite():
            raise Refusal("The model's output is not finite: its weights are damaged.")
        uncertainty = expected_error(task, [region.numpy() for region in regions[: len(values)]])
        evidence = Evidence.of(prepared, regions[: len(values)], scan.grid)
        labels = np.zeros(scan.grid.shape, np.uint8, order="F")
        for index, value in enumerate(values.values()):
            if index:
                torch.minimum(regions[index], regions[index - 1], out=regions[index])
            else:
                _drop_doubtful_pieces(regions[index].numpy(), recipe)
            prepared.paint(labels, regions[index], 0.5 if index else recipe.outline, value)
        return Prediction(Volume(labels, scan.grid), uncertainty, evidence, outline_only)


def _drop_doubtful_pieces(probability: np.ndarray, recipe: Recipe) -> None:
    joined = probability > (recipe.bridge or recipe.outline)
    if not recipe.smallest_piece or not joined.any():
        return
    box = bounding_box(joined, 0)
    probability, joined = probability[box], joined[box]
    pieces, inside = ndimage.label(joined, np.ones((3, 3, 3)))[0][joined] - 1, probability[joined]
    found = inside > recipe.outline
    sizes, certainty = np.bincount(pieces, found), np.bincount(pieces, inside * found)
    kept = (sizes >= recipe.smallest_piece) & (certainty >= recipe.least_confidence * sizes)
    # A lesion that is small or faint, but the only one, must not vanish.
    likely = np.bincount(pieces, inside > 0.5)
    kept[likely.argmax()] |= likely.any()
    probability[joined] *= kept[pieces]
