"""Where, and at what precision, networks run. torch is imported on use: a CPU predicts without it."""

import ctypes
import logging
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from vessel_tumor.errors import Refusal

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)
# Stock clients ask for plain "cuda" whatever the server has.
ANY_DEVICE = ("auto", "cuda")
NVIDIA_DRIVERS = ("libcuda.so.1", "nvcuda.dll")
# torch calls AMD's GPUs cuda too.
AMD_DRIVER = Path("/dev/kfd")


@cache
def _has_gpu_driver() -> bool:
    for name in NVIDIA_DRIVERS:
        with suppress(OSError):
            return bool(ctypes.CDLL(name))
    return AMD_DRIVER.exists()


def gpu_count() -> int:
    """Return how many GPUs torch lists. Without a driver it lists none, and need not be loaded to say so."""
    if "torch" not in sys.modules and not _has_gpu_driver():
        return 0
    import torch

    return torch.cuda.device_count()


@cache
def gpu_fault(index: int) -> str | None:
    """Return why a listed GPU cannot be used, or None if it can. It is tried once in each process."""
    import torch

    try:
        # torch warns at length of what the error then says.
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 8, 8, 8, device=torch.device("cuda", index))
            # One kernel each of cuDNN, cuBLAS and torch. Reading the result waits for them.
            (torch.conv2d(ones, ones, padding=4) @ torch.ones(9, 9, device=ones.device)).sum().item()
    # A driver's faults come as RuntimeError, AssertionError, OSError and torch's own kinds.
    except Exception as error:
        # A GPU that a trainer has filled will be free again.
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
            return None
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
        fault = (
            f"GPU {index} cannot be used by torch {torch.__version__}: {cause}. "
            "docs/install.md says which GPUs and drivers work."
        )
        logger.warning("%s Without a GPU that works, the CPU is used.", fault)
        return fault
    return None


def _first_usable_gpu() -> int | None:
    """Return the index of the first GPU that works. Trying the later ones would take memory on each."""
    return next((index for index in range(gpu_count()) if not gpu_fault(index)), None)


def fallback_reason() -> str | None:
    """Return why the CPU is used though the machine has a GPU. None if that is not so."""
    if gpu_count() and _first_usable_gpu() is None:
        return f"The CPU is used, because {gpu_fault(0)}"
    return None


def device_names() -> list[str]:
    """Return the choices on this machine, the default first."""
    if (first := _first_usable_gpu()) is None:
        return ["cpu"]
    gpus = gpu_count()
    return ["cuda", *(f"cuda:{index}" for index in range(first, gpus) if gpus > 1), "cpu"]


def chosen_device(name: str) -> str:
    """Return `cpu` or `cuda:N`, whichever a user's choice stands for.

    A GPU that does not work is refused only if asked for by number.
    """
    if name == "cpu":
        return name
    if name in ANY_DEVICE:
        first = _first_usable_gpu()
        return "cpu" if first is None else f"cuda:{first}"
    numbered = [f"cuda:{index}" for index in range(gpu_count())]
    if name not in numbered:
        raise Refusal(f"There is no device {name!r}. Choose from: auto, {', '.join(device_names())}.")
    if fault := gpu_fault(numbered.index(name)):
        raise Refusal(f"{fault} Choose the device auto or cpu.")
    return name


def device_named(name: str) -> "torch.device":
    """Return `chosen_device` as torch's."""
    import torch

    return torch.device(chosen_device(name))


def is_out_of_memory(error: Exception) -> bool:
    """Return whether the error means a full GPU. CUDA, cuBLAS and cuDNN say so only in its text."""
    import torch

    texts = ("out of memory", "ALLOC_FAILED", "STATUS_NOT_INITIALIZED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def mixed_precision(device: "torch.device") -> "torch.autocast":
    """bfloat16 where the hardware has it; emulated, it is slower than float32."""
    import torch

    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)
