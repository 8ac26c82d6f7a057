"""Whether an 8-bit graph from elsewhere is a copy of a network, and nothing more."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.engines import has_onnx, onnx_engine
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.quantise import in_8_bits
from vessel_tumor.learning.torch_networks import NotExportable, exported

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

# Of the two outputs' total probability. Rounding alone gives a few hundredths.
MOST_DIFFERENCE = 0.15
# A copy's probabilities end at about a third of this, which over a whole background would outweigh a small region.
LEAST_PROBABILITY = 0.001
PROBE_SLICES = 8


def objection_to(graph: bytes, model: Model, probe: Sequence[Volume], scratch: Path) -> str | None:
    """Say why a graph from elsewhere must not be run, or return None.

    It may differ from a copy made here only in its ranges. Only then is it tried, on `probe`.
    """
    if not has_onnx():
        return "it cannot be checked without ONNX Runtime"
    import onnx

    try:
        exact = exported(model.network, model.input_channels)
    except NotExportable as error:
        return str(error)
    slices = _slices(model, probe)
    try:
        own = onnx.load_from_string(in_8_bits(exact, model.recipe.network, [slices], scratch))
    # The export merges equal biases, as an untrained network has, and the quantiser then misses one.
    except AttributeError:
        return "no copy can be made of these weights to check it against"
    try:
        if _outline(theirs := onnx.load_from_string(graph)) != _outline(own):
            return "its steps are not the network's, or it refers to other files"
        if not all(map(_same_weights, own.graph.initializer, theirs.graph.initializer)):
            return "its numbers are not the network's weights"
        found = onnx_engine(graph).predict(slices.numpy())
    # The libraries' errors share no base class.
    except Exception:
        return "it is damaged"
    expected = onnx_engine(exact).predict(slices.numpy())
    found, expected = ((one - LEAST_PROBABILITY).clip(0) for one in (found, expected))
    differences = np.abs(found - expected).sum((0, 2, 3)) / (found + expected).sum((0, 2, 3)).clip(1)
    return None if (differences <= MOST_DIFFERENCE).all() else "it predicts otherwise than the weights"


def _slices(model: Model, probe: Sequence[Volume]) -> torch.Tensor:
    network, preparation = model.recipe.network, model.recipe.preparation.model_copy(update={"spacing": None})
    image = prepare(Scan(tuple(volume.voxels for volume in probe), probe[0].grid), preparation).image
    stacks = image.movedim(1, 0).unfold(0, network.input_slices, 1).movedim(-1, 2).flatten(1, 2)
    chosen, multiple = stacks[:: max(1, len(stacks) // PROBE_SLICES)], 2 ** len(network.widths)
    return torch.nn.functional.pad(chosen.float(), (0, -chosen.shape[3] % multiple, 0, -chosen.shape[2] % multiple))


def _outline(graph: "ModelProto") -> "ModelProto":
    """Return the graph without its numbers, and without who wrote it."""
    outline = type(graph)()
    outline.CopyFrom(graph)
    outline.ClearField("producer_version")
    for tensor in outline.graph.initializer:
        for field in ("raw_data", "float_data", "int32_data"):
            tensor.ClearField(field)
    return outline


def _same_weights(own: "TensorProto", theirs: "TensorProto") -> bool:
    from onnx.numpy_helper import to_array

    expected, found = to_array(own), to_array(theirs)
    if expected.dtype == np.int8:
        # Another processor may round a weight the other way.
        return bool(np.abs(expected.astype(int) - found).max() <= 1)
    # Ranges and integer biases follow from the training patches.
    is_range = own.name.endswith(("_scale", "_zero_point")) or expected.dtype == np.int32
    return is_range or np.allclose(expected, found, rtol=1e-3, atol=1e-5)
