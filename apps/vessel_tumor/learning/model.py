"""A network with its recipe, and the mask it gives for a scan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from nibabel.affines import apply_affine
from safetensors.torch import load_file, save
from torch import nn
from torch.nn import functional

from vessel_tumor.errors import SystemFault
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.morphometry.lesions import SMALLEST_LESION_ML
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.coarse import coarse_probabilities
from vessel_tumor.learning.engines import fastest_engine, torch_engine
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.metrics import ExpectedError, expected_errors
from vessel_tumor.learning.pieces import Pieces, drop_doubtful_pieces
from vessel_tumor.learning.prepare import Prepared, prepare
from vessel_tumor.learning.slicewise import probabilities
from vessel_tumor.learning.transfer import added_regions, transferred
from vessel_tumor.networks.coarse_unet import CoarseUNet
from vessel_tumor.networks.nnret import NNRET
from vessel_tumor.networks.uur_cgan import Generator
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

ARCHITECTURES = {"nnret": NNRET, "uur_cgan": Generator}
# Working slices predicted on each side of a slab, so that its edges see what they would in a whole scan.
SLAB_CONTEXT = 12
# Begins the names of the coarse stage's weights.
COARSE = "coarse."


@dataclass(frozen=True)
class PossibleLesion:
    """A piece that the networks found, and that was too small or too doubtful for the mask."""

    ml: float
    # Its centre in the world, and as shares of the way across the tissue towards right, anterior and superior.
    position: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True)
class Prediction:
    labels: Volume
    # For each region that was assessed.
    errors: dict[str, ExpectedError]
    evidence: Evidence
    # Whether it gives the outermost region without its parts.
    outline_only: bool
    left_out: list[PossibleLesion]
    # The task's classes that the model does not know.
    unknown: frozenset[str] = frozenset()

    @property
    def uncertainty(self) -> float:
        """The 1 - Dice that it expects. Each region counts alike."""
        return float(np.mean([error.dice_lost for error in self.errors.values()]))


@dataclass(frozen=True)
class Learned:
    """What a model's labelled scans showed it."""

    sequences: tuple[str, ...]
    outline_only: bool = False


