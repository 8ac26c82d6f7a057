"""What killed processes leave behind, and telling when none of it can be a live one's."""

import fcntl
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vessel_tumor.store.files import UNFINISHED


class OpenLock:
    """Held by everyone who has the workspace open. The system frees it if they die."""

    def __init__(self, lock_file: Path) -> None:
        self._descriptor = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._descriptor)
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Yield whether nobody else has the workspace open. If so, newcomers wait."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = True
        except BlockingIOError:
            alone = False
        try:
            yield alone
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)


def unfinished_files(workspace: Path, studies: Path) -> set[Path]:
    unfinished = f"{UNFINISHED}*"
    among_scans = (*studies.glob(unfinished), *studies.glob(f"labels/*/{unfinished}"))
    return {*workspace.rglob(unfinished), *among_scans}


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
