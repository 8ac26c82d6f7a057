"""A trained network in 8-bit integers, which a CPU runs about twice as fast."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from vessel_tumor.learning.engines import INPUT, Engine, has_onnx, onnx_engine
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import Batch
from vessel_tumor.learning.torch_networks import exported
from vessel_tumor.recipes import Recipe

MOST_DICE_LOST = 0.003
CALIBRATION_PIXELS = 250_000
CHECKED_PIXELS = 750_000
CPU_PIXELS_PER_SECOND = 500_000
# Below this, a network's Dice says nothing about what rounding costs it.
LEAST_DICE = 0.5


@dataclass(frozen=True)
class Quantised:
    graph: bytes
    # The most that any region loses on the checked patches.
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
    exact = _dice(onnx_engine(graph), checked)
    if exact[0] < LEAST_DICE:
        return None
    small = in_8_bits(graph, [batch.image for batch in drawn(CALIBRATION_PIXELS)], scratch)
    lost = float((exact - _dice(onnx_engine(small), checked)).max())
    return Quantised(small, lost) if lost < MOST_DICE_LOST else None


def in_8_bits(graph: bytes, calibration: list[torch.Tensor], scratch: Path) -> bytes:
    import onnx
    from onnxruntime import quantization

    inputs = ({INPUT: slices.contiguous().cpu().numpy()} for slices in calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(inputs, None)

    # It advises a preprocessing step that the export has already done, and a format that is slower here.
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            onnx.load_from_string(graph),
            scratch / "int8.onnx",
            Reader(),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=["Conv", "Relu", "Concat", "MaxPool", "Resize"],
            per_channel=True,
            # Weights of 7 bits: with 8, products overflow on a CPU without VNNI, and masks are silently wrong.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    finally:
        logging.disable(logging.NOTSET)
    return (scratch / "int8.onnx").read_bytes()


def _dice(engine: Engine, batches: list[Batch]) -> torch.Tensor:
    marked = (torch.from_numpy(engine.predict(batch.image.cpu().numpy()) > 0.5) for batch in batches)
    found = torch.cat([mask * batch.known.cpu() for mask, batch in zip(marked, batches, strict=True)])
    true = torch.cat([(batch.target * batch.known).cpu() for batch in batches])
    return 2 * (found * true).sum((0, 2, 3)) / (found + true).sum((0, 2, 3)).clamp(min=1)
