"""Average the weights of a starter's successive rounds, each trained `--further` from the one before."""

import argparse
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from build_starter import TRAINING_SCANS, write_starter
from harness import unpack
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.quantise import quantised
from vessel_tumor.learning.training import Trainer
from vessel_tumor.tasks import TASKS
from vessel_tumor.workflows.examples import labelled_cases, read_example
from vessel_tumor.workspace.cards import Card
from vessel_tumor.workspace.versions import CARD, SHIPPED_STARTERS, WEIGHTS
from vessel_tumor.workspace.workspace import Workspace

NORM_BATCHES = 150


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=TASKS)
    parser.add_argument("rounds", type=Path, nargs="+", metavar="STARTERS", help="each round's output, oldest first")
    parser.add_argument("--studies", type=Path, help="the studies they were trained on, if not the public scans")
    parser.add_argument("--output", type=Path, default=SHIPPED_STARTERS)
    args = parser.parse_args()
    task, folders = TASKS[args.model], [folder / args.model for folder in args.rounds]
    cards = [Card.model_validate_json((folder / CARD).read_bytes()) for folder in folders]
    rounds = [load_file(folder / WEIGHTS) for folder in folders]
    model = Model(task, cards[-1].recipe, torch.device("cpu"), None)
    model.network.load_state_dict({name: sum(one[name] for one in rounds) / len(rounds) for name in rounds[0]})
    with tempfile.TemporaryDirectory() as scratch:
        studies = args.studies or unpack(Path(scratch), TRAINING_SCANS[task.name]) / TRAINING_SCANS[task.name]
        workspace = Workspace(studies, Path(scratch, "workspace"))
        bank = PatchBank(workspace.scratch, model.recipe, seed=0)
        for case in labelled_cases(workspace, task):
            example = read_example(workspace, task, case)
            bank.add(prepare(example.scan, model.recipe.preparation), example.regions(task))
        next_batch = Trainer(model, bank, seed=0).next_batch
        # The mean of the norms' statistics is not that of the mean network.
        torch.optim.swa_utils.update_bn((next_batch().image for _ in range(NORM_BATCHES)), model.network)
        int8 = quantised(model, next_batch, workspace.scratch)
    changes = {
        "int8_dice_lost": int8 and int8.dice_lost,
        "notes": [f"Its weights are the mean of {', '.join(card.id for card in cards)}."],
    }
    write_starter(
        args.output / task.name, cards[-1].model_copy(update=changes), model.serialised(), int8 and int8.graph
    )


if __name__ == "__main__":
    main()
