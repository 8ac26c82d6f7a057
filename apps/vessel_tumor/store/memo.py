"""Answers that take a file's voxels to work out, kept for every process. They can always be worked out again."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from vessel_tumor.store.files import unless_disk_is_full

Answer = TypeVar("Answer")


class Memo:
    """Answers by question. A question must hold all that its answer depends on. Only its digest is stored."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[str, Any] = {}

    def answer(self, question: object, work_out: Callable[[], Answer]) -> Answer:
        """Returns the kept answer, or works it out. It must survive being written as JSON."""
        name = hashlib.sha256(repr(question).encode()).hexdigest()[:32]
        if name not in self._known:
            # A file that was cut short is no JSON.
            with suppress(OSError, ValueError):
                (self._known[name],) = json.loads((self._folder / name).read_bytes())
        if name not in self._known:
            self._known[name] = work_out()
            with unless_disk_is_full():
                self._folder.mkdir(exist_ok=True)
                (self._folder / name).write_text(json.dumps([self._known[name]]), encoding="utf-8")
        answer: Answer = self._known[name]
        return answer
