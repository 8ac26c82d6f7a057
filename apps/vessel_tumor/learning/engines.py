"""What runs a network on a batch of slices: PyTorch, or ONNX Runtime on a CPU."""

import io
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import nn

from vessel_tumor.learning.devices import mixed_precision

# Small batches stay in a CPU's cache; a GPU wants large ones.
PIXELS_PER_BATCH = {"cpu": 60_000, "cuda": 2_000_000}
INPUT = "slices"
# The exporter keeps global state.
_exporting = threading.Lock()


@dataclass(frozen=True)
class Engine:
    # Slices to probabilities, both on the CPU.
    predict: Callable[[torch.Tensor], torch.Tensor]
    pixels_per_batch: int

    def pausing(self, pause: Callable[[], None]) -> "Engine":
        def predict(slices: torch.Tensor) -> torch.Tensor:
            pause()
            return self.predict(slices)

        return Engine(predict, self.pixels_per_batch)

    def mirroring(self) -> "Engine":
        """Return an engine that averages over the slices and their three mirror images."""

        def predict(slices: torch.Tensor) -> torch.Tensor:
            return torch.stack([self.predict(slices.flip(axes)).flip(axes) for axes in ((), (2,), (3,), (2, 3))]).mean(
                0
            )

        return Engine(predict, self.pixels_per_batch)


def torch_engine(network: nn.Module, device: torch.device) -> Engine:
    @torch.no_grad()
    def predict(slices: torch.Tensor) -> torch.Tensor:
        with mixed_precision(device):
            layout = torch.channels_last if slices.ndim == 4 else torch.channels_last_3d
            logits = network(slices.to(device, torch.float32, memory_format=layout))
        return logits.float().sigmoid().cpu()

    return Engine(predict, PIXELS_PER_BATCH.get(device.type, 1))


def has_onnx() -> bool:
    """Return whether ONNX and its runtime are installed, which on a bare training host they are not."""
    return bool(find_spec("onnx") and find_spec("onnxruntime"))


def exported(network: nn.Module, channels: int) -> bytes:
    """Return the network as an ONNX graph, with its batch norms folded into the convolutions."""
    graph = io.BytesIO()
    with _exporting, warnings.catch_warnings(action="ignore"):
        # The dynamo exporter takes longer than a whole request.
        torch.onnx.export(
            nn.Sequential(network, nn.Sigmoid()).eval(),
            (torch.zeros(1, channels, 32, 32, device=next(network.parameters()).device),),
            graph,  # type: ignore[arg-type]
            input_names=[INPUT],
            dynamic_axes={INPUT: {0: "count", 2: "height", 3: "width"}},
            dynamo=False,
        )
    return graph.getvalue()


def onnx_engine(graph: bytes) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Shapes differ from scan to scan, and idle threads must not take a core from PyTorch or a trainer.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def predict(slices: torch.Tensor) -> torch.Tensor:
        batch = slices.to(torch.float32, memory_format=torch.contiguous_format).numpy()
        return torch.from_numpy(session.run(None, {INPUT: batch})[0])

    return Engine(predict, PIXELS_PER_BATCH["cpu"])


def fastest_engine(network: nn.Module, channels: int, device: torch.device, int8: bytes | None) -> Engine:
    if device.type != "cpu" or not has_onnx():
        return torch_engine(network, device)
    return onnx_engine(int8 or exported(network, channels))
