"""A trained network in 8-bit integers, which a CPU runs about twice as fast."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.special import logit

from vessel_tumor.learning.engines import INPUT, Engine, has_onnx, onnx_engine
from vessel_tumor.learning.losses import dice_terms, missed_skeleton
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import Batch
from vessel_tumor.learning.torch_networks import exported
from vessel_tumor.recipes import Network, Recipe

MOST_DICE_LOST = 0.003
CALIBRATION_PIXELS = 250_000
CHECKED_PIXELS = 750_000
CPU_PIXELS_PER_SECOND = 500_000
# Below this, a network's Dice says nothing about what rounding costs it.
LEAST_DICE = 0.5
# A network's logits reach about 25 either way. Cutting them off where a belief is certain anyway makes the steps at
# the threshold three times as fine.
LARGEST_LOGIT = 8.0
# Rounding can carry a pixel across the threshold only if its logit is within about this of zero.
DOUBTFUL_LOGIT = 3.0
# A mean over fewer doubtful pixels is mostly noise.
LEAST_DOUBTFUL_PIXELS = 50
ROUNDED_STEPS = ("Conv", "Relu", "LeakyRelu", "Add", "Concat", "MaxPool", "Resize", "Pad", "Reshape", "Transpose")
# UUr-cGAN's stems, and the steps that feed them, stay exact. A faint vessel is a small difference between bright
# pixels, which rounded weights would shift.
EXACT_IN_UUR_CGAN = re.compile(r"/0/\w+$|.*/stem\.0/")


@dataclass(frozen=True)
class Quantised:
    graph: bytes
    # The most that any region's Dice, or the share of centre lines found, falls on the checked patches.
    dice_lost: float


def cost_in_pixels(recipe: Recipe) -> int:
    """Return how many pixels could be predicted in the time that making and checking the copy takes."""
    return 4 * (CALIBRATION_PIXELS + CHECKED_PIXELS) if recipe.int8 and has_onnx() else 0


def cost_in_seconds(recipe: Recipe) -> float:
    """Estimate the time that the copy takes on a GPU's host, where training says nothing of the CPU's speed."""
    return cost_in_pixels(recipe) / CPU_PIXELS_PER_SECOND


def quantised(model: Model, next_batch: Callable[[], Batch], scratch: Path) -> Quantised | None:
    """Make the 8-bit copy. Return None where it would cost accuracy, or cannot be checked here.

    Augmented patches set the ranges, so these cover brighter and darker scans than the labelled ones.
    """
    if not model.recipe.int8 or not has_onnx():
        return None

    def drawn(pixels: int) -> list[Batch]:
        settings = model.recipe.optimisation
        return [next_batch() for _ in range(min(16, 1 + pixels // (settings.batch * settings.patch**2)))]

    graph, checked = exported(model.network, model.input_channels), drawn(CHECKED_PIXELS)
    exact = _scores(onnx_engine(graph), checked, model)
    if exact[0] < LEAST_DICE:
        return None
    small = in_8_bits(graph, model.recipe.network, [batch.image for batch in drawn(CALIBRATION_PIXELS)], scratch)
    lost = float((exact - _scores(onnx_engine(small), checked, model)).max())
    return Quantised(small, lost) if lost < MOST_DICE_LOST else None


def in_8_bits(graph: bytes, settings: Network, calibration: list[torch.Tensor], scratch: Path) -> bytes:
    """Return the network's exported graph in 8 bits, fitted to these batches of `calibration` slices."""
    batches = [slices.contiguous().cpu().numpy() for slices in calibration]
    small = _rounded(graph, settings, batches, scratch)
    return _with_logits_shifted(small, -_logit_drift(onnx_engine(graph), onnx_engine(small), batches))


def _rounded(graph: bytes, settings: Network, batches: list[np.ndarray], scratch: Path) -> bytes:
    """Return the graph with its weights and maps rounded. The batches set the ranges of the maps."""
    import onnx
    from onnxruntime import quantization

    inputs = ({INPUT: slices} for slices in batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(inputs, None)

    model = onnx.load_from_string(graph)
    exact = [step.name for step in model.graph.node if EXACT_IN_UUR_CGAN.match(step.name)]
    logits, limit = model.graph.node[-1].input[0], np.float32(LARGEST_LOGIT)
    # It advises a preprocessing step that the export has already done, and a format that is slower here.
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            model,
            scratch / "int8.onnx",
            Reader(),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=list(ROUNDED_STEPS),
            nodes_to_exclude=exact if settings.architecture == "uur_cgan" else [],
            per_channel=True,
            # Weights of 7 bits: with 8, products overflow on a CPU without VNNI, and masks are silently wrong.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={
                # A range is the mean of the batches' ranges, so that one extreme pixel does not coarsen every step.
                "CalibMovingAverage": True,
                "TensorQuantOverrides": {logits: [{"rmin": -limit, "rmax": limit}]},
            },
        )
    finally:
        logging.disable(logging.NOTSET)
    return (scratch / "int8.onnx").read_bytes()


def _logit_drift(exact: Engine, copy: Engine, batches: list[np.ndarray]) -> np.ndarray:
    """Return, for each output channel, how far the copy's logits lie above the exact ones where those are in doubt.

    Rounding errors do not cancel out: the activations pass more of a rise than of a fall.
    """
    expected, found = (np.concatenate([one.predict(slices) for slices in batches]) for one in (exact, copy))
    expected, found = (logit(one.clip(1e-6, 1 - 1e-6)) for one in (expected, found))
    doubtful = np.abs(expected) < DOUBTFUL_LOGIT
    return (found - expected).sum((0, 2, 3), where=doubtful) / doubtful.sum((0, 2, 3)).clip(LEAST_DOUBTFUL_PIXELS)


def _with_logits_shifted(graph: bytes, shifts: np.ndarray) -> bytes:
    """Return the 8-bit graph with a shift added to each bias of its last convolution."""
    import onnx
    from onnx.numpy_helper import from_array, to_array

    model = onnx.load_from_string(graph)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    last = next(step for step in reversed(model.graph.node) if step.op_type == "QLinearConv")
    input_scale, weight_scales, biases = (tensors[last.input[place]] for place in (1, 4, 8))
    steps = np.rint(shifts / (to_array(input_scale) * to_array(weight_scales))).astype(np.int32)
    biases.CopyFrom(from_array(to_array(biases) + steps, biases.name))
    return model.SerializeToString()


def _scores(engine: Engine, batches: list[Batch], model: Model) -> np.ndarray:
    """Return each region's Dice and, for a recipe that follows centre lines, the share of those that is found."""
    recipe, terms, missed = model.recipe, [], []
    levels = np.repeat([recipe.threshold(parent) for parent in model.task.parents], recipe.network.slices)
    for batch in (Batch(one.image.cpu(), one.target.cpu(), one.known.cpu()) for one in batches):
        marked = torch.from_numpy(engine.predict(batch.image.numpy()) > levels[:, None, None]).float()
        terms.append(dice_terms(marked, batch))
        if recipe.optimisation.skeleton_recall:
            missed.append(float(missed_skeleton(marked.logit(), batch)))
    shared, total = torch.stack(terms).unflatten(2, (-1, recipe.network.slices)).sum((0, 3))
    dice = (shared / total.clamp(min=1)).numpy()
    return np.append(dice, 1 - np.mean(missed)) if missed else dice
