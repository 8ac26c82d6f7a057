"""Suggested slices, clicks and scribbles as MONAI Label infer tasks. Each works from the case's draft."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from monailabel.interfaces.tasks.infer_v2 import InferType
from pydantic import Field

from vessel_tumor.annotation.interaction import EditingSession, apply_clicks, suggest_slices
from vessel_tumor.annotation.scribbles import apply_scribbles, read_scribbles
from vessel_tumor.annotation.slicer_scribbles import apply_overlapping_scribbles
from vessel_tumor.annotation.viewer_state import Segments
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.checked import TO_CHECK, add_slice_frames, marked_names
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.inference.segment import Segmentation
from vessel_tumor.learning.threads import both
from vessel_tumor.options import Options
from vessel_tumor.server.monailabel.inference import (
    Answer,
    DraftingTask,
    InferenceInput,
    InferenceRequest,
    ResultOptions,
)
from vessel_tumor.tasks import Task


class SliceOptions(Options):
    slices: int = Field(default=5, ge=1, le=100)
    frames: bool = True
    # False if the client takes only the slices, and keeps the mask that it has.
    shown: bool = True


class ScribbleOptions(Options):
    # Whether the client keeps the other segments under the answer, and later sends only one of them for each voxel.
    overlapping: bool = False


class _EditingTask(DraftingTask):
    NEEDS_MODEL = False

    def config(self) -> dict[str, Any]:
        return {"version": self._workspace.versions.choices(self._task)}

    def _open_session(self, given: InferenceInput) -> tuple[EditingSession, InferenceRequest]:
        if ResultOptions.parse(given.params).save_label:
            raise Refusal(f"save_label stores plain drafts. Use the model {self._task.name}, or submit the label.")
        asked = self._resolve(given)
        if asked.path.suffix == ".dcm":
            raise Refusal(f"Only the model {self._task.name} gives a DICOM SEG.")
        if self.NEEDS_MODEL or self.is_valid() or asked.options.version != "served":
            draft = self._draft(asked, evidence=True)
        else:
            draft = self._drafter.empty(self._task, asked.view)
        return EditingSession(self._workspace, asked.viewer, draft, asked.grid, asked.stored), asked

    def _write_voxels(self, asked: InferenceRequest, voxels: np.ndarray, names: Mapping[str, int], version: str) -> str:
        typed = Volume(voxels.astype(asked.options.result_dtype, copy=False), asked.grid)
        write_volume(
            asked.path, typed, {"labels": dict(names), "model_version": version}, compress=asked.options.result_compress
        )
        return str(asked.path)

    def _answer(self, asked: InferenceRequest, result: Segmentation, with_frames: np.ndarray | None) -> Answer:
        summary = result.summary() | {"sequence": asked.view.sequence}
        if with_frames is None:
            return asked.write_mask(result), summary
        names = marked_names(self._task)
        return self._write_voxels(asked, with_frames, names, result.model_version), summary | {"label_names": names}


class SliceSuggester(_EditingTask):
    SUFFIX, TYPE = "_slices", InferType.SEGMENTATION
    PURPOSE = "A draft, with a frame round the few slices most worth correcting"
    NEEDS_MODEL = True

    @staticmethod
    def labels_of(task: Task) -> dict[str, int]:
        return marked_names(task)

    def config(self) -> dict[str, Any]:
        return super().config() | {"slices": SliceOptions().slices}

    def run(self, given: InferenceInput) -> Answer:
        options = SliceOptions.parse(given.params)
        session, asked = self._open_session(given)
        mask, slices, checked = suggest_slices(session, options.slices)
        with_frames = add_slice_frames(mask, slices, self.labels[TO_CHECK]) if options.frames else None
        if options.shown:
            self._note_sent(asked, session.draft)
            asked.viewer.show(Volume(mask if with_frames is None else with_frames, asked.grid), asked.view.sequence)
        path, summary = self._answer(asked, session.showing(mask), with_frames)
        return path, summary | {"suggested_slices": slices, "checked_before": checked}


class Clicker(_EditingTask):
    SUFFIX, TYPE = "_clicks", InferType.DEEPEDIT
    PURPOSE = "Click on a label to add a missed part, or on background to remove a false one"

    def run(self, given: InferenceInput) -> Answer:
        session, asked = self._open_session(given)
        mask, frames = apply_clicks(session, given.params, given.label)
        frame = np.uint8(marked_names(self._task)[TO_CHECK])
        with_frames = np.where(frames & (mask == 0), frame, mask) if frames.any() else None

        def note_segments() -> None:
            if not given.label and len(self._task.labels) > 1:
                asked.viewer.note_segments(Segments(mask, np.zeros_like(mask)), asked.view.sequence, asked.grid)

        # Packing the answer and packing the note of it take a core each.
        _, answer = both(note_segments, partial(self._answer, asked, session.showing(mask), with_frames))
        return answer


class Scribbler(_EditingTask):
    SUFFIX, TYPE = "_scribbles", InferType.SCRIBBLES
    PURPOSE = "Scribble on a missed or a false part of the chosen segment"

    def config(self) -> dict[str, Any]:
        # Slicer sends every option, so it alone gets this unasked.
        return super().config() | ({"overlapping": True} if len(self._task.labels) > 1 else {})

    def run(self, given: InferenceInput) -> Answer:
        overlapping = ScribbleOptions.parse(given.params).overlapping
        session, asked = self._open_session(given)
        scribbles = read_scribbles(session, given.params, given.label)
        found = (apply_overlapping_scribbles if overlapping else apply_scribbles)(session, scribbles)
        names = {given.params["selected_label_name"]: 1}
        version = session.draft.model_version
        path = self._write_voxels(asked, found, names, version)
        return path, {"label_names": names, "model_version": version, "notes": asked.notes}
