"""Train a starter model on all of its labelled scans, and write it with its card."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import pools
from harness import unpack
from low_grade_cores import with_cores
from rendering.studies import real_appearance, write_training_scans
from vessel_tumor.cli.terminal import ProgressBar
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.files import sha256
from vessel_tumor.store.models.cards import Card
from vessel_tumor.store.models.versions import CARD, INT8, SHIPPED_STARTERS, STARTER, WEIGHTS
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import BUILT_IN, VESSEL
from vessel_tumor.training.plan import plan_training
from vessel_tumor.training.run import retrain


def public_studies(model: str, scratch: Path, *, validate: bool) -> Path:
    data, studies = unpack(scratch / "data"), scratch / "studies"
    if model == "vessel":
        return write_training_scans(data, studies)
    low_grade = with_cores(pools.low_grade(data, "pool"), scratch / "cores")
    patients = [*pools.gliomas(data, "pool"), *low_grade, *pools.controls(data, "pool")]
    return pools.link(studies, [one for one in patients if not (validate and one.id in pools.VALIDATION)])


def write_starter(folder: Path, card: Card, weights: bytes, int8: bytes | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WEIGHTS).write_bytes(weights)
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
        help="go on from the shipped starter, or from the one in this folder, not from scratch",
    )
    parser.add_argument("--validate", action="store_true", help="leave out the glioma pools' validation patients")
    args = parser.parse_args()
    task = BUILT_IN[args.model]
    options = TrainOptions(minutes=args.minutes, start_from="starter" if args.further else "scratch")
    with tempfile.TemporaryDirectory() as scratch, ProgressBar() as bar:
        studies = args.studies or public_studies(task.name, Path(scratch), validate=args.validate)
        workspace = Workspace(studies, Path(scratch, "workspace"), starters=args.further)
        # With no served version to keep close to, the weights are stored as they were trained.
        plan = replace(plan_training(workspace, task, options), rival=None)
        run = retrain(
            workspace, task, options, lambda run: bar.show(run.progress, run.line()), hold_out=False, plan=plan
        )
        version = workspace.versions.get(task, "latest")
        card = version.card.model_copy(update={"notes": run.notes})
        if not args.studies:
            shipped = Card.model_validate_json((SHIPPED_STARTERS / task.name / CARD).read_bytes())
            card = card.model_copy(update={"terms": shipped.terms})
        if task is VESSEL and not args.studies:
            card = card.model_copy(update={"appearance": real_appearance(Path(scratch, "data"))})
        int8 = version.int8 and version.int8.read_bytes()
        write_starter(args.output / task.name, card, version.weights.read_bytes(), int8)


if __name__ == "__main__":
    main()
