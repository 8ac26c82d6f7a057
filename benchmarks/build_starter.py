"""Train a starter model on all of its labelled scans, and write it with its card."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file, save

import pools
from harness import unpack
from imagenet import write_first_weights
from low_grade_cores import with_cores
from rendering.studies import real_appearance, write_training_scans
from vessel_tumor.cli.terminal import ProgressBar
from vessel_tumor.learning.training import FINE_TUNING_RATE
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.files import sha256
from vessel_tumor.store.models.cards import Card
from vessel_tumor.store.models.versions import CARD, INT8, SHIPPED_STARTERS, STARTER, WEIGHTS, Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import BUILT_IN, TUMOR, VESSEL
from vessel_tumor.tasks.methods import STARTER_NETWORK
from vessel_tumor.training.plan import Plan, plan_training
from vessel_tumor.training.run import retrain


def public_studies(model: str, scratch: Path, data: Path, *, validate: bool, brats_only: bool) -> Path:
    studies = scratch / "studies"
    if model == "vessel":
        return write_training_scans(data, studies)
    patients = pools.gliomas(data, "pool")
    if not brats_only:
        patients += [*with_cores(pools.low_grade(data, "pool"), scratch / "cores"), *pools.controls(data, "pool")]
    return pools.link(studies, [one for one in patients if not (validate and one.id in pools.VALIDATION)])


def from_imagenet(plan: Plan, scratch: Path) -> Plan:
    """Return the plan of a run from scratch, with the tumour starter's network and ImageNet's weights to begin with."""
    default = TUMOR.recipes["default"]
    # A run that starts from weights takes gentle steps, which suit only trained ones.
    recipe = default.changed(
        network=STARTER_NETWORK.model_dump(),
        optimisation={"learning_rate": default.optimisation.learning_rate / FINE_TUNING_RATE},
    )
    write_first_weights(weights := scratch / WEIGHTS, recipe)
    shipped = Card.model_validate_json((SHIPPED_STARTERS / TUMOR.name / CARD).read_bytes())
    card = shipped.model_copy(update={"id": "imagenet", "seen": {}, "appearance": None, "trained_on": []})
    return replace(plan, recipe=recipe, parent=Version(card, weights))


def write_starter(folder: Path, card: Card, weights: Path, int8: bytes | None) -> None:
    """Write a starter's files. The tumour's kernels go as half floats, which keeps it under 10 MB."""
    folder.mkdir(parents=True, exist_ok=True)
    state = load_file(weights)
    halved = {name: one.half() for name, one in state.items() if one.ndim > 1 and card.task == TUMOR.name}
    (folder / WEIGHTS).write_bytes(save(state | halved))
    (folder / INT8).unlink(missing_ok=True)
    if int8:
        (folder / INT8).write_bytes(int8)
    card = card.model_copy(update={"id": f"{STARTER}-{sha256(folder / WEIGHTS)[:8]}"})
    (folder / CARD).write_text(card.model_dump_json(indent=1) + "\n", encoding="utf-8")
    print(f"Wrote {card.id} to {folder} after {card.steps} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=BUILT_IN)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--studies", type=Path, help="train on these studies in place of the public scans")
    parser.add_argument("--output", type=Path, default=SHIPPED_STARTERS)
    parser.add_argument(
        "--further",
        type=Path,
        nargs="?",
        const=SHIPPED_STARTERS,
        metavar="STARTERS",
        help="go on from the shipped starter, or from the one in this folder, not from the beginning",
    )
    parser.add_argument("--validate", action="store_true", help="leave out the glioma pools' validation patients")
    parser.add_argument("--brats-only", action="store_true", help="for the replays of a hospital that it has not seen")
    parser.add_argument("--data", type=Path, help="the public scans, if they are already unpacked")
    args = parser.parse_args()
    task = BUILT_IN[args.model]
    options = TrainOptions(minutes=args.minutes, start_from="starter" if args.further else "scratch")
    with tempfile.TemporaryDirectory() as scratch, ProgressBar() as bar:
        studies, data = args.studies, None
        if not studies:
            data = args.data or unpack(Path(scratch, "data"))
            studies = public_studies(task.name, Path(scratch), data, validate=args.validate, brats_only=args.brats_only)
        workspace = Workspace(studies, Path(scratch, "workspace"), starters=args.further)
        # With no served version to keep close to, the weights are stored as they were trained.
        plan = replace(plan_training(workspace, task, options), rival=None)
        if task is TUMOR and not args.further:
            plan = from_imagenet(plan, Path(scratch))
        run = retrain(
            workspace, task, options, lambda run: bar.show(run.progress, run.line()), hold_out=False, plan=plan
        )
        version = workspace.versions.get(task, "latest")
        card = version.card.model_copy(update={"notes": run.notes})
        if task is VESSEL and data:
            card = card.model_copy(update={"appearance": real_appearance(data)})
        int8 = version.int8 and version.int8.read_bytes()
        write_starter(args.output / task.name, card, version.weights, int8)


if __name__ == "__main__":
    main()
