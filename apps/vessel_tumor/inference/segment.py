"""Segmenting a case."""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vessel_tumor.errors import SystemFault
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.labels import Label
from vessel_tumor.imaging.legends import names_for_slicer
from vessel_tumor.imaging.names import UNKNOWN, titles
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.inference import notices
from vessel_tumor.inference.notices import Notice
from vessel_tumor.inference.turns import segmentation_slot
from vessel_tumor.learning.appearance import traits_of
from vessel_tumor.learning.devices import chosen_device, is_out_of_memory
from vessel_tumor.learning.engines import has_onnx
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.learning.model import Learned, Model, Prediction
from vessel_tumor.preprocessing.aligned import Aligned
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.recipes import Recipe
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.dicom_cases import series_identifiers
from vessel_tumor.store.cases.listing import stamp_of
from vessel_tumor.store.files import sha256
from vessel_tumor.store.labels.mask_cache import CachedMask
from vessel_tumor.store.labels.tags import DRAFT
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    """A model's mask of one case, with what it was made from and what to know about it."""

    # Its notes name the classes that were assessed.
    label: Label
    model_version: str
    uncertainty: float
    # By sequence: what identifies its DICOM series, or None for a file.
    inputs: Mapping[str, dict[str, Any] | None]
    notes: list[str]
    notices: list[Notice]
    # None if it came from the mask cache.
    evidence: Evidence | None = None
    # The scans that it was made from, for whoever shows it. They are large, so no cache keeps them.
    aligned: Aligned | None = None

    def on(self, grid: Grid) -> "Segmentation":
        """Return the result on another grid, for a client that holds the same voxels in another order."""
        return replace(self, label=replace(self.label, volume=resampled(self.label.volume, grid, labels=True)))

    def to_cache(self, **facts: Any) -> CachedMask:
        own = [self.label.notes, self.model_version, self.uncertainty, self.inputs, self.notes, self.notices]
        return CachedMask(self.label.volume, self.label.sequence, facts | {"segmentation": own})

    @classmethod
    def from_cache(cls, task: Task, mask: CachedMask) -> "Segmentation":
        notes, *rest = mask.facts["segmentation"]
        unknown = frozenset(task.labels.keys() - notes["labels"].keys() if notes["labels"] != task.outline else ())
        return cls(Label(task, mask.volume, mask.sequence, notes, unknown=unknown), *rest)

    def summary(self) -> dict[str, Any]:
        """Return what a client is told: the classes, their volumes, the inputs, the notes and the notices."""
        task, volume, names = self.label.task, self.label.volume, self.label.notes["labels"]
        voxels = volume.voxels.ravel("K")
        counts = np.bincount(voxels[voxels > 0], minlength=len(task.names) + 1)

        def millilitres(name: str) -> float:
            return float(f"{counts[task.values_of(name)].sum() * volume.grid.voxel_ml:.6g}")

        # A file that states no voxel size has no volume in ml.
        volumes = {
            name: millilitres(name) if volume.grid.measured else None
            for name in (names if names == task.outline else (*task.labels, *task.regions))
            if name in names or names.keys() & task.regions.get(name, ())
        }
        return {
            "label_names": names_for_slicer(task, names),
            "model_version": self.model_version,
            "volumes_ml": volumes,
            "uncertainty": round(self.uncertainty, 4),
            "sequences": list(self.inputs),
            "series": {sequence: series for sequence, series in self.inputs.items() if series},
            "notes": self.notes,
            "notices": self.notices,
        }

    def write(self, path: Path, dtype: str = "uint8", *, compress: bool = True) -> None:
        volume = Volume(self.label.volume.voxels.astype(dtype, copy=False), self.label.volume.grid)
        write_volume(path, volume, self.label.notes, compress=compress)


@lru_cache(maxsize=4)
def _load_model(
    task: Task,
    serving: Task,
    recipe: Recipe,
    learned: Learned,
    weights: Path,
    int8: Path | None,
    checksums: frozenset[str],
    device: str,
    _stamp: object,
) -> Model:
    try:
        _require_intact(weights, checksums)
        if device == "cpu" and has_onnx():
            model = _in_onnx_runtime(task, recipe, weights, int8, checksums)
        else:
            model = Model(task, recipe, device, weights)
    except MemoryError:
        raise
    # The libraries' errors share no base class.
    except Exception as error:
        if isinstance(error, RuntimeError) and device != "cpu":
            raise
        raise SystemFault(f"The weights of version {weights.parent.name} are missing or damaged.") from error
    model.learned, model.serving = learned, serving
    return model


