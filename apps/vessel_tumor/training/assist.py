"""A team's training. Only its leader opens the workspace; the others read the prepared cases and compute gradients."""

import math
from pathlib import Path

import torch
from pydantic import BaseModel

from vessel_tumor.errors import Refusal
from vessel_tumor.learning.distributed import ProcessGroup
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.training import Trainer
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import parse_task
from vessel_tumor.training.checkpoint import load_state


class Assignment(BaseModel):
    # Each a task's name and file: the one to train, and the one that the weights were trained for.
    task: tuple[str, str]
    trained_for: tuple[str, str] | None
    recipe: Recipe
    device: str
    seed: int
    prepared_cases: Path
    weights: Path | None
    checkpoint: Path | None

    def trainer(self, group: ProcessGroup, bank: PatchBank) -> Trainer:
        group.require_alike(group.device(self.device).type, "having a GPU")
        torch.manual_seed(self.seed + group.rank)
        model = Model(
            parse_task(*self.task),
            self.recipe,
            group.device(self.device),
            self.weights if group.leads else None,
            parse_task(*self.trained_for) if self.trained_for else None,
        )
        state = load_state(self.checkpoint) if self.checkpoint else None
        return Trainer(model, bank, self.seed, fine_tuning=bool(self.weights), group=group, state=state)


def assist(group: ProcessGroup) -> None:
    """Train beside the leader for as long as it does."""
    if group.leads:
        raise Refusal("Start this with torchrun, as a node of a rank above 0.")
    assignment = Assignment.model_validate(group.share())
    bank = PatchBank(assignment.prepared_cases, assignment.recipe, assignment.seed)
    if not len(bank):
        raise Refusal(f"{assignment.prepared_cases} is not here. Every machine needs the workspace at the same path.")
    for _ in assignment.trainer(group, bank).run(math.inf):
        pass
