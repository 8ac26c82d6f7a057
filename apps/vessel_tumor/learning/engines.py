"""What runs a network on a batch of slices, and ONNX Runtime as that. It needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np

from vessel_tumor.learning import threads

# Small batches stay in a CPU's cache; a GPU wants large ones.
PIXELS_PER_BATCH = {"cpu": 60_000, "cuda": 2_000_000}
INPUT = "slices"
MIRRORS = ((), (2,), (3,), (2, 3))


@dataclass(frozen=True)
class Engine:
    # Slices to probabilities, both as 32-bit floats.
    predict: Callable[[np.ndarray], np.ndarray]
    pixels_per_batch: int
    # How many batches to give it at once.
    workers: int = 1

    def pausing(self, pause: Callable[[], None] | None) -> "Engine":
        """Return an engine that calls `pause`, if there is one, before each batch."""
        if not pause:
            return self

        def predict(slices: np.ndarray) -> np.ndarray:
            pause()
            return self.predict(slices)

        return replace(self, predict=predict)

    def mirroring(self) -> "Engine":
        """Return an engine that averages over the slices and their three mirror images."""

        def predict(slices: np.ndarray) -> np.ndarray:
            return np.mean([np.flip(self.predict(np.flip(slices, axes)), axes) for axes in MIRRORS], axis=0)

        return replace(self, predict=predict)


def has_onnx() -> bool:
    """Return whether ONNX and its runtime are installed, which on a bare training host they are not."""
    return bool(find_spec("onnx") and find_spec("onnxruntime"))


def onnx_engine(graph: bytes, workers: int = 1) -> Engine:
    """Return an engine for a CPU. Small batches run faster one to a core than with each shared between the cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # The count includes one calling thread.
    options.intra_op_num_threads = threads.cores() - workers + 1
    # Shapes differ from scan to scan, and idle threads must not take a core from PyTorch or a trainer.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def predict(slices: np.ndarray) -> np.ndarray:
        return session.run(None, {INPUT: np.ascontiguousarray(slices, np.float32)})[0]

    return Engine(predict, PIXELS_PER_BATCH["cpu"], workers)
