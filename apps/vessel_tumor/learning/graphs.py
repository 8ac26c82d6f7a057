"""A network's ONNX graph, from its settings and its weights.

The steps of the default recipes' networks are shipped without weights. So their versions run without torch, which takes
longer to import than a glioma takes to segment. The steps of any other network are exported on first use.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from vessel_tumor.learning.engines import INPUT
from vessel_tumor.recipes import CoarseStage, Network

SHIPPED_STEPS = Path(__file__).parents[1] / "networks" / "steps"
# The export puts a network first in a sequence, before the sigmoid.
EXPORTED_PREFIX = "0."
# Ends the name of the one stored tensor that predicting does not use.
TRAINING_COUNTER = "num_batches_tracked"


def steps_file(settings: Network | CoarseStage) -> Path:
    """Return where the steps of such a network lie, if they are shipped."""
    if isinstance(settings, CoarseStage):
        return SHIPPED_STEPS / f"coarse-{len(settings.widths)}-levels.onnx"
    digest = hashlib.sha256(settings.model_dump_json(exclude_defaults=True).encode()).hexdigest()
    return SHIPPED_STEPS / f"{settings.architecture}-{digest[:12]}.onnx"


@cache
def _steps(settings: Network | CoarseStage) -> bytes:
    if steps_file(settings).exists():
        return steps_file(settings).read_bytes()
    from vessel_tumor.learning.torch_networks import exported_without_weights

    return exported_without_weights(settings)


def graph_of(settings: Network | CoarseStage, weights: Mapping[str, np.ndarray]) -> bytes:
    """Return the network's graph. The weights decide how many channels it has."""
    import onnx

    model = onnx.load_from_string(_steps(settings))
    graph = model.graph
    inputs = {entry.name.removeprefix(EXPORTED_PREFIX): entry for entry in graph.input if entry.name != INPUT}
    if inputs.keys() != {name for name in weights if not name.endswith(TRAINING_COUNTER)}:
        raise ValueError("The weights are not those of this network.")
    for name, entry in inputs.items():
        graph.initializer.append(onnx.numpy_helper.from_array(weights[name], entry.name))
        graph.input.remove(entry)
    graph.output[0].type.tensor_type.ClearField("shape")
    return model.SerializeToString()
