"""Segmentation as a MONAI Label infer task, for one scan or many."""

import secrets
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from pydantic import Field

from vessel_tumor.annotation.viewer_state import ViewerState
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.formats import MODULES, split_name
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.inference import inputs
from vessel_tumor.inference.drafts import Drafter, draft_cases
from vessel_tumor.inference.segment import Segmentation, store_draft
from vessel_tumor.inference.turns import require_caller
from vessel_tumor.learning.devices import device_names
from vessel_tumor.learning.threads import both
from vessel_tumor.options import InferOptions
from vessel_tumor.reporting.probabilities import assessed_regions, write_probabilities
from vessel_tumor.server.background.jobs import Job
from vessel_tumor.server.background.scoring import BackgroundScorer
from vessel_tumor.server.monailabel.unknown_options import notes_on_unknown
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.cases.catalog import chosen_sequence
from vessel_tumor.store.labels.mask_cache import MaskCache
from vessel_tumor.store.labels.record import annotator_of
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION, require_dicom, write_label_as_seg
from vessel_tumor.store.labels.tags import DRAFT, FINAL, checked_tag
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training import worker
from vessel_tumor.training.launch import require_room_for

# The path of the mask, and the result that goes with it.
Answer = tuple[str, dict[str, Any]]


class ResultOptions(InferOptions):
    result_extension: str = ""
    result_dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"] = "uint8"
    result_compress: bool = True
    save_label: bool = False
    label_tag: str = DRAFT

    def draft_tag(self) -> str:
        if (tag := checked_tag(self.label_tag)) == FINAL:
            raise Conflict("A prediction cannot be stored as `final`, which is for labels that a person has checked.")
        return tag

    def extension(self, view: View, *, is_named: bool) -> str:
        """Return the format to send. Only a file's name can tell the caller that a .nii has become a .nii.gz."""
        asked = self.result_extension.lower().lstrip(".")
        if f".{asked}" == SEG_EXTENSION:
            require_dicom(view)
        elif asked and f".{asked}" not in MODULES:
            raise Refusal(f"result_extension must be one of: {', '.join(MODULES)}, {SEG_EXTENSION}.")
        if asked:
            return f".{asked}"
        own = split_name(view.source.path.name)[1] or ".nii.gz"
        return ".nii.gz" if own == ".nii" and self.result_compress and is_named else own


class SegmentOptions(ResultOptions):
    # In place of the mask.
    probabilities: bool = False

    def extension(self, view: View, *, is_named: bool) -> str:
        if not self.probabilities:
            return super().extension(view, is_named=is_named)
        extension = super().extension(view, is_named=is_named) if self.result_extension else ".nii.gz"
        if MODULES.get(extension) != "nifti":
            raise Refusal("Probabilities come as NIfTI: result_extension must be .nii.gz or .nii.")
        return extension


class BatchOptions(ResultOptions):
    processes: int = Field(default=1, ge=1)
    # 0 for no limit.
    max_batch_size: int = Field(default=0, ge=0)


class InferenceInput(NamedTuple):
    """What a caller sent. The paths lie apart from `params`, so that no client can name a file of the server."""

    # A stored case's id, or the title of the scan in `source`.
    image: str
    params: dict[str, Any]
    output: Path
    # Where the masks that were shown of a scan outside the studies are remembered.
    masks: Path
    # A scan outside the studies: a file, a folder or a zip.
    source: Path | None = None
    label: Path | None = None
    # Whether the mask reaches the caller under its file name, and not as a bare body.
    is_named: bool = True


@dataclass(frozen=True)
class InferenceRequest:
    """An input with its options parsed and its scan found."""

    options: ResultOptions
    view: View
    # The scan's voxels in the order in which the client holds them.
    grid: Grid
    # False for an upload that is not among the studies.
    stored: bool
    viewer: ViewerState
    path: Path
    # About the request, and not the scan.
    notes: list[str]

    def write_mask(self, result: Segmentation) -> str:
        if self.path.suffix == SEG_EXTENSION:
            write_label_as_seg(self.path, self.view, result.label)
        else:
            result.on(self.grid).write(self.path, self.options.result_dtype, compress=self.options.result_compress)
        return str(self.path)