def _require_intact(file: Path, checksums: frozenset[str]) -> None:
    """Raise if a file has none of its card's checksums. Damage that keeps its length would load, and give nonsense."""
    if checksums and sha256(file) not in checksums:
        raise ValueError(f"{file.name} is not as it was stored")


def _in_onnx_runtime(task: Task, recipe: Recipe, weights: Path, int8: Path | None, checksums: frozenset[str]) -> Model:
    if int8:
        with suppress(Exception):
            _require_intact(int8, checksums)
            return Model.in_onnx_runtime(task, recipe, weights, int8.read_bytes())
    model = Model.in_onnx_runtime(task, recipe, weights, None)
    if int8:
        logger.warning("The 8-bit copy of version %s is unusable, so it runs more slowly.", weights.parent.name)
    return model


def model_of(version: Version, device: "torch.device | str", task: Task | None = None) -> Model:
    """Load the version's networks, ready to predict for the `task` as it now stands, or else as they were trained."""
    # A workspace that was replaced or restored may hold other weights under the same name.
    stamp = stamp_of(version.weights)
    card = version.card
    learned = Learned(card.sequences, card.outline_only)
    task = task or card.own_task
    card.require_classes(task)
    files = version.weights, version.int8, frozenset(card.checksums.values())
    return _load_model(card.own_task, task, card.recipe, learned, *files, str(device), stamp)


def require_known_input(task: Task, version: Version, scan: Scan) -> None:
    """Raise if the version cannot use this scan's voxel size, coverage or sequences."""
    version.card.require_voxel_size(scan.grid)
    version.card.require_coverage(scan.large_gaps)
    version.card.require_sequences([name for name in task.sequences if name not in scan.missing])


def segment(
    task: Task,
    view: View,
    version: Version,
    device: str = "auto",
    alignments: Path | None = None,
    pause: Callable[[], None] | None = None,
) -> Segmentation:
    """Segment a case, on the grid of the view's sequence. Registration and brain extraction are cached in `alignments`.

    Background work gives a `pause`, which it calls often, in place of taking a turn.
    """
    case, card = view.case, version.card
    case.require_fit(task)
    card.require_sequences(case.inputs)
    for name, own in case.grids.items():
        # An unnamed volume may be no scan for this model at all, which is the better thing to be told.
        if name != UNKNOWN:
            card.require_voxel_size(own)
    target = chosen_device(device)
    with nullcontext() if pause else segmentation_slot(), ThreadPoolExecutor(1) as aside:
        load = partial(model_of, version, "cpu", task)
        # The first request loads the model while the files are unpacked.
        on_cpu = aside.submit(load).result if target == "cpu" else load
        volumes = case.read()
        if pause:
            pause()
        aligned = align(task, volumes, alignments, like=card.own_task)
        scan = aligned.scan(view.sequence)
        require_known_input(task, version, scan)
        # These take the time in which preparing and painting leave a core idle.
        digest = aside.submit(volumes[view.sequence].digest)
        traits = aside.submit(traits_of, task, scan)
        prediction = _predict(task, version, target, on_cpu, scan, pause)
        aligned.require_room(prediction.labels, view.sequence)
        if task.parts_need and aligned.hides(task.parts_need, prediction.labels, view.sequence):
            scan = scan.without(task.sequences.index(task.parts_need), task.parts_need)
            traits = aside.submit(traits_of, task, scan)
            prediction = _predict(task, version, target, on_cpu, scan, pause)
        turned = resampled(prediction.labels, view.source.header.grid, labels=True)
        # Every later step reads the mask in the file's order.
        volume = Volume(np.asfortranarray(turned.voxels), turned.grid)
        origin = (view.sequence, digest.result())
        warnings = [
            *notices.misnamed(aligned.volumes),
            *notices.unlike(card, traits.result()),
            *notices.cut_off(task, scan, prediction.labels.voxels, aligned.gaps_at(prediction.labels, view.sequence)),
            *notices.thick_slices({name: volume.grid for name, volume in aligned.volumes.items()}),
            *notices.unsure(prediction.errors, empty=not volume.voxels.any()),
            *notices.possible_lesions(prediction.left_out, scan, volume.grid),
        ]
    known = {name: value for name, value in task.labels.items() if name not in prediction.unknown}
    origins = Notes(labels=task.outline if prediction.outline_only else known, scan=origin, model_version=version.id)
    label = Label(task, volume, view.sequence, origins, unknown=prediction.unknown)
    inputs = {
        name: series_identifiers(source.series) if source.series else None
        for name, source in zip(case.inputs, case.sequences.values(), strict=True)
        if name in card.sequences and name not in scan.missing
    }
    caveats = [*_caveats(task, aligned, scan.missing, version, outline_only=prediction.outline_only)]
    if prediction.unknown:
        unlearned = ", ".join(sorted(prediction.unknown))
        caveats.append(f"Version {version.id} has not learned {unlearned}, so that was not assessed.")
    if missed := ", ".join(card.unlearned):
        caveats.append(f"Version {version.id} failed to find {missed} when it was tested. The mask may lack that.")
    notes = [*caveats, *case.notes, *aligned.notes, *_header_notes(case)]
    return Segmentation(
        label, version.id, prediction.uncertainty, inputs, notes, warnings, prediction.evidence, aligned
    )


