"""A model version as one file, to move between servers. Nothing in one is trusted, or run as code."""

import json
import math
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, NamedTuple

import torch
from filelock import FileLock
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from vessel_tumor.admin.bundles import opened, packing
from vessel_tumor.admin.demo import tumor_phantom, vessel_phantom
from vessel_tumor.errors import Conflict, Refusal, TooLarge
from vessel_tumor.learning.foreign_graph import objection_to
from vessel_tumor.learning.model import Model
from vessel_tumor.recipes import CoarseStage, Preparation, Recipe
from vessel_tumor.store.files import sha256
from vessel_tumor.store.models.cards import Card
from vessel_tumor.store.models.versions import CARD, INT8, WEIGHTS, Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import BUILT_IN, Task

# The largest recipe's weights take a quarter of this.
LARGEST_MODEL = 1 << 30
LARGEST_CARD = 32 << 20
MOST_LEVELS, WIDEST, MOST_NEIGHBOURS, LARGEST_SLICE, LONGEST_STEP = 8, 2048, 8, 1024, 64
FINEST_MM = 1e-6
MOST_COARSE_LEVELS, WIDEST_COARSE, FINEST_COARSE_MM = 5, 64, 2.0
# Version ids are counted on each server, so those of another must not pass for this one's.
ELSEWHERE = "elsewhere:"
NEVER_OPENED = "Give a file from `vessel-tumor models --export`. A checkpoint is never opened: it could run code."


class Imported(NamedTuple):
    version: Version
    is_new: bool
    notes: list[str]


def export_model(version: Version, path: Path) -> None:
    with packing(path, "model", {"task": version.card.task, "version": version.id}) as packer:
        for file in filter(None, (version.weights.with_name(CARD), version.weights, version.int8)):
            packer.add(file.name, file)


def import_model(workspace: Workspace, file: Path | IO[bytes], name: str | None = None) -> Imported:
    """Store a file's model under the next free id, unserved.

    Without the `name` of its task, the card says whose it is.
    """
    with workspace.temporary_folder() as folder:
        try:
            _unpack(file, folder)
        except Refusal as refusal:
            raise type(refusal)(f"The model file cannot be used. {refusal} {NEVER_OPENED}") from None
        card = _read_card(folder)
        if name and name != card.task:
            raise Refusal(f"The file holds a {card.task} model, not a {name} model.")
        own = _task_of(card)
        _require_sound(own, card)
        # A running server does not know a new task whose file is broken, and would write over that file.
        if fault := workspace.tasks.fault():
            raise Refusal(fault)
        task = workspace.tasks.all().get(card.task, own)
        if lacking := own.labels.keys() - task.labels.keys():
            raise Conflict(
                f"The model paints {', '.join(sorted(lacking))}, which the task {task.name} here lacks. "
                f"Add each with `vessel-tumor task add-label STUDIES {task.name} CLASS`, and import it again."
            )
        with FileLock(workspace.folder / "import.lock"):
            if twin := _find_identical(workspace, task, card, folder / WEIGHTS):
                return Imported(twin, False, [])
            graph, notes = _trusted_graph(_load_checked(own, card.recipe, folder / WEIGHTS), card, folder)
            rival = card.comparison and card.comparison.model_copy(update={"rival": _foreign_id(card.comparison.rival)})
            changes = {
                "imported_as": card.imported_as or card.id,
                "started_from": _foreign_id(card.started_from),
                "comparison": rival,
                "int8_dice_lost": card.int8_dice_lost if graph else None,
                "notes": [*card.notes, *notes],
            }
            notes = [*notes, *filter(None, [card.terms])]
            if task.name not in workspace.tasks.all():
                workspace.tasks.write(task)
                notes = [*notes, f"Its task is now defined here too. Check `cases` in tasks/{task.name}.toml."]
            weights = (folder / WEIGHTS).read_bytes()
            return Imported(workspace.versions.add(task, card.model_copy(update=changes), weights, graph), True, notes)


def _task_of(card: Card) -> Task:
    if card.task_file is None and card.task not in BUILT_IN:
        raise Refusal(f"The card does not define its task, and there is no model {card.task[:64]!r}.")
    return card.own_task


def _foreign_id(version: str) -> str:
    return version if version.startswith(("scratch", "starter", ELSEWHERE)) else ELSEWHERE + version


def _unpack(file: Path | IO[bytes], folder: Path) -> None:
    with opened(file, "model", LARGEST_MODEL) as bundle:
        if not {CARD, WEIGHTS} <= bundle.sizes.keys() <= {CARD, WEIGHTS, INT8}:
            raise Refusal(f"It must hold {CARD}, {WEIGHTS} and at most {INT8} besides.")
        if bundle.sizes[CARD] > LARGEST_CARD:
            raise TooLarge(f"Its card is larger than {LARGEST_CARD:,} bytes.")
        for name in bundle.sizes:
            bundle.unpack(name, folder / name)


