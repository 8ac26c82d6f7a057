"""Training in several processes. Only the leader opens the workspace; the others read the prepared cases."""

import math
from pathlib import Path

import torch
from pydantic import BaseModel

from vessel_tumor.errors import Refusal
from vessel_tumor.learning.distillation import Teacher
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
    # A copy among the prepared cases, since a starter may lie elsewhere on another machine.
    weights: Path | None
    # Whether those weights teach where labels say nothing, and whether they know only the outline.
    distils: bool = False
    outline_only: bool = False
    # The places in the bank of the cases that this fold does not learn from.
    left_out: list[int] = []
    checkpoint: Path | None = None

    def model(self, device: torch.device) -> Model:
        """Build a model with the starting weights."""
        trained_for = parse_task(*self.trained_for) if self.trained_for else None
        return Model(parse_task(*self.task), self.recipe, device, self.weights, trained_for)

    def trainer(self, group: ProcessGroup, bank: PatchBank) -> Trainer:
        device = group.device(self.device)
        group.require_alike(device.type, "having a GPU")
        torch.manual_seed(self.seed + group.rank)
        bank.leave_out(self.left_out)
        teacher = None
        if self.distils and self.trained_for:
            teacher = Teacher(self.model(device), parse_task(*self.trained_for), outline_only=self.outline_only)
        state = load_state(self.checkpoint) if self.checkpoint else None
        return Trainer(
            self.model(device),
            bank,
            self.seed,
            fine_tuning=bool(self.weights),
            teacher=teacher,
            group=group,
            state=state,
        )


def assist(group: ProcessGroup) -> None:
    """Train beside the leader, fold after fold, for as long as it does."""
    if group.leads:
        raise Refusal("Start this with torchrun, as a node of a rank above 0.")
    while order := group.share():
        assignment = Assignment.model_validate(order)
        bank = PatchBank(assignment.prepared_cases, assignment.recipe, assignment.seed)
        if not len(bank):
            raise Refusal(
                f"{assignment.prepared_cases} is not here. Every machine needs the workspace at the same path."
            )
        for _ in assignment.trainer(group, bank).run(math.inf):
            pass
