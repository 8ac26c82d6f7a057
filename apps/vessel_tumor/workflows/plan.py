"""Deciding, from headers alone, what a training run starts from and which cases it uses."""

from dataclasses import dataclass

import numpy as np

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.learning.devices import device_named
from vessel_tumor.recipes import Recipe, Triple
from vessel_tumor.tasks import Task
from vessel_tumor.workflows.examples import labelled_cases
from vessel_tumor.workflows.options import TrainOptions
from vessel_tumor.workspace.cases import Case
from vessel_tumor.workspace.versions import Version
from vessel_tumor.workspace.workspace import Workspace


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    recipe: Recipe
    parent: Version | None
    rival: Version | None
    notes: list[str]


def plan_training(workspace: Workspace, task: Task, options: TrainOptions) -> Plan:
    """Quick, so that a run which cannot work is refused before it starts."""
    device_named(options.device)
    labelled = labelled_cases(workspace, task)
    cases = [case for case in labelled if not case.missing(task)]
    if not cases:
        incomplete = f" {len(labelled)} labelled cases lack a sequence." if labelled else ""
        raise Conflict(f"There is no labelled {task.name} case to train on. Submit a label first.{incomplete}")
    notes = [f"Skipped {case.id}: it lacks {', '.join(case.missing(task))}." for case in labelled if case.missing(task)]
    recipe, rival = task.recipes[options.recipe], workspace.versions.served(task)

    parent = {"served": rival, "starter": workspace.versions.starter(task), "scratch": None}[options.start_from]
    if options.start_from != "scratch" and not (parent and _same_network(parent.card.recipe, recipe)):
        lack = f"There are no {options.start_from} weights for the {options.recipe} recipe"
        if options.start_from == "starter":
            raise Refusal(f"{lack}. Start from scratch.")
        notes.append(f"{lack}, so it started from scratch.")
        parent = None

    # Angiograms and microscopy cannot share a model. Scans like those already served come first.
    familiar = [case for case in cases if rival and rival.card.accepts(_grid(case))] or cases
    if measured := sorted((_grid(case) for case in familiar if _grid(case).measured), key=lambda grid: grid.voxel_ml):
        typical = measured[len(measured) // 2].canonical().spacing
        finer, coarser = recipe.preparation.voxel_tolerance
        for case in [case for case in cases if _grid(case).measured]:
            ratio = _grid(case).canonical().spacing / typical
            if ratio.min() < min(finer, 1 / coarser) or ratio.max() > max(coarser, 1 / finer):
                notes.append(f"Skipped {case.id}: its voxel size is far from that of the other cases.")
                cases.remove(case)
        if not recipe.preparation.spacing and not recipe.preparation.slice_size:
            preparation = recipe.preparation.model_copy(update={"spacing": _triple(typical)})
            recipe = recipe.model_copy(update={"preparation": preparation})
    return Plan(cases, recipe, parent, rival, notes)


def voxel_range(recipe: Recipe, grids: list[Grid]) -> tuple[Triple, Triple] | None:
    """The voxel sizes that a model trained on these canonical grids accepts."""
    sizes = [grid.spacing for grid in grids if grid.measured]
    if not sizes:
        return None
    if recipe.preparation.spacing:
        sizes.append(np.array(recipe.preparation.spacing))
    finer, coarser = recipe.preparation.voxel_tolerance
    return _triple(np.min(sizes, axis=0) * finer), _triple(np.max(sizes, axis=0) * coarser)


def _triple(sizes: np.ndarray) -> Triple:
    x, y, z = (float(f"{size:.6g}") for size in sizes)
    return x, y, z


def _grid(case: Case) -> Grid:
    return case.grids[case.reference]


def _same_network(first: Recipe, second: Recipe) -> bool:
    return first.network == second.network and first.preparation.intensity == second.preparation.intensity
