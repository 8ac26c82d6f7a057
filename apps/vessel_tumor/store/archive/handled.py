"""What automatic sending has dealt with: the studies from before it was turned on, and the cases that it has sent."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from vessel_tumor.store.files import replacing
from vessel_tumor.store.stored_files import StoredFiles

NAME = "auto-send.txt"


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]


class Handled:
    """A set of names. Only their digests are stored, so a deleted patient leaves no UID behind."""

    FILES = StoredFiles(NAME, backup=True)

    def __init__(self, workspace: Path) -> None:
        self._path = workspace / NAME
        self._digests = {*self._path.read_text(errors="replace").split()} if self._path.exists() else set()

    def __contains__(self, name: str) -> bool:
        return _digest(name) in self._digests

    def add(self, names: Iterable[str]) -> None:
        """Store all of the names or, if that fails, none."""
        digests = self._digests | {*map(_digest, names)}
        with replacing(self._path) as partial:
            partial.write_text("\n".join(digests))
        self._digests = digests

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self._digests = set()
