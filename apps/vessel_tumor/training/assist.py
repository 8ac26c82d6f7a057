"""A team's training. Only its leader opens the workspace; the others read the prepared cases and compute gradients."""

import math
from pathlib import Path

import torch
from pydantic import BaseModel

from vessel_tumor.errors import Refusal
from vessel_tumor.learning.distributed import Team
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.training import Trainer
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import task_named
from vessel_tumor.training.checkpoint import load_state


class Assignment(BaseModel):
    task: str
    recipe: Recipe
    device: str
    seed: int
    prepared_cases: Path
    weights: Path | None
    checkpoint: Path | None

    def trainer(self, team: Team, bank: PatchBank) -> Trainer:
        team.require_alike(team.device(self.device).type, "having a GPU")
        torch.manual_seed(self.seed + team.rank)
        model = Model(
            task_named(self.task), self.recipe, team.device(self.device), self.weights if team.leads else None
        )
        state = load_state(self.checkpoint) if self.checkpoint else None
        return Trainer(model, bank, self.seed, fine_tuning=bool(self.weights), team=team, state=state)


def assist(team: Team) -> None:
    """Train beside the leader for as long as it does."""
    if team.leads:
        raise Refusal("Start this with torchrun, as a node of a rank above 0.")
    assignment = Assignment.model_validate(team.share())
    bank = PatchBank(assignment.prepared_cases, assignment.recipe, assignment.seed)
    if not len(bank):
        raise Refusal(f"{assignment.prepared_cases} is not here. Every machine needs the workspace at the same path.")
    for _ in assignment.trainer(team, bank).run(math.inf):
        pass
