"""What the clients sent and what the server acknowledged, to compare with what it holds."""

import hashlib
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import requests

from proofs.members import Member, nifti_bytes, voxels_in
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.tasks import Task

MARK_BITS = 16
NOTE = "note "
Info = dict[str, Any]


@dataclass
class Submission:
    case: str
    annotator: str
    digest: str
    began: float
    ended: float = math.inf
    acknowledged: bool = False


def _digest(voxels: np.ndarray) -> str:
    return hashlib.sha256(voxels.astype(np.uint8).tobytes("F")).hexdigest()


@lru_cache(maxsize=1000)
def _digest_of_file(content: bytes) -> str:
    return _digest(voxels_in(content))


class Ledger:
    """Each label is sent with a number, its mark, both in its metadata and written into a row of its voxels."""

    def __init__(self, task: Task, reader: Member) -> None:
        self._task, self._reader, self._marks = task, reader, itertools.count(1)
        self.submissions: dict[int, Submission] = {}
        # The acknowledged notes of reviewers, each with its case.
        self.notes: dict[str, str] = {}

    def submit(self, annotator: Member, case: str, label: Volume) -> requests.Response:
        mark, voxels = next(self._marks), label.voxels.copy("F")
        voxels[:MARK_BITS, 1, 1] = mark >> np.arange(MARK_BITS) & 1
        content = nifti_bytes(Volume(voxels, label.grid))
        sent = self.submissions[mark] = Submission(case, annotator.name, _digest(voxels), time.monotonic())
        try:
            response = annotator.submit(self._task, case, content, mark=mark)
        finally:
            sent.ended = time.monotonic()
        sent.acknowledged = response.ok
        return response

    def review(self, reviewer: Member, case: str, approving: int | None = None) -> requests.Response:
        """A note under a key of its own, so that no other can rightly replace it. It may approve a mark."""
        note = f"{NOTE}{next(self._marks)}"
        verdict = {"segmentationMeta": {"status": "approved", "comment": approving}} if approving else {}
        if (response := reviewer.review(case, {note: True} | verdict)).ok:
            self.notes[note] = case
        return response

    def stored(self, case: str, tag: str = "final") -> Info:
        response = self._reader.request("GET", "/datastore/label/info", params={"label": case, "tag": tag})
        if response.status_code == 404:
            return {"history": []}
        response.raise_for_status()
        return response.json()

    def faults(self) -> Iterator[tuple[str, str]]:
        """Each is `lost` or `mixed`, with a description."""
        listed = self._reader.get("/datastore/", output="all").json()["objects"]
        for case in sorted({one.case for one in self.submissions.values()}):
            infos = {tag: label["info"] for tag, label in listed[case]["labels"].items()}
            history = self.stored(case)["history"]
            yield from (("mixed", f"{case}: {fault}") for fault in self._mixed(case, infos, history))
            yield from (("lost", f"{case}: {fault}") for fault in self._lost(case, infos, history))

    def _mixed(self, case: str, infos: dict[str, Info], history: list[Info]) -> Iterator[str]:
        files = [(f"history entry {index}", one, Path(one["file"]).read_bytes()) for index, one in enumerate(history)]
        for tag, info in infos.items():
            stored = self._reader.server.studies / "labels" / tag / f"{case}.nii.gz"
            if tag == "final":
                files.append((tag, info, self._reader.get("/datastore/label", label=case).content))
            # A label that came with the scans has no mark when it is set aside.
            elif "mark" in info or info.get("annotator"):
                files.append((tag, info, stored.read_bytes()))
        for place, info, content in files:
            sent = self.submissions.get(info.get("mark"))
            if not sent or (sent.case, sent.annotator) != (case, info.get("annotator")):
                yield f"{place} has metadata that nobody sent"
            elif sent.digest != _digest_of_file(content):
                yield f"{place} has the metadata of label {info['mark']}, but other voxels"
            elif (approved := info.get("segmentationMeta", {}).get("comment", info["mark"])) != info["mark"]:
                yield f"{place} is label {info['mark']}, with the verdict on {approved}"

    def _lost(self, case: str, infos: dict[str, Info], history: list[Info]) -> Iterator[str]:
        acknowledged = {mark: one for mark, one in self.submissions.items() if one.case == case and one.acknowledged}
        marks, final = [entry.get("mark") for entry in history], infos.get("final", {}).get("mark")
        for mark in acknowledged.keys() - marks:
            yield f"label {mark} is not in the history"
        if marks and marks[-1] != final:
            yield f"the history ends with label {marks[-1]}, but {final} is final"
        since = self.submissions[final].ended if final in self.submissions else -math.inf
        if later := [mark for mark, one in acknowledged.items() if one.began > since]:
            yield f"label {final} is final, though {later} came later"
        kept = {info.get("mark") for info in infos.values()}
        for earlier, following in itertools.pairwise(history):
            if earlier.get("annotator") != following.get("annotator") and earlier.get("mark") not in kept:
                yield f"label {earlier.get('mark')} was replaced by another person's, and not set aside"
        for note, owner in self.notes.items():
            if owner == case and not any(note in info for info in infos.values()):
                yield f"the reviewer's {note} is gone"
