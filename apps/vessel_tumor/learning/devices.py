"""Where, and at what precision, networks run."""

import logging
import warnings
from functools import cache

import torch
from torch.nn import functional

from vessel_tumor.errors import Refusal

logger = logging.getLogger(__name__)
# Stock clients ask for plain "cuda" whatever the server has.
ANY_DEVICE = ("auto", "cuda")


@cache
def gpu_fault(index: int) -> str | None:
    """Return why a listed GPU cannot be used, or None if it can. It is tried once in each process."""
    try:
        # torch warns at length of what the error then says.
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 8, 8, 8, device=torch.device("cuda", index))
            # One kernel each of cuDNN, cuBLAS and torch. Reading the result waits for them.
            (functional.conv2d(ones, ones, padding=4) @ torch.ones(9, 9, device=ones.device)).sum().item()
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
    return next((index for index in range(torch.cuda.device_count()) if not gpu_fault(index)), None)


def fallback_reason() -> str | None:
    """Return why the CPU is used though the machine has a GPU. None if that is not so."""
    if torch.cuda.device_count() and _first_usable_gpu() is None:
        return f"The CPU is used, because {gpu_fault(0)}"
    return None


def device_names() -> list[str]:
    """Return the choices on this machine, the default first."""
    if (first := _first_usable_gpu()) is None:
        return ["cpu"]
    gpus = torch.cuda.device_count()
    return ["cuda", *(f"cuda:{index}" for index in range(first, gpus) if gpus > 1), "cpu"]


def device_named(name: str) -> torch.device:
    """Return the device that a user's choice stands for.

    A GPU that does not work is refused only if asked for by number.
    """
    if name in ANY_DEVICE:
        first = _first_usable_gpu()
        return torch.device("cpu") if first is None else torch.device("cuda", first)
    if name != "cpu" and name not in [f"cuda:{index}" for index in range(torch.cuda.device_count())]:
        raise Refusal(f"There is no device {name!r}. Choose from: auto, {', '.join(device_names())}.")
    device = torch.device(name)
    if device.type == "cuda" and (fault := gpu_fault(device.index)):
        raise Refusal(f"{fault} Choose the device auto or cpu.")
    return device


def is_out_of_memory(error: Exception) -> bool:
    """Return whether the error means a full GPU. CUDA, cuBLAS and cuDNN say so only in its text."""
    texts = ("out of memory", "ALLOC_FAILED", "STATUS_NOT_INITIALIZED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)