class DraftingTask(InferTask):
    """A model that works from a case's draft. Routes call `run`, and so does a stock request."""

    SUFFIX, TYPE, PURPOSE = "", InferType.SEGMENTATION, ""
    OPTIONS: type[ResultOptions] = ResultOptions

    def __init__(self, workspace: Workspace, drafter: Drafter, task: Task) -> None:
        super().__init__(self.TYPE, self.labels_of(task), 3, self.PURPOSE or task.description)
        self._workspace, self._drafter, self._task = workspace, drafter, task

    @staticmethod
    def labels_of(task: Task) -> dict[str, int]:
        return task.names

    def is_valid(self) -> bool:
        return self._workspace.versions.served_id(self._task) is not None

    def __call__(self, request: dict[str, Any]) -> Answer:
        """Answer a stock request, whose `image` is an id or a path. Only Python callers may send paths."""
        params = dict(request)
        params |= params.pop("params", None) or {}
        image, output = params.pop("image", None), params.pop("output_dir", None)
        if not isinstance(image, str | Path) or not image:
            raise Refusal("`image` must be a case's id, or the path of a file or a folder.")
        source = self._source_named(image)
        # Stock requests use this key both for a mask's file and for the name of a class.
        label = Path(params.pop("label")) if split_name(str(params.get("label")))[1] else None
        output = Path(output or tempfile.mkdtemp(dir=self._workspace.scratch))
        output.mkdir(parents=True, exist_ok=True)
        with self._drafter.interactive(), self._workspace.temporary_folder() as masks:
            return self.run(InferenceInput("" if source else str(image), params, output, masks, source, label))

    @abstractmethod
    def run(self, given: InferenceInput) -> Answer: ...

    def _source_named(self, image: str | Path) -> Path | None:
        """The path that `image` names. None for a case's id, even if a file in the working folder is called so."""
        with suppress(Refusal):
            if isinstance(image, str) and self._workspace.studies.catalog.view(image):
                return None
        return Path(image).absolute() if Path(image).exists() else None

    def _find_scan(self, given: InferenceInput, series: str) -> tuple[View, Grid | None]:
        """The scan to segment and, if an upload is a copy of a stored scan, the grid that it was sent on."""
        studies, task = self._workspace.studies, self._task
        if not given.source:
            if series.strip():
                studies.choose_series(given.image, series)
            return studies.view(given.image), None
        assignment = inputs.assignment_for(task)
        order = inputs.stated_order(given.params.get("sequences"), assignment.spellings)
        if given.source.is_file() and split_name(given.source.name)[1]:
            return inputs.view_of_file(given.source, order, assignment), None
        catalog = inputs.catalog_of(given.source, order, series, assignment=assignment)
        return inputs.view_of_upload(studies, task, inputs.only_case(catalog, task), given.image)

    def _resolve(self, given: InferenceInput) -> InferenceRequest:
        workspace, params = self._workspace, given.params
        options = self.OPTIONS.parse(params)
        view, grid = self._find_scan(given, options.series)
        stored = bool(grid or not given.source)
        masks = workspace.mask_cache if stored else MaskCache(given.masks)
        viewer = ViewerState(masks, view.case, annotator_of({"client_id": params.get("client_id")}))
        if sequence := chosen_sequence(options.sequence):
            view, grid = View(view.case, sequence), None
        path = given.output / (secrets.token_hex(8) + options.extension(view, is_named=given.is_named))
        notes = notes_on_unknown(
            params, [*self.OPTIONS.model_fields, "sequences", *self.config()], workspace.tasks.all()
        )
        return InferenceRequest(options, view, grid or view.grid, stored, viewer, path, notes)

    def _draft(
        self, asked: InferenceRequest, version: Version | None = None, *, evidence: bool = False
    ) -> Segmentation:
        version, device = (
            version or self._workspace.versions.get(self._task, asked.options.version),
            asked.options.device,
        )
        draft = self._drafter.draft(self._task, asked.view, version, device, stored=asked.stored, evidence=evidence)
        # A mask that no viewer will get must not be noted as shown, in place of the annotator's work.
        require_caller()
        return replace(draft, notes=[*draft.notes, *asked.notes])

    def _note_sent(self, asked: InferenceRequest, draft: Segmentation) -> None:
        self._workspace.labels.note_draft(asked.view.case, draft.label)
        if asked.stored:
            # Spares the submission reading the scan again.
            self._workspace.labels.scan_digest(asked.view.case, *draft.label.notes["scan"])
        asked.viewer.show(draft.label.volume, draft.label.sequence, draft.label.notes)