class Model:
    def __init__(
        self, task: Task, recipe: Recipe, device: torch.device, weights: Path | None, trained_for: Task | None = None
    ) -> None:
        """Build the networks, at random or from weights. Those `trained_for` another task need further training."""
        self.task, self.recipe, self.device = task, recipe, device
        # The task as it now stands, which gives the order of a scan's channels and the values of a mask.
        self.serving = task
        self.learned = Learned(task.sequences)
        self.input_channels = len(task.sequences) * recipe.network.input_slices
        self.output_channels = len(task.regions) * recipe.network.slices
        architecture = ARCHITECTURES[recipe.network.architecture]
        self.network: nn.Module = architecture(self.input_channels, self.output_channels, recipe.network)
        self.coarse = (
            CoarseUNet(len(task.sequences), len(task.regions), recipe.coarse.widths) if recipe.coarse else None
        )
        self.has_untrained_outputs = bool(weights and trained_for and any(added_regions(trained_for, task)))
        if weights:
            state = load_file(weights)
            if trained_for and trained_for is not task:
                state = transferred(state, trained_for, task, recipe.network)
            self.load_state_dict(state)
        if self.coarse:
            self.coarse.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self.network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self._engine = torch_engine(self.network, device)

    def finish(self, int8: bytes | None = None) -> "Model":
        """Predict by the fast path from now on. It holds a copy of the weights, so training must be over."""
        self._engine = fastest_engine(self.network, self.input_channels, self.device, int8)
        return self

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self.network.state_dict() | (self.coarse.state_dict(prefix=COARSE) if self.coarse else {})

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.network.load_state_dict({name: one for name, one in state.items() if not name.startswith(COARSE)})
        if self.coarse:
            own = {name.removeprefix(COARSE): one for name, one in state.items() if name.startswith(COARSE)}
            self.coarse.load_state_dict(own)

    def serialised(self) -> bytes:
        return save({name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()})

    def segment(
        self, scan: Scan, slab: tuple[int, int] | None = None, pause: Callable[[], None] | None = None
    ) -> Prediction:
        """Predict labels on the scan's grid. With `slab`, only that range of axial slices is sure to be filled.

        `pause` is called before each batch of slices, so that other work can go first.
        """
        task, recipe = self.task, self.recipe
        scan = scan.reordered(self.serving.sequences, task.sequences)
        prepared = prepare(scan, recipe.preparation)
        unseen = [name for name in task.sequences if name not in self.learned.sequences]
        prepared.image[[task.sequences.index(name) for name in unseen]] = 0
        outline_only = self.learned.outline_only or task.parts_need in (*scan.missing, *unseen)
        regions = self._probabilities(prepared, 1 if outline_only else len(task.regions), slab, pause)
        if not regions.sum().isfinite():
            raise SystemFault("The model's output is not finite: its weights are damaged.")
        errors = expected_errors(task, recipe, [region.numpy() for region in regions])
        evidence = self._evidence(prepared, regions, scan.grid)
        roots = [index for index in task.roots if index < len(regions)]
        foreground = regions[0] if len(roots) == 1 else regions[roots].sum(0).clamp_(max=1)
        dropped = drop_doubtful_pieces(foreground.numpy(), recipe)
        labels = np.zeros(scan.grid.shape, np.uint8, order="F")
        if outline_only:
            prepared.paint(labels, foreground, recipe.outline, self.serving.names[next(iter(task.outline))])
        else:
            self._paint(labels, prepared, regions, foreground)
        left_out = _possible_lesions(dropped, prepared, scan.grid) if self.serving.measures == "lesions" else []
        unknown = frozenset(self.serving.labels.keys() - task.labels.keys())
        return Prediction(Volume(labels, scan.grid), errors, evidence, outline_only, left_out, unknown)

    def _probabilities(
        self, prepared: Prepared, count: int, slab: tuple[int, int] | None, pause: Callable[[], None] | None
    ) -> torch.Tensor:
        """Return the probabilities of the first `count` regions, on the working grid."""
        recipe, roots = self.recipe, [index for index in self.task.roots if index < count]
        wanted = slice(None)
        if slab:
            inner = prepared.working_slices(*slab)
            wanted = slice(max(0, inner.start - SLAB_CONTEXT), inner.stop + SLAB_CONTEXT)
        regions = torch.zeros((len(self.task.regions), *prepared.image.shape[1:]))
        engine = self._engine.pausing(pause) if pause else self._engine
        coarse = self._coarse_probabilities(prepared, count)
        guide = None if coarse is None else reduce(torch.maximum, (coarse[index, wanted] for index in roots))
        probabilities(engine, recipe, prepared.image[:, wanted], regions[:, wanted], guide, roots)
        if recipe.coarse and coarse is not None:
            for region, opinion, vote in zip(regions, coarse, recipe.coarse.votes, strict=False):
                region[wanted].lerp_(opinion[wanted], vote)
        return regions[:count]

    def _paint(self, labels: np.ndarray, prepared: Prepared, regions: torch.Tensor, foreground: torch.Tensor) -> None:
        """Paint each region over those round it, and over those beside it where it is likelier than they are."""
        task, name_of = self.task, {value: name for name, value in self.task.labels.items()}
        # By parent: the highest probability among its regions so far.
        likeliest: dict[int | None, torch.Tensor] = {}
        for region, probability, parent in zip(task.regions, regions, task.parents, strict=True):
            torch.minimum(probability, foreground if parent is None else regions[parent], out=probability)
            shown, threshold = (foreground, self.recipe.outline) if parent is None else (probability, 0.5)
            if parent in likeliest:
                shown = torch.minimum(shown, threshold + probability - likeliest[parent])
                probability = torch.maximum(probability, likeliest[parent])
            likeliest[parent] = probability
            prepared.paint(labels, shown, threshold, self.serving.labels[name_of[task.shell_value(region)]])

    def _evidence(self, prepared: Prepared, regions: torch.Tensor, grid: Grid) -> Evidence:
        """Return the evidence in the served task's sequences and regions. One that the model does not know is empty."""
        task, serving = self.task, self.serving
        if serving is not task:
            images = dict(zip(task.sequences, prepared.image, strict=True))
            blank = torch.zeros_like(prepared.image[0])
            prepared = replace(prepared, image=torch.stack([images.get(name, blank) for name in serving.sequences]))
            if len(regions) == len(task.regions):
                own = dict(zip(task.regions, regions, strict=True))
                regions = torch.stack([own.get(name, blank.float()) for name in serving.regions])
        return Evidence.of(prepared, regions, grid)

    def _coarse_probabilities(self, prepared: Prepared, regions: int) -> torch.Tensor | None:
        """Return the first regions' probabilities by the coarse stage, on the working grid."""
        if not self.coarse:
            return None
        found = coarse_probabilities(torch_engine(self.coarse, self.device), self.recipe, prepared.image)
        return functional.interpolate(found[None, :regions], prepared.image.shape[1:], mode="trilinear")[0]


def _possible_lesions(pieces: Pieces, prepared: Prepared, grid: Grid) -> list[PossibleLesion]:
    """Return the pieces that are more than specks, the largest first."""
    volumes = pieces.sizes * prepared.spacing.prod() / 1000
    starts, sides = np.array([(side.start, side.stop - side.start) for side in prepared.box]).T
    shares = (pieces.centres + 0.5) / prepared.image.shape[1:]
    positions = apply_affine(grid.affine, (starts + shares * sides - 0.5)[:, ::-1])
    return [
        PossibleLesion(float(volumes[index]), positions[index], shares[index, ::-1])
        for index in np.argsort(-volumes, kind="stable")
        if volumes[index] >= SMALLEST_LESION_ML
    ]
