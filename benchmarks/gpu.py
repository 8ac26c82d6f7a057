"""Test the whole CUDA path on generated scans, and measure how busy the GPU is. Exits with 1 if a check fails.

On a bare training host, run `PYTHONPATH=apps python benchmarks/gpu.py`. With no GPU, the same checks run on the CPU.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch

from vessel_tumor.admin.demo import demo_angiogram, tumor_phantom, write_demo
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference.segment import segment
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.training import Trainer
from vessel_tumor.options import TrainOptions
from vessel_tumor.recipes import Recipe
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.training.examples import Example
from vessel_tumor.training.plan import plan_training
from vessel_tumor.training.run import retrain

UNLABELLED = {"tumor": "glioma6", "vessel": "angio6_tof"}
RUN_MINUTES, TIMED_SECONDS = 0.7, 4.0
# bfloat16 on a GPU and 8-bit integers on a CPU both move a few voxels at the border.
LEAST_AGREEMENT = 0.98
PAPER_STEPS = 12


def require(holds: object, failure: str) -> None:
    if not holds:
        raise RuntimeError(failure)


def resume_and_promote(workspace: Workspace, task: Task, device: torch.device) -> str:
    """Interrupt a run from the starter, and ask again. It must resume, be scored, and be served."""

    def interrupt(run: Run) -> None:
        if run.steps and any((workspace.folder / "checkpoints").glob(f"{task.name}.pt")):
            raise KeyboardInterrupt

    options = TrainOptions(minutes=RUN_MINUTES)
    try:
        retrain(workspace, task, options, interrupt)
    except KeyboardInterrupt:
        run = retrain(workspace, task, options, lambda _: None)
    else:
        raise RuntimeError("The run ended before it saved a checkpoint.")
    require(any(note.startswith("Resumed") for note in run.notes), f"It did not resume: {run.notes}")
    require(run.served, run.message)
    trained_on = workspace.versions.get(task).card.options["device"]
    require(trained_on == str(device), f"It trained on {trained_on}.")
    return f"{run.steps} steps. {run.message}"


def masks_agree(workspace: Workspace, task: Task, device: torch.device) -> str:
    view, version = workspace.studies.view(UNLABELLED[task.name]), workspace.versions.get(task)
    own, on_cpu = (segment(task, view, version, name).label.volume.voxels for name in (str(device), "cpu"))
    agreement = 2 * np.count_nonzero((own == on_cpu) & (own > 0)) / np.count_nonzero([own, on_cpu])
    require(agreement >= LEAST_AGREEMENT, f"The masks agree at only {agreement:.4f}.")
    return f"{version.id} agrees with the CPU at Dice {agreement:.4f}"


def example_of(task: Task) -> Example:
    if task is VESSEL:
        scan, label = demo_angiogram(1)
        return Example(Scan.of({"tof": scan}), label)
    sequences, label = tumor_phantom(1, (104, 120, 96))
    return Example(Scan.of({name: sequences[name] for name in task.sequences}), label)


def trainer_of(task: Task, recipe: Recipe, device: torch.device, folder: Path) -> tuple[Trainer, PatchBank]:
    bank, example = PatchBank(Path(tempfile.mkdtemp(dir=folder)), recipe, seed=0), example_of(task)
    bank.add(prepare(example.scan, recipe.preparation), example.regions(task))
    torch.manual_seed(0)
    return Trainer(Model(task, recipe, device, None), bank, seed=0), bank


def steps_a_second(trainer: Trainer) -> float:
    for _ in range(3):
        trainer.step(0.5)
    started, steps = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < TIMED_SECONDS:
        trainer.step(0.5)
        steps += 1
    return steps / spent


def throughput(workspace: Workspace, task: Task, device: torch.device) -> str:
    """Time the default recipe, and again with one batch that never changes. The difference is the wait for data."""
    recipe = plan_training(workspace, task, TrainOptions()).recipe
    trainer, bank = trainer_of(task, recipe, device, workspace.scratch)
    torch.backends.cudnn.benchmark = True
    fed = steps_a_second(trainer)
    for name in ("draw", "draw_coarse"):
        setattr(bank, name, cache(getattr(bank, name)))
    waited = max(0.0, 1 - fed / steps_a_second(trainer))
    torch.backends.cudnn.benchmark = False
    return f"{fed:.1f} steps a second, of {recipe.optimisation.batch} patches; {waited:.0%} spent waiting for them"


def paper_recipe(workspace: Workspace, task: Task, device: torch.device) -> str:
    """Take some steps of the published recipe, and predict. A CPU takes them on small patches."""
    recipe = task.recipes["paper"]
    if device.type == "cpu":
        recipe = recipe.changed(preparation={"slice_size": 64}, optimisation={"patch": 64, "batch": 2})
    trainer, _ = trainer_of(task, recipe, device, workspace.scratch)
    started = time.perf_counter()
    losses = [trainer.step(0.5).loss for _ in range(PAPER_STEPS)]
    rate = PAPER_STEPS / (time.perf_counter() - started)
    first, last = np.mean(losses[:4]), np.mean(losses[-4:])
    require(last < first, f"The loss went from {first:.3f} to {last:.3f}.")
    trainer.model.segment(example_of(task).scan, slab=(30, 32))
    return f"{rate:.1f} steps a second; the loss fell from {first:.3f} to {last:.3f}"


def two_processes(workspace: Workspace, task: Task, device: torch.device) -> str:
    """Train through torchrun. Processes cannot share a GPU, so with one they take the CPU."""
    name = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    before = workspace.versions.trained_ids(task)
    options = ["--model", task.name, "--minutes", "0.4", "--processes", "2", "--device", name]
    command = [sys.executable, "-m", "vessel_tumor.cli", "train", str(workspace.location), *options]
    done = subprocess.run(command, capture_output=True, text=True)
    require(not done.returncode and workspace.versions.trained_ids(task) != before, done.stderr[-2000:])
    return f"{workspace.versions.get(task, 'latest').card.steps} steps on {name}"


CHECKS: dict[str, tuple[Callable[[Workspace, Task, torch.device], str], tuple[Task, ...]]] = {
    "train": (resume_and_promote, (TUMOR, VESSEL)),
    "masks": (masks_agree, (TUMOR, VESSEL)),
    "throughput": (throughput, (TUMOR, VESSEL)),
    "paper": (paper_recipe, (TUMOR, VESSEL)),
    "processes": (two_processes, (VESSEL,)),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)} (default: all)")
    chosen, device, failures = parser.parse_args().checks or CHECKS, device_named("auto"), 0
    if unknown := set(chosen) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, so no CUDA code is tested"
    print(f"torch {torch.__version__} on {hardware}")
    with tempfile.TemporaryDirectory() as folder:
        write_demo(Path(folder))
        workspace = Workspace(Path(folder))
        planned = [(name, task) for name in chosen for task in CHECKS[name][1]]
        for name, task in planned:
            started = time.monotonic()
            try:
                outcome = CHECKS[name][0](workspace, task, device)
            # Time on a GPU is short, so one fault must not hide the next.
            except Exception:
                outcome, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
            print(f"{name}, {task.name} ({time.monotonic() - started:.0f} s): {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
