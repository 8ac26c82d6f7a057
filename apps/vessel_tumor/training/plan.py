"""Deciding, from headers alone, what a training run starts from and which cases it uses."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.distributed import under_torchrun
from vessel_tumor.options import TrainOptions
from vessel_tumor.recipes import MICROSCOPY_MM, Recipe, Triple
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.models.cards import can_train_on
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import labelled_cases
from vessel_tumor.training.launch import require_room_for

# A GPU is idle on the batches that suit a CPU, and with time enough it can train a wider network.
GPU_BATCH_FACTOR = 4
GPU_MINUTES_TO_WIDEN = 20
FEW_CASES = 12
# Augmentation teaches a network voxels this much finer and coarser than its scans'.
ZOOMED = (0.8, 1.25)
# A clinical angiogram's finer pixels are interpolated, and cost time for no detail. A team's typical scans decide.
FINEST_WORKING_MM = 0.3


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    recipe: Recipe
    parent: Version | None
    served: Version | None
    # The served version, unless it refuses all the cases or has a class that the task lost. Then this is a first model.
    rival: Version | None
    notes: list[str]
    # The patients of the task's fixed validation set.
    validation_patients: frozenset[str] = frozenset()

    @property
    def distils(self) -> bool:
        """Whether the run goes on from a version of the same task, whose knowledge it should keep."""
        return bool(self.rival and self.parent and self.parent.card.task == self.rival.card.task)


def plan_training(workspace: Workspace, task: Task, options: TrainOptions, without: Collection[str] = ()) -> Plan:
    """Choose a run's cases, recipe and starting weights. It is quick, so a run that cannot work is refused at once."""
    require_room_for(1 if under_torchrun() else options.processes, options.device)
    labelled = [case for case in labelled_cases(workspace, task) if case.id not in without]
    recipe, served = task.recipes[options.recipe], workspace.versions.served(task)
    cases = [case for case in labelled if can_train_on(task, recipe, case.inputs)]
    if not cases:
        incomplete = f" {len(labelled)} labelled cases lack a sequence." if labelled else ""
        raise Conflict(f"There is no labelled {task.name} case to train on. Submit a label first.{incomplete}")
    usable = {case.id for case in cases}
    notes = [
        f"Skipped {case.id}: it lacks {', '.join(case.missing(task))}." for case in labelled if case.id not in usable
    ]

    # Angiograms and microscopy cannot share a model. Scans like those already served come first.
    familiar = [case for case in cases if served and served.card.accepts(_grid(case))]
    grids = [_grid(case) for case in familiar or cases]
    if measured := sorted((grid for grid in grids if grid.measured), key=lambda grid: grid.voxel_ml):
        typical = measured[len(measured) // 2].canonical().spacing
        if options.recipe == "default" and typical.min() < MICROSCOPY_MM:
            recipe = task.recipes.get("microscopy", recipe)
        finer, coarser = recipe.preparation.voxel_tolerance
        typical = np.array(recipe.preparation.spacing or typical)
        for case in [case for case in cases if _grid(case).measured]:
            ratio = _grid(case).canonical().spacing / typical
            if ratio.min() < min(finer, 1 / coarser) or ratio.max() > max(coarser, 1 / finer):
                notes.append(f"Skipped {case.id}: its voxel size is far from that of the other cases.")
                cases.remove(case)
        if not recipe.preparation.spacing and not recipe.preparation.slice_size:
            recipe = recipe.changed(preparation={"spacing": _triple(typical * recipe.preparation.coarsening)})

    parent = _parent(workspace, task, options, recipe, notes)
    if recipe.preparation.own_spacing:
        recipe = recipe.changed(preparation={"spacing_range": _spacing_range(recipe, cases, parent)})
    if parent:
        recipe = recipe_going_on_from(parent, task, recipe)
    elif options.recipe == "default" and len(cases) < FEW_CASES:
        recipe = task.recipes.get("few_labels", recipe)
    if options.recipe == "default" and device_named(options.device).type == "cuda":
        recipe = grown_for_gpu(recipe, options.minutes * options.processes, from_scratch=not parent)
    validation = frozenset(case.patient_digest() for case in cases if task.validates_on(case.id))
    rival = served if served and familiar and not served.card.classes_lost_by(task) else None
    return Plan(cases, recipe, parent, served, rival, notes, validation)


def recipe_going_on_from(parent: Version, task: Task, recipe: Recipe) -> Recipe:
    """Return the recipe with the parent's networks and, if it is the same task's, its rules for making a mask."""
    trained = parent.card.recipe
    coarse = trained.coarse
    if coarse and recipe.coarse and list(parent.card.own_task.regions) != list(task.regions):
        coarse = coarse.model_copy(update={"votes": recipe.coarse.votes})
    if parent.card.task != task.name:
        return recipe.model_copy(update={"network": trained.network, "coarse": coarse})
    learning = {name: getattr(recipe, name) for name in ("preparation", "augmentation", "optimisation")}
    return trained.model_copy(update=learning | {"coarse": coarse})


def _parent(
    workspace: Workspace, task: Task, options: TrainOptions, recipe: Recipe, notes: list[str]
) -> Version | None:
    if options.start_from == "scratch":
        return None
    starter = workspace.versions.nearest_starter(task)
    wanted = workspace.versions.served(task) if options.start_from == "served" else starter
    if wanted and _weights_fit(wanted.card.recipe, recipe):
        return wanted
    lack = f"There are no {options.start_from} weights for the {options.recipe} recipe"
    if options.start_from == "starter":
        raise Refusal(f"{lack}. Start from scratch.")
    parent = starter if starter and _weights_fit(starter.card.recipe, recipe) else None
    source = (
        "scratch"
        if not parent
        else "the starter"
        if parent.card.task == task.name
        else f"the {parent.card.task} starter"
    )
    notes.append(f"{lack}, so it started from {source}.")
    return parent


def grown_for_gpu(recipe: Recipe, gpu_minutes: float, *, from_scratch: bool) -> Recipe:
    factor = 2 if from_scratch and gpu_minutes >= GPU_MINUTES_TO_WIDEN else 1
    return recipe.changed(
        optimisation={"batch": GPU_BATCH_FACTOR * recipe.optimisation.batch},
        network={"widths": tuple(factor * width for width in recipe.network.widths)},
    )


def voxel_range(recipe: Recipe, grids: list[Grid]) -> tuple[Triple, Triple] | None:
    """Return the voxel sizes that a model trained on these canonical grids accepts."""
    sizes = [grid.spacing for grid in grids if grid.measured]
    if not sizes:
        return None
    if recipe.preparation.spacing:
        sizes.append(np.array(recipe.preparation.spacing))
    finer, coarser = recipe.preparation.voxel_tolerance
    largest = np.max(sizes, axis=0)
    limit = np.maximum(largest, recipe.preparation.coarsest_mm or np.inf)
    return _triple(np.min(sizes, axis=0) * finer), _triple(np.minimum(largest * coarser, limit))


def _spacing_range(recipe: Recipe, cases: list[Case], parent: Version | None) -> tuple[Triple, Triple] | None:
    """Return the voxel sizes that a model will learn to work at: about those of these cases, and its parent's."""
    own = [_grid(case).canonical().spacing for case in cases if _grid(case).measured]
    inherited = parent and parent.card.recipe.preparation.spacing_range
    sizes = [*(size * factor for size in own for factor in ZOOMED), *(inherited or ())]
    if not recipe.preparation.spacing:
        return None
    working = np.clip(sizes, np.minimum(FINEST_WORKING_MM, recipe.preparation.spacing), None)
    return _triple(working.min(axis=0)), _triple(working.max(axis=0))


def _triple(sizes: np.ndarray) -> Triple:
    x, y, z = (float(f"{size:.6g}") for size in sizes)
    return x, y, z


def _grid(case: Case) -> Grid:
    return case.grids[case.reference]


def _weights_fit(trained: Recipe, recipe: Recipe) -> bool:
    """Return whether a run of the recipe can go on from these weights: their input must be scaled and sized alike."""
    old, new = trained.preparation, recipe.preparation
    return (old.intensity, old.slice_size) == (new.intensity, new.slice_size)
