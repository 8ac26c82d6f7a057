"""One process of a group: trains for a moment, then writes what it holds."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from support import bank_of, example_of, wait_for
from vessel_tumor.learning.distributed import join_process_group
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.training import Trainer
from vessel_tumor.recipes import Adversary
from vessel_tumor.tasks import TUMOR, VESSEL


def weights_of(trainer):
    networks = {"coarse": trainer.model.coarse}
    if trainer.opponent:
        networks = {"generator": trainer.model.network, "discriminator": trainer.opponent.network}
    return {name: torch.cat([part.detach().flatten() for part in one.parameters()]) for name, one in networks.items()}


def gloo_threads_have_ended():
    with suppress(OSError):
        return not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


with join_process_group() as group:
    (folder := Path(sys.argv[1], str(group.rank))).mkdir()
    recipe = VESSEL.recipes["default"].changed(
        optimisation={"batch": 2, "adversary": Adversary(widths=(8, 16), weight=1)}
    )
    torch.manual_seed(group.rank)
    model = Model(VESSEL, recipe, torch.device("cpu"), None)
    trainer = Trainer(model, bank_of(folder, VESSEL, recipe, example_of(VESSEL, 1)), seed=0, group=group)
    at_first = {f"{name} at first": weights for name, weights in weights_of(trainer).items()}
    patches = trainer.next_batch().image
    # The other's own clock would end at once.
    steps = len(list(trainer.run(time.monotonic() + 3 * group.leads)))
    trained, recipe = weights_of(trainer), TUMOR.recipes["default"].changed(optimisation={"batch": 2, "patch": 16})
    (gliomas := folder / "gliomas").mkdir()
    model = Model(TUMOR, recipe, torch.device("cpu"), None)
    trainer = Trainer(model, bank_of(gliomas, TUMOR, recipe, example_of(TUMOR, 1)), seed=0, group=group)
    at_first["coarse at first"] = weights_of(trainer)["coarse"]
    for _ in range(2):
        trainer.step(0.5)
    np.savez(folder.with_suffix(".npz"), patches=patches, steps=steps, **trained, **weights_of(trainer), **at_first)
    del trainer
# One that is left can abort the process as it ends.
wait_for(gloo_threads_have_ended)