class Segmenter(DraftingTask):
    OPTIONS = SegmentOptions

    def __init__(self, workspace: Workspace, drafter: Drafter, task: Task, scorer: BackgroundScorer) -> None:
        super().__init__(workspace, drafter, task)
        self._scorer = scorer

    def config(self) -> dict[str, Any]:
        return {"version": self._workspace.versions.choices(self._task), "device": device_names(), "series": ""}

    def run(self, given: InferenceInput) -> Answer:
        options = SegmentOptions.parse(given.params)
        tag = options.draft_tag() if options.save_label else None
        if tag and given.source:
            raise Refusal("save_label needs a stored case. Upload the scan to /datastore/image first.")
        asked = self._resolve(given)
        # The version is fixed first: the mask and the recipe must be of one, even if another is served meanwhile.
        version = self._workspace.versions.get(self._task, options.version)
        result = self._draft(asked, version, evidence=options.probabilities)
        summary = result.summary() | {"sequence": asked.view.sequence}
        write: Callable[[], object] = partial(asked.write_mask, result)
        if options.probabilities:
            write = partial(write_probabilities, asked.path, result.on(asked.grid), version.card.recipe)
            summary["channels"] = assessed_regions(result)
        both(partial(self._note_sent, asked, result), write)
        if result.evidence:
            self._scorer.note_ready(asked.view)
        else:
            # The draft was waiting, and clicks may follow.
            self._scorer.make_ready(asked.view)
        if tag:
            store_draft(self._workspace, asked.view.case, result, tag)
        return str(asked.path), summary

    def _case_ids(self, images: str | list[str]) -> list[str]:
        """The ids that are listed, or those of the task's cases that are `all`, `labeled` or `unlabeled`."""
        if not isinstance(images, str):
            return list(images)
        if images not in ("all", "labeled", "unlabeled"):
            raise Refusal("`images` must be all, labeled, unlabeled or a list of case ids.")
        cases = {case.id: case for case in self._workspace.studies.catalog.cases.values() if case.task is self._task}
        labelled = self._workspace.labels.finished(cases)
        return [case_id for case_id in cases if images == "all" or (case_id in labelled) == (images == "labeled")]

    def batch_job(self, images: str | list[str], params: dict[str, Any]) -> Job:
        """A job that stores a draft for each chosen case. One that fails is named, and the rest go on."""
        workspace, task = self._workspace, self._task
        options = BatchOptions.parse(params)
        if options.series.strip():
            raise Refusal("`series` chooses within one study, so a batch cannot take it.")
        tag, version = options.draft_tag(), workspace.versions.get(task, options.version)
        require_room_for(options.processes, options.device)
        notes = notes_on_unknown(params, BatchOptions.model_fields, workspace.tasks.all())
        ids = self._case_ids(images)[: options.max_batch_size or None]

        def in_processes(job: Job) -> Iterator[tuple[str, str | None]]:
            order: dict[str, Any] = {"cases": ids, "version": version.id, "device": options.device, "tag": tag}
            with worker.running(workspace, task, job.stopping, processes=options.processes, **order) as drafting:
                yield from drafting.progress()
            if (status := drafting.process.returncode) and not job.stopping.is_set():
                crash = "A process hung." if drafting.hung else f"A process crashed with exit status {status}."
                raise Refusal(f"{drafting.failure or crash} The finished drafts are kept.")

        def work(job: Job) -> dict[str, Any]:
            done, skipped = [], {}
            here = draft_cases(workspace, task, ids, version, options.device, tag)
            for count, (case_id, refusal) in enumerate(in_processes(job) if options.processes > 1 else here, 1):
                if refusal:
                    skipped[case_id] = refusal
                else:
                    done.append(case_id)
                job.say(f"{count} of {len(ids)}: {case_id}. {refusal or 'Drafted.'}")
                if job.stopping.is_set():
                    break
            return {"model_version": version.id, "segmented": done, "skipped": skipped, "notes": notes}

        return Job({"model": task.name, "images": images}, work)
