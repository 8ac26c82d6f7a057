"""A recipe's networks in PyTorch: building them, predicting with them, and exporting them to ONNX."""

import io
import threading
import warnings
from copy import deepcopy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from vessel_tumor.learning.devices import mixed_precision
from vessel_tumor.learning.engines import INPUT, PIXELS_PER_BATCH, Engine
from vessel_tumor.networks.coarse_unet import CoarseUNet
from vessel_tumor.networks.nnret import NNRET
from vessel_tumor.networks.subpixel import SubpixelBlock
from vessel_tumor.networks.uur_cgan import Generator, Stage
from vessel_tumor.recipes import CoarseStage, Network

ARCHITECTURES = {"nnret": NNRET, "uur_cgan": Generator}
# The exporter keeps global state.
_exporting = threading.Lock()


class NotExportable(ValueError):
    """The network is of a kind that cannot be put into 8 bits."""


def build_network(settings: Network | CoarseStage, inputs: int, outputs: int) -> nn.Module:
    """Return a network with random weights, and these numbers of channels."""
    if isinstance(settings, CoarseStage):
        return CoarseUNet(inputs, outputs, settings.widths)
    return ARCHITECTURES[settings.architecture](inputs, outputs, settings)


def torch_engine(network: nn.Module, device: torch.device) -> Engine:
    @torch.no_grad()
    def predict(slices: np.ndarray) -> np.ndarray:
        layout = torch.channels_last if slices.ndim == 4 else torch.channels_last_3d
        batch = torch.from_numpy(np.ascontiguousarray(slices)).to(device, torch.float32, memory_format=layout)
        with mixed_precision(device):
            logits = network(batch)
        return logits.float().sigmoid().cpu().numpy()

    return Engine(predict, PIXELS_PER_BATCH.get(device.type, 1))


def exported(network: nn.Module, channels: int) -> bytes:
    """Return a slice network as an ONNX graph that can be put into 8 bits, with its batch norms folded.

    Raise `NotExportable` if it has none.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        raise NotExportable("only a network with batch norms can have an 8-bit copy")
    network = deepcopy(network).eval()
    for stage in [module for module in network.modules() if isinstance(module, Stage)]:
        stage.up = nn.ModuleList(SubpixelBlock(*block.children()) for block in stage.up)  # type: ignore[arg-type]
    slices = torch.zeros(1, channels, 32, 32, device=next(network.parameters()).device)
    return _export(network, slices, {0: "count", 2: "height", 3: "width"}, with_weights=True)


class _Doubling(nn.Module):
    """Nearest-neighbour up-sampling of one volume. ONNX Runtime does that fast only within planes."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        planes = functional.interpolate(maps.squeeze(0), scale_factor=2.0)
        return torch.stack([planes, planes], dim=2).flatten(1, 2).unsqueeze(0)


def exported_without_weights(settings: Network | CoarseStage) -> bytes:
    """Return the steps of such a network as an ONNX graph. Its weights are inputs, named as in a weights file."""
    # Building a network draws random numbers, which a seeded run must not notice.
    with torch.random.fork_rng(devices=[]):
        network = build_network(settings, 1, 1)
    if isinstance(network, CoarseUNet):
        network.enlarge = _Doubling()
    sides = [2 ** len(settings.widths)] * (3 if isinstance(settings, CoarseStage) else 2)
    example = torch.zeros(1, 1, *sides)
    # The coarse stage takes one scan at a time.
    free_axes = range(1 if isinstance(settings, CoarseStage) else 0, example.ndim)
    return _export(network, example, {axis: f"side{axis}" for axis in free_axes}, with_weights=False)


def _export(network: nn.Module, example: torch.Tensor, free_axes: dict[int, str], *, with_weights: bool) -> bytes:
    graph = io.BytesIO()
    with _exporting, warnings.catch_warnings(action="ignore"):
        # The dynamo exporter takes longer than a whole request.
        torch.onnx.export(
            nn.Sequential(network, nn.Sigmoid()).eval(),
            (example,),
            graph,  # type: ignore[arg-type]
            input_names=[INPUT],
            dynamic_axes={INPUT: free_axes},
            export_params=with_weights,
            do_constant_folding=with_weights,
            # Otherwise weights that start out equal, as those of the norms do, become one input.
            keep_initializers_as_inputs=not with_weights,
            dynamo=False,
        )
    return graph.getvalue()
