"""A network with its recipe, and the mask it gives for a scan. Only the networks themselves may need torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import safetensors.numpy
from nibabel.affines import apply_affine

from vessel_tumor.errors import SystemFault
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.morphometry.lesions import SMALLEST_LESION_ML
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.coarse import coarse_probabilities
from vessel_tumor.learning.engines import Engine, has_onnx, onnx_engine
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.graphs import graph_of
from vessel_tumor.learning.metrics import ExpectedError, expected_errors, nest
from vessel_tumor.learning.pieces import Pieces, drop_doubtful_pieces
from vessel_tumor.learning.prepare import Prepared, prepare
from vessel_tumor.learning.resampling import resized
from vessel_tumor.learning.slicewise import probabilities
from vessel_tumor.learning.threads import workers
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

if TYPE_CHECKING:
    import torch

Weight = TypeVar("Weight")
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
    _engine: Engine
    _coarse_engine: Engine | None

    def __init__(
        self,
        task: Task,
        recipe: Recipe,
        device: "torch.device | str | None",
        weights: Path | None,
        trained_for: Task | None = None,
    ) -> None:
        """Build the networks, at random or from weights. Those `trained_for` another task need further training.

        With no `device`, none is built in torch: see `in_onnx_runtime`.
        """
        self.task, self.recipe = task, recipe
        # The task as it now stands, which gives the order of a scan's channels and the values of a mask.
        self.serving = task
        self.learned = Learned(task.sequences)
        self.input_channels = len(task.sequences) * recipe.network.input_slices
        self.output_channels = len(task.regions) * recipe.network.slices
        if device is not None:
            self._build_in_torch(device, weights, trained_for)

    @classmethod
    def in_onnx_runtime(cls, task: Task, recipe: Recipe, weights: Path, int8: bytes | None) -> "Model":
        """Return a model that can only segment, on a CPU."""
        model = cls(task, recipe, None, None)
        model._use_onnx_runtime(safetensors.numpy.load_file(weights), int8)
        return model

    def _build_in_torch(self, device: "torch.device | str", weights: Path | None, trained_for: Task | None) -> None:
        import torch
        from safetensors.torch import load_file

        from vessel_tumor.learning.torch_networks import build_network, torch_engine
        from vessel_tumor.learning.transfer import added_regions, transferred

        task, recipe = self.task, self.recipe
        self.device = torch.device(device)
        self.network = build_network(recipe.network, self.input_channels, self.output_channels)
        self.coarse = build_network(recipe.coarse, len(task.sequences), len(task.regions)) if recipe.coarse else None
        self.has_untrained_outputs = bool(weights and trained_for and any(added_regions(trained_for, task)))
        if weights:
            state = load_file(weights)
            if trained_for and trained_for is not task:
                state = transferred(state, trained_for, task, recipe.network)
            self.load_state_dict(state)
        if self.coarse:
            self.coarse.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self.network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self._engine = torch_engine(self.network, self.device)
        self._coarse_engine = torch_engine(self.coarse, self.device) if self.coarse else None

    def finish(self, int8: bytes | None = None) -> "Model":
        """Predict by the fast path from now on. It holds a copy of the weights, so training must be over."""
        if self.device.type == "cpu" and has_onnx():
            self._use_onnx_runtime({name: tensor.numpy() for name, tensor in self.state_dict().items()}, int8)
        return self

    def _use_onnx_runtime(self, state: Mapping[str, np.ndarray], int8: bytes | None) -> None:
        recipe, (of_slices, of_coarse) = self.recipe, _by_network(state)
        self._engine = onnx_engine(int8 or graph_of(recipe.network, of_slices), workers())
        # It sees a scan and its mirror image.
        self._coarse_engine = (
            onnx_engine(graph_of(recipe.coarse, of_coarse), min(2, workers())) if recipe.coarse else None
        )

    def state_dict(self) -> dict[str, "torch.Tensor"]:
        return self.network.state_dict() | (self.coarse.state_dict(prefix=COARSE) if self.coarse else {})

    def load_state_dict(self, state: dict[str, "torch.Tensor"]) -> None:
        of_slices, of_coarse = _by_network(state)
        self.network.load_state_dict(of_slices)
        if self.coarse:
            self.coarse.load_state_dict(of_coarse)

    def serialised(self) -> bytes:
        from safetensors.torch import save

        return save({name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()})

    def segment(
        self, scan: Scan, slab: tuple[int, int] | None = None, pause: Callable[[], None] | None = None
    ) -> Prediction:
        """Predict labels on the scan's grid. With `slab`, only that range of axial slices is sure to be filled.

        `pause` is called before each batch of slices, so that other work can go first.
        """
        task, recipe = self.task, self.recipe
        scan = scan.reordered(self.serving.sequences, task.sequences)
        prepared = self._prepare(scan)
        outline_only = self.learned.outline_only or task.parts_need in (*scan.missing, *self._unseen)
        regions = self._probabilities(prepared, 1 if outline_only else len(task.regions), slab, pause)
        if not np.isfinite(regions.max()):
            raise SystemFault("The model's output is not finite: its weights are damaged.")
        errors = expected_errors(task, recipe, list(regions))
        evidence = self._evidence(prepared, regions, scan.grid)
        roots = [index for index in task.roots if index < len(regions)]
        foreground = regions[0] if len(roots) == 1 else regions[roots].sum(axis=0).clip(max=1)
        dropped = drop_doubtful_pieces(foreground, recipe)
        labels = np.zeros(scan.grid.shape, np.uint8, order="F")
        if outline_only:
            prepared.paint(labels, foreground, recipe.outline, self.serving.names[next(iter(task.outline))])
        else:
            self._paint(labels, prepared, regions, foreground)
        left_out = _possible_lesions(dropped, prepared, scan.grid) if self.serving.measures == "lesions" else []
        unknown = frozenset(self.serving.labels.keys() - task.labels.keys())
        return Prediction(Volume(labels, scan.grid), errors, evidence, outline_only, left_out, unknown)

    def evidence_from(self, scan: Scan, beliefs: np.ndarray) -> Evidence:
        """Return the evidence that `segment` gave for this scan, from its beliefs alone."""
        prepared = self._prepare(scan.reordered(self.serving.sequences, self.task.sequences))
        return Evidence(self._as_served(prepared), beliefs, scan.grid)

    @property
    def _unseen(self) -> list[str]:
        return [name for name in self.task.sequences if name not in self.learned.sequences]

    def _prepare(self, scan: Scan) -> Prepared:
        prepared = prepare(scan, self.recipe.preparation)
        prepared.voxels[[self.task.sequences.index(name) for name in self._unseen]] = 0
        return prepared

    def _probabilities(
        self, prepared: Prepared, count: int, slab: tuple[int, int] | None, pause: Callable[[], None] | None
    ) -> np.ndarray:
        """Return the probabilities of the first `count` regions, on the working grid."""
        recipe, roots = self.recipe, [index for index in self.task.roots if index < count]
        wanted = slice(None)
        if slab:
            inner = prepared.working_slices(*slab)
            wanted = slice(max(0, inner.start - SLAB_CONTEXT), inner.stop + SLAB_CONTEXT)
        regions = np.zeros((len(self.task.regions), *prepared.voxels.shape[1:]), np.float32)
        coarse = self._coarse_probabilities(prepared, count, pause)
        guide = reduce(np.maximum, (coarse[index][wanted] for index in roots)) if coarse else None
        probabilities(self._engine.pausing(pause), recipe, prepared.voxels[:, wanted], regions[:, wanted], guide, roots)
        for index, opinion in coarse.items():
            assert recipe.coarse
            region, vote = regions[index, wanted], recipe.coarse.votes[index]
            region *= 1 - vote
            opinion *= vote
            region += opinion[wanted]
        return regions[:count]

    def _paint(self, labels: np.ndarray, prepared: Prepared, regions: np.ndarray, foreground: np.ndarray) -> None:
        """Paint each region over those round it, and over those beside it where it is likelier than they are."""
        task, name_of = self.task, {value: name for name, value in self.task.labels.items()}
        for root in task.roots:
            np.minimum(regions[root], foreground, out=regions[root])
        nest(task, regions)
        # By parent: the highest probability among its regions so far.
        likeliest: dict[int | None, np.ndarray] = {}
        for region, probability, parent in zip(task.regions, regions, task.parents, strict=True):
            shown, threshold = foreground if parent is None else probability, self.recipe.threshold(parent)
            if parent in likeliest:
                shown = np.minimum(shown, threshold + probability - likeliest[parent])
                probability = np.maximum(probability, likeliest[parent])
            likeliest[parent] = probability
            prepared.paint(labels, shown, threshold, self.serving.labels[name_of[task.shell_value(region)]])

    def _evidence(self, prepared: Prepared, regions: np.ndarray, grid: Grid) -> Evidence:
        """Return the evidence in the served task's sequences and regions. One that the model does not know is empty."""
        task, serving = self.task, self.serving
        if serving is not task and len(regions) == len(task.regions):
            regions = _rearranged(regions, task.regions, serving.regions)
        return Evidence.of(self._as_served(prepared), regions, grid)

    def _as_served(self, prepared: Prepared) -> Prepared:
        if self.serving is self.task:
            return prepared
        return replace(prepared, image=_rearranged(prepared.voxels, self.task.sequences, self.serving.sequences))

    def _coarse_probabilities(
        self, prepared: Prepared, count: int, pause: Callable[[], None] | None
    ) -> dict[int, np.ndarray]:
        """Return, by region and on the working grid, those of the coarse stage's probabilities that are used."""
        if not (self._coarse_engine and self.recipe.coarse):
            return {}
        found = coarse_probabilities(self._coarse_engine.pausing(pause), self.recipe, prepared.voxels)
        votes = self.recipe.coarse.votes[:count]
        used = [index for index, vote in enumerate(votes) if vote or index in self.task.roots]
        return {index: resized(found[index], prepared.voxels.shape[1:]) for index in used}