def with_evidence(
    result: Segmentation, beliefs: np.ndarray, view: View, version: Version, alignments: Path
) -> Segmentation:
    """Give a result from the mask cache its evidence back. The scans are prepared again, but no network runs."""
    task = result.label.task
    scan = align(task, view.case.read(), alignments, like=version.card.own_task).scan(view.sequence)
    # It was left out, if it hid much of the lesion.
    if (name := task.parts_need) and name in version.card.sequences and name not in (*result.inputs, *scan.missing):
        scan = scan.without(task.sequences.index(name), name)
    return replace(result, evidence=model_of(version, "cpu", task).evidence_from(scan, beliefs))


def _predict(
    task: Task, version: Version, device: str, on_cpu: Callable[[], Model], scan: Scan, pause: Callable[[], None] | None
) -> Prediction:
    """Predict on the device, or on the CPU if the GPU fails, as when a trainer has filled it."""
    if device != "cpu":
        import torch

        try:
            return model_of(version, device, task).segment(scan, pause=pause)
        except RuntimeError as error:
            fault = "is full" if is_out_of_memory(error) else "failed"
            logger.warning("The GPU %s, so this scan is segmented on the CPU.", fault)
        finally:
            # What torch holds in reserve is of no use to a trainer in another process.
            torch.cuda.empty_cache()
    return on_cpu().segment(scan, pause=pause)


def _caveats(
    task: Task, aligned: Aligned, missing: tuple[str, ...], version: Version, *, outline_only: bool
) -> Iterator[str]:
    if outline_only:
        cause = f"Version {version.id} has learned only outlines"
        if task.parts_need and task.parts_need in missing:
            title = titles([task.parts_need])
            is_present = task.parts_need in aligned.volumes
            cause = f"The {title} misses part of the lesion" if is_present else f"There is no {title}"
        parts = "enhancement was" if task.parts_need == "t1c" else "the classes were"
        yield f"{cause}, so {parts} not assessed: the mask is {next(iter(task.outline))} only."
    if missing:
        yield f"Segmented without {titles(missing)}."
    if unseen := [name for name in task.sequences if name not in (*missing, *version.card.sequences)]:
        yield f"Version {version.id} was not trained on {titles(unseen)}, and left it out."


def _header_notes(case: Case) -> Iterator[str]:
    for source in case.sequences.values():
        grid = source.header.grid
        if grid.nifti_header and not np.allclose(grid.affines[-1], grid.affine, rtol=0.01, atol=0):
            yield f"The header of {source} contradicts itself. Its voxel size is taken from pixdim, as in 3D Slicer."


def store_draft(workspace: Workspace, case: Case, result: Segmentation, tag: str = DRAFT) -> None:
    # Slicer takes a draft's segment names from params.label_names.
    info = {"model": result.label.task.name, "params": result.summary()}
    workspace.labels.save(case, tag, result.label, info, result.model_version)
