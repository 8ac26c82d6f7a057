"""The labelling loop: the next case, its draft, clicks, checked slices, and the submission."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from VesselTumorLib.connection import Connection, Problem
from VesselTumorLib.scene import CaseScene


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def take_case(connection: Connection, case: str = "", *, skip: bool = False) -> OpenCase:
    """Open the next case, or the one with this id, with its draft under whatever people have labelled."""
    options = connection.signed({"case": case.strip(), "skip": skip, "right_handed": True})
    sample = connection.ask("POST", "/activelearning/auto", json=options).json()
    if "id" not in sample:
        raise Problem(sample["reason"])
    return OpenCase(connection, sample)


def training_verdicts(connection: Connection) -> list[str]:
    """Return a line on each task's latest run: how far it is, or whether its version is served and why."""
    runs = connection.ask("GET", "/info/").json()["train_stats"]
    lines = []
    for task, run in runs.items():
        progress = f" ({run['progress']:.0%})" if run.get("status") == "RUNNING" else ""
        lines.append(f"{task}: {run.get('message', 'Not trained here yet.')}{progress}")
    return lines


class OpenCase:
    def __init__(self, connection: Connection, sample: dict[str, Any]) -> None:
        self.connection, self._image, self._task = connection, sample["id"], sample["task"]
        self.id = self._image.removesuffix("@right-handed").removesuffix(f"@{sample['sequence']}")
        self.messages: list[str] = [sample["reason"]]
        self.suggested: list[int] = []
        # Those checked since the last submission.
        self.checked: set[int] = set()
        self.scene = self._load_sequences(sample)
        try:
            self._load_draft()
        except Problem as problem:
            self.messages.append(f"There is no draft. {problem}")
            self._load_stored_label()
        self.scene.add_segments(sample["label_names"])
        self._saved = self._state()

    def _load_sequences(self, sample: dict[str, Any]) -> CaseScene:
        images = {sample["sequence"]: self._image}
        images.update({name: f"{self.id}@{name}" for name in sample["sequences"] if name not in images})
        with _temporary_folder() as folder:
            files = {}
            for number, (sequence, image) in enumerate(images.items()):
                answer = self.connection.ask("GET", "/datastore/image", params={"image": image})
                files[sequence] = folder / f"{number}{_extension_of(answer.headers['Content-Disposition'])}"
                files[sequence].write_bytes(answer.content)
            return CaseScene(self.id, files)

    def _load_stored_label(self) -> None:
        for tag in ("final", "partial"):
            with suppress(Problem):
                query = {"label": self._image, "tag": tag, "extension": ".seg.nrrd"}
                self._show(self.connection.ask("GET", "/datastore/label", params=query).content)
                self.messages.append(f"This is the case's {tag} label.")
                return

    def _load_draft(self) -> None:
        mask, result = self.connection.infer(f"{self._task}_slices", self._image, {"frames": False}, None)
        self._show(mask)
        self.suggested = result["suggested_slices"]
        self.messages += [notice["text"] for notice in result["notices"]] + result["notes"]

    def _show(self, mask: bytes) -> None:
        with _temporary_folder() as folder:
            (file := folder / "label.seg.nrrd").write_bytes(mask)
            self.scene.show(file)

    def _replace_label(self, mask: bytes) -> None:
        """Show another label. A checked slice that it changes has to be checked again."""
        before = self.scene.voxels()
        self._show(mask)
        after = self.scene.voxels()
        if changed := {index for index in self.checked if not np.array_equal(before[index], after[index])}:
            self.checked -= changed
            self.messages.append(f"Check these slices again, which have changed: {_listed(changed)}.")

    def _state(self) -> tuple[list[str], bytes]:
        return self.scene.names(), hashlib.sha256(self.scene.voxels().tobytes()).digest()

    def has_unsaved_work(self) -> bool:
        return self.scene.is_open and (bool(self.checked) or self.scene.has_overlaps() or self._state() != self._saved)

    @contextmanager
    def _label_file(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield the label as a file, and the options that name its values."""
        with _temporary_folder() as folder:
            file = folder / "label.nrrd"
            yield file, {"label_info": self.scene.save(file)}

    def click(self, position: Iterable[float], segment: str | None) -> None:
        """Add the part at a position in RAS to a segment or, with None, remove it. Brush work stays."""
        voxel = self.scene.voxel_at(position)
        click = {"foreground": [voxel], "label": segment} if segment else {"background": [voxel]}
        with self._label_file() as (file, names):
            mask, _ = self.connection.infer(f"{self._task}_clicks", self._image, {**names, **click}, file)
        self._replace_label(mask)

    def import_label(self, file: Path) -> None:
        """Replace the label with a file's. The server reads it by name and in world space, or says why it cannot."""
        if not file.is_file():
            raise Problem("Choose a label file first.")
        self._replace_label(
            self.connection.send_form("POST", "/datastore/label/convert", self._image, {}, file).content
        )

    def show_next_slice(self) -> None:
        """Go on to the next suggested slice that is not checked."""
        left = [index for index in self.suggested if index not in self.checked]
        if not left:
            self.messages.append("No suggested slice is left. Submit the checked slices.")
            return
        shown = self.scene.shown_slice()
        self.scene.show_slice(next((index for index in left if index > shown), left[0]))

    def toggle_shown_slice(self) -> None:
        """Mark the slice on show as checked and go on, or take that mark back."""
        index = self.scene.shown_slice()
        if not 0 <= index < self.scene.reference.GetImageData().GetDimensions()[2]:
            raise Problem("The view lies outside the scan.")
        self.checked ^= {index}
        if index in self.checked:
            self.show_next_slice()

    def submit_whole(self) -> None:
        self._submit({})
        self.suggested = []

    def submit_checked(self) -> None:
        """Store the checked slices, and have others suggested."""
        if not self.checked:
            raise Problem("No slice is marked as checked.")
        self._submit({"checked_slices": sorted(self.checked)})
        if self.suggested:
            options = {"frames": False, "shown": False}
            result = self.connection.infer(f"{self._task}_slices", self._image, options, None)[1]
            self.suggested = result["suggested_slices"]

    def _submit(self, options: dict[str, Any]) -> None:
        with self._label_file() as (file, names):
            answer = self.connection.send_form(
                "PUT", "/datastore/label", self._image, {**names, **options}, file
            ).json()
        self.messages.append(f"Stored as {answer['tag']}. {answer.get('note', '')}".strip())
        self.checked, self._saved = set(), self._state()

    def describe_slices(self) -> str:
        return f"Suggested: {_listed(self.suggested)}. Checked: {_listed(self.checked)}."


def _listed(slices: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(slices))) or "none"


def _extension_of(content_disposition: str) -> str:
    """Return a scan's extension. The rest of its name is left out, since Slicer may not open any path."""
    name = content_disposition.rstrip('"')
    return next(extension for extension in (".nii.gz", ".nii", ".nrrd", ".mha") if name.endswith(extension))