def _rearranged(channels: np.ndarray, own: Iterable[str], wanted: Iterable[str]) -> np.ndarray:
    """Return the `wanted` channels in place of their `own`, with zeros for one that they lack."""
    by_name, blank = dict(zip(own, channels, strict=True)), np.zeros_like(channels[0])
    return np.stack([by_name.get(name, blank) for name in wanted])


def _by_network(state: Mapping[str, Weight]) -> tuple[dict[str, Weight], dict[str, Weight]]:
    """Split a model's weights into the slice network's and the coarse stage's."""
    of_slices = {name: one for name, one in state.items() if not name.startswith(COARSE)}
    return of_slices, {name.removeprefix(COARSE): one for name, one in state.items() if name.startswith(COARSE)}


def _possible_lesions(pieces: Pieces, prepared: Prepared, grid: Grid) -> list[PossibleLesion]:
    """Return the pieces that are more than specks, the largest first."""
    volumes = pieces.sizes * prepared.spacing.prod() / 1000
    starts, sides = np.array([(side.start, side.stop - side.start) for side in prepared.box]).T
    shares = (pieces.centres + 0.5) / prepared.voxels.shape[1:]
    positions = apply_affine(grid.affine, (starts + shares * sides - 0.5)[:, ::-1])
    return [
        PossibleLesion(float(volumes[index]), positions[index], shares[index, ::-1])
        for index in np.argsort(-volumes, kind="stable")
        if volumes[index] >= SMALLEST_LESION_ML
    ]
