"""Running a module as several processes, through torchrun."""

import os
import tempfile

import torch

from vessel_tumor.errors import Refusal
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.distributed import MEETING_FILE


def several_machines() -> bool:
    """torchrun takes its options from PET_ variables, so an admin can give the server some."""
    return os.environ.get("PET_NNODES", "1") != "1"


def require_room_for(processes: int, device: str) -> None:
    on_gpus = device_named(device).type == "cuda"
    room = torch.cuda.device_count() if on_gpus else max(2, os.cpu_count() or 1)
    if processes > room:
        raise Refusal(f"processes may be at most {room} here: each needs its own {'GPU' if on_gpus else 'core'}.")
    if processes > 1 and ":" in device:
        raise Refusal("Several processes cannot share one GPU. Choose their GPUs with CUDA_VISIBLE_DEVICES.")


def torchrun(processes: int, module: str, arguments: list[str], *, this_machine_only: bool = False) -> int:
    """Returns the exit status. It changes this process's environment, which the others inherit."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // processes))
    # Keeps the working folder off the import path.
    os.environ["PYTHONSAFEPATH"] = "1"
    options = [f"--nproc-per-node={processes}"]
    with tempfile.TemporaryDirectory() as folder:
        if this_machine_only or not several_machines():
            # torchrun's usual meeting point listens on every interface, with no password.
            options += ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
            options += [f"--rdzv-endpoint={folder}/agent", "--local-addr=127.0.0.1"]
            os.environ[MEETING_FILE] = f"{folder}/team"
            os.environ.update(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        try:
            run.run(run.parse_args([*options, f"--log-dir={folder}/logs", "--module", module, *arguments]))
        except ChildFailedError as error:
            # The process has said why. One that was killed has a negative code.
            code = error.get_first_failure()[1].exitcode
            return code if code > 0 else 128 - code
    return 0
