"""Suggested slices, clicks and scribbles as MONAI Label infer tasks. Each works from the case's draft."""

from collections.abc import Mapping
from typing import Any

from monailabel.interfaces.tasks.infer_v2 import InferType
from pydantic import Field

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.checked import MARKS, TO_CHECK, framed
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.server.inference import Asked, DraftingTask, ResultOptions
from vessel_tumor.tasks import Task
from vessel_tumor.workflows.interaction import Desk, clicked, scribbled, suggested
from vessel_tumor.workflows.options import Options

Answer = tuple[str, dict[str, Any]]


class SliceOptions(Options):
    slices: int = Field(default=5, ge=1, le=100)
    frames: bool = True


class _AtTheDesk(DraftingTask):
    def config(self) -> dict[str, Any]:
        return {"version": self._workspace.versions.choices(self._task)}

    def _desk(self, request: dict[str, Any]) -> tuple[Desk, Asked]:
        if ResultOptions.parse(request["params"]).save_label:
            raise Refusal(f"save_label stores plain drafts. Use the model {self._task.name}, or submit the label.")
        asked = self._asked(request)
        if asked.path.suffix == ".dcm":
            raise Refusal(f"Only the model {self._task.name} gives a DICOM SEG.")
        draft = self._draft(asked, evidence=True)
        return Desk(self._workspace, asked.stored, asked.annotator, draft, asked.grid), asked

    def _written(self, asked: Asked, volume: Volume, names: Mapping[str, int], version: str) -> str:
        typed = Volume(volume.voxels.astype(asked.options.result_dtype, copy=False), volume.grid)
        write_volume(
            asked.path, typed, {"labels": dict(names), "model_version": version}, compress=asked.options.result_compress
        )
        return str(asked.path)


class SliceSuggester(_AtTheDesk):
    SUFFIX, TYPE = "_slices", InferType.SEGMENTATION
    PURPOSE = "A draft, with a frame round the few slices most worth correcting"

    @staticmethod
    def labels_of(task: Task) -> dict[str, int]:
        # The checked marks are listed so that Slicer clears them: they were made on another draft.
        return task.names | {name: value for value, name in enumerate(MARKS, len(task.names) + 1)}

    def config(self) -> dict[str, Any]:
        return super().config() | {"slices": SliceOptions().slices}

    def __call__(self, request: dict[str, Any]) -> Answer:
        options = SliceOptions.parse(request["params"])
        desk, asked = self._desk(request)
        mask, slices, checked = suggested(desk, options.slices)
        self._note_sent(asked, desk.draft)
        desk.note_shown(mask)
        result = desk.showing(mask)
        summary = result.summary() | {
            "sequence": asked.view.sequence,
            "suggested_slices": slices,
            "checked_before": checked,
        }
        if not options.frames:
            return asked.written(result), summary
        volume = Volume(framed(mask, slices, self.labels[TO_CHECK]), asked.grid)
        return self._written(asked, volume, self.labels, result.model_version), summary | {"label_names": self.labels}


class Clicker(_AtTheDesk):
    SUFFIX, TYPE = "_clicks", InferType.DEEPEDIT
    PURPOSE = "Click on a label to add a missed part, or on background to remove a false one"

    def __call__(self, request: dict[str, Any]) -> Answer:
        desk, asked = self._desk(request)
        result = desk.showing(clicked(desk, request["params"], request.get("label")))
        return asked.written(result), result.summary() | {"sequence": asked.view.sequence}


class Scribbler(_AtTheDesk):
    SUFFIX, TYPE = "_scribbles", InferType.SCRIBBLES
    PURPOSE = "Scribble on a missed or a false part of the chosen segment"

    def __call__(self, request: dict[str, Any]) -> Answer:
        desk, asked = self._desk(request)
        found = scribbled(desk, request["params"], request.get("label"))
        names, version = {request["params"]["selected_label_name"]: 1}, desk.draft.model_version
        return self._written(asked, Volume(found, asked.grid), names, version), {
            "label_names": names,
            "model_version": version,
        }
