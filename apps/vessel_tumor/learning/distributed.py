"""The processes that torchrun started for one job. A process on its own is a group of one, without torch."""

import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from vessel_tumor.errors import Refusal
from vessel_tumor.learning.devices import ANY_DEVICE, device_named, gpu_count, gpu_fault

if TYPE_CHECKING:
    import torch
    from torch import nn

# Where the processes of one machine meet, if not at torchrun's network address.
MEETING_FILE = "VESSEL_TUMOR_MEETING_FILE"
# The others wait while the leader reads the cases. A process that dies is noticed at once.
PATIENCE = timedelta(days=3)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    place_on_machine: int = 0

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def has_gpu(self) -> bool:
        """Whether this process has a GPU of its own that works."""
        return self.place_on_machine < gpu_count() and not gpu_fault(self.place_on_machine)

    def device(self, name: str) -> "torch.device":
        """Return this process's device. In a group, each takes its own GPU."""
        import torch

        if self.size == 1 or name not in ANY_DEVICE or not self.has_gpu:
            device = device_named(name)
            if self.size == 1 or device.type != "cuda":
                return device
            if ":" in name:
                raise Refusal("Several processes cannot share one GPU. Choose their GPUs with CUDA_VISIBLE_DEVICES.")
            raise Refusal("There are more processes than this machine has GPUs that work.")
        torch.cuda.set_device(self.place_on_machine)
        return torch.device("cuda", self.place_on_machine)

    def share(self, value: Any = None, source: int = 0) -> Any:
        """Give one process's value to all. It travels as JSON, because a pickle from the network could run code."""
        if self.size == 1:
            return value
        import torch
        from torch import distributed

        message = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        length = torch.tensor([len(message)])
        distributed.broadcast(length, source)
        if self.rank != source:
            message = torch.empty(int(length), dtype=torch.uint8)
        distributed.broadcast(message, source)
        return json.loads(message.numpy().tobytes())

    def collect(self, value: Any) -> list[Any]:
        """Give every process's value to all."""
        return [self.share(value, source) for source in range(self.size)]

    def require_alike(self, value: Any, what: str) -> None:
        if any(other != value for other in self.collect(value)):
            raise Refusal(f"The machines differ in {what}.")

    def in_step(self, network: "nn.Module") -> "nn.Module":
        """Wrap the network so that it has the leader's weights, and gradients averaged over the group."""
        from torch import nn

        return nn.parallel.DistributedDataParallel(network) if self.size > 1 else network


ALONE = ProcessGroup()


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    if not under_torchrun() or os.environ["WORLD_SIZE"] == "1":
        yield ALONE
        return
    # Training loads this module. Loaded while there is a group, it holds that for good, in its functions' defaults.
    import torch.distributed.nn.functional  # noqa: F401
    from torch import distributed

    group = ProcessGroup(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if group.has_gpu else "gloo",
        init_method=f"file://{os.environ[MEETING_FILE]}" if MEETING_FILE in os.environ else "env://",
        rank=group.rank,
        world_size=group.size,
        timeout=PATIENCE,
    )
    try:
        yield group
    finally:
        # gloo's threads end only if nothing else holds the group, as a network among the garbage does. One that frees
        # a tensor while Python shuts down aborts the process.
        gc.collect()
        distributed.destroy_process_group()
