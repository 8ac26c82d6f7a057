"""A network with its recipe, and the mask it gives for a scan."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from scipy import ndimage
from torch import nn
from torch.nn import functional

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.devices import mixed_precision
from vessel_tumor.learning.metrics import expected_error
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.networks.nnret import NNRET
from vessel_tumor.networks.uur_cgan import Generator
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

ARCHITECTURES = {"nnret": NNRET, "uur_cgan": Generator}
# Small batches stay in a CPU's cache; a GPU wants large ones.
PIXELS_PER_BATCH = {"cpu": 100_000, "cuda": 2_000_000}
# Working slices predicted on each side of a slab, so that its edges see what they would in a whole scan.
SLAB_CONTEXT = 12


@dataclass(frozen=True)
class Prediction:
    labels: Volume
    uncertainty: float


class Model:
    def __init__(self, task: Task, recipe: Recipe, device: torch.device, weights: Path | None) -> None:
        """With no weights, the network is random and fit only to be trained."""
        self.task, self.recipe, self.device = task, recipe, device
        self.input_channels = len(task.sequences) * (2 * recipe.network.neighbours + 1)
        architecture = ARCHITECTURES[recipe.network.architecture]
        self.network: nn.Module = architecture(self.input_channels, len(task.regions), recipe.network)
        if weights:
            self.network.load_state_dict(load_file(weights))
        self.network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def serialised(self) -> bytes:
        return save({name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()})

    def segment(self, scan: Scan, slab: tuple[int, int] | None = None) -> Prediction:
        """Labels on the scan's grid. With `slab`, only that range of axial slices is sure to be filled."""
        prepared = prepare(scan, self.recipe.preparation)
        wanted = slice(None)
        if slab:
            inner = prepared.working_slices(*slab)
            wanted = slice(max(0, inner.start - SLAB_CONTEXT), inner.stop + SLAB_CONTEXT)
        regions = torch.zeros((len(self.task.regions), *prepared.image.shape[1:]))
        self._predict(prepared.image[:, wanted], out=regions[:, wanted])
        if not regions.sum().isfinite():
            raise Refusal("The model's output is not finite: its weights are damaged.")
        uncertainty = float(np.mean([expected_error(region.numpy()) for region in regions]))
        labels = np.zeros(scan.grid.shape, np.uint8, order="F")
        for index, name in enumerate(self.task.regions):
            if index:
                regions[index] = torch.minimum(regions[index], regions[index - 1])
            else:
                _drop_doubtful_pieces(regions[index].numpy(), self.recipe)
            labels[prepared.to_scan(regions[index], 0.5 if index else self.recipe.outline)] = self.task.shell_value(
                name
            )
        return Prediction(Volume(labels, scan.grid), uncertainty)

    @torch.no_grad()
    def _predict(self, image: torch.Tensor, out: torch.Tensor) -> None:
        """Add each region's probability, averaged over the recipe's planes, to `out`."""
        settings = self.recipe.network
        reach, multiple = settings.neighbours, 2 ** (len(settings.widths) - 1)
        for plane in settings.planes:
            slices, total = image.movedim(plane + 1, 0), out.movedim(plane + 1, 0)
            depth, _, height, width = slices.shape
            padded = functional.pad(slices, (0, -width % multiple, 0, -height % multiple, 0, 0, reach, reach))
            stacks = padded.unfold(0, 2 * reach + 1, 1).movedim(-1, 2)
            step = max(1, PIXELS_PER_BATCH[self.device.type] // (height * width))
            for start in range(0, depth, step):
                batch = stacks[start : start + step].flatten(1, 2)
                with mixed_precision(self.device):
                    logits = self.network(batch.to(self.device, torch.float32, memory_format=torch.channels_last))
                probability = logits[..., :height, :width].float().sigmoid().cpu()
                total[start : start + step] += probability / len(settings.planes)


def _drop_doubtful_pieces(probability: np.ndarray, recipe: Recipe) -> None:
    found = probability > recipe.outline
    if not recipe.smallest_piece or not found.any():
        return
    pieces, inside = ndimage.label(found, np.ones((3, 3, 3)))[0][found] - 1, probability[found]
    sizes = np.bincount(pieces)
    kept = (sizes >= recipe.smallest_piece) & (np.bincount(pieces, inside) >= recipe.least_confidence * sizes)
    # A lesion that is small or faint, but the only one, must not vanish.
    likely = np.bincount(pieces, inside > 0.5)
    kept[likely.argmax()] |= likely.any()
    probability[found] *= kept[pieces]