def _read_card(folder: Path) -> Card:
    try:
        card = Card.model_validate_json((folder / CARD).read_bytes())
        json.dumps(card.model_dump(), allow_nan=False)
        datetime.fromisoformat(card.created)
    except ValueError as error:
        place = f" at {'.'.join(map(str, error.errors()[0]['loc']))}" if isinstance(error, ValidationError) else ""
        raise Refusal(
            f"The model's card is damaged{place[:100].removesuffix(' at ')}, or from a newer release."
        ) from None
    return card


def _require_sound(task: Task, card: Card) -> None:
    """Raise if a card's settings are out of bounds.

    Call it before anything is built: they decide how much memory a request takes.
    """
    recipe, network, preparation = card.recipe, card.recipe.network, card.recipe.preparation
    rules = {
        "labels": card.labels == dict(task.labels),
        "sequences": {*card.sequences} <= {*task.sequences} and task.can_use(card.sequences),
        "outline_only": bool(task.outline) or not card.outline_only,
        "widths": 0 < len(network.widths) <= MOST_LEVELS and all(0 < width <= WIDEST for width in network.widths),
        "neighbours": 0 <= network.neighbours <= MOST_NEIGHBOURS,
        "slices": network.slices <= 2 * MOST_NEIGHBOURS and (network.slices == 1 or not recipe.scout_step),
        "coarse": not recipe.coarse or _is_sound(recipe.coarse, task, preparation),
        "planes": bool(network.planes) and len({*network.planes} & {0, 1, 2}) == len(network.planes),
        "dropout": 0 <= network.dropout < 1,
        "slice_size": preparation.slice_size is None or 0 < preparation.slice_size <= LARGEST_SLICE,
        "spacing": all(
            size > FINEST_MM
            for sizes in (preparation.spacing or (), *(preparation.spacing_range or ()))
            for size in sizes
        ),
        "scout_step": 0 <= recipe.scout_step <= LONGEST_STEP,
        "outline": 0 < recipe.outline < 1,
    }
    if broken := [name for name, holds in rules.items() if not holds]:
        raise Refusal(f"The card's {', '.join(broken)} cannot be those of a {task.name} model.")


def _is_sound(stage: CoarseStage, task: Task, preparation: Preparation) -> bool:
    """Return whether a coarse stage is within bounds.

    It holds a whole scan at once, so they are far tighter than a slice network's.
    """
    has_one_grid = preparation.spacing and not (preparation.spacing_range or preparation.slice_size)
    is_coarse = stage.voxel_mm >= max(FINEST_COARSE_MM, *(preparation.spacing or [math.inf]))
    is_narrow = all(0 < width <= WIDEST_COARSE * 2**level for level, width in enumerate(stage.widths))
    votes_fit = len(stage.votes) == len(task.regions) and all(0 <= vote <= 1 for vote in stage.votes)
    return bool(has_one_grid and is_coarse and 0 < len(stage.widths) <= MOST_COARSE_LEVELS and is_narrow and votes_fit)


def _find_identical(workspace: Workspace, task: Task, card: Card, weights: Path) -> Version | None:
    digest = sha256(weights)
    for version in workspace.versions.all(task):
        with suppress(OSError):
            if version.card.recipe == card.recipe and sha256(version.weights) == digest:
                return version
    return None


def _load_checked(task: Task, recipe: Recipe, weights: Path) -> Model:
    """Build the model, and raise if its weights do not fit it or are not finite."""
    # On this device a network has shapes, and takes no memory.
    with torch.device("meta"):
        expected = Model(task, recipe, torch.device("meta"), None).state_dict()
    try:
        with safe_open(weights, "pt") as stored:
            found = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except SafetensorError:
        raise Refusal(f"The model's weights are not in the safetensors format. {NEVER_OPENED}") from None
    layouts = [{name: (one.shape, one.dtype) for name, one in tensors.items()} for tensors in (expected, found)]
    if layouts[0] != layouts[1]:
        raise Refusal("The model's weights do not fit the network that its card describes.")
    model = Model(task, recipe, torch.device("cpu"), weights)
    side = 2 ** len(recipe.network.widths)
    with torch.no_grad():
        output = model.network(torch.ones(1, model.input_channels, side, side))
    if not all(tensor.isfinite().all() for tensor in (output, *found.values())):
        raise Refusal("The model's weights are damaged: they hold or give numbers that are not finite.")
    return model


def _trusted_graph(model: Model, card: Card, folder: Path) -> tuple[bytes | None, list[str]]:
    """Return the 8-bit graph if it passes its checks, and notes that say why not.

    The weights alone serve as well, only more slowly.
    """
    if card.int8_dice_lost is None or not (folder / INT8).exists():
        return None, []
    graph = (folder / INT8).read_bytes()
    phantoms = tumor_phantom(0)[0] | {"tof": vessel_phantom(0)[0]}
    volumes = [phantoms.get(name, phantoms["flair"]) for name in model.task.sequences]
    if reason := objection_to(graph, model, volumes, folder):
        return None, [f"Its 8-bit copy was left out, so a mask may differ in a few voxels from one at home: {reason}."]
    return graph, []
