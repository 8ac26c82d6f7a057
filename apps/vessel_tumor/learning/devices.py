"""Where, and at what precision, networks run."""

import torch

from vessel_tumor.errors import Refusal


def device_names() -> list[str]:
    """The choices on this machine, the default first."""
    gpus = torch.cuda.device_count()
    return [*(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus) if gpus > 1), "cpu"]


def device_named(name: str) -> torch.device:
    # Stock clients ask for plain "cuda" whatever the server has.
    if name in ("auto", "cuda"):
        return torch.device(device_names()[0])
    if name != "cpu" and name not in [f"cuda:{index}" for index in range(torch.cuda.device_count())]:
        raise Refusal(f"There is no device {name!r}. Choose from: auto, {', '.join(device_names())}.")
    return torch.device(name)


def is_out_of_memory(error: Exception) -> bool:
    """Only torch's own allocator has an error class for it. CUDA, cuBLAS and cuDNN fail with a text."""
    texts = ("out of memory", "ALLOC_FAILED", "STATUS_NOT_INITIALIZED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)
