"""Folders that go after an idle hour: Slicer's sessions, and the web page's uploads and results."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vessel_tumor.errors import Conflict, NotFound
from vessel_tumor.store.files import remove_idle
from vessel_tumor.store.labels.mask_cache import folder_name

IDLE_SECONDS = 3600


class OwnedFolders:
    """A folder of expiring folders.

    Each is named <case>-<owner>-<random>, with digests for the first two. A deletion finds them by that.
    """

    def __init__(self, folder: Path, kind: str, *, most_each: int | None = None) -> None:
        self._folder, self._kind, self._most_each = folder, kind, most_each

    @contextmanager
    def new(self, owner: str, case_id: str = "") -> Iterator[Path]:
        """Make a folder to fill, which goes if that fails. Past the limit, the owner's least recently used goes."""
        if self._most_each:
            with suppress(FileNotFoundError):
                own = sorted(self._folder.glob(f"*-{folder_name(owner)}-*"), key=lambda path: -path.stat().st_mtime)
                for path in own[self._most_each - 1 :]:
                    shutil.rmtree(path, ignore_errors=True)
        folder = self._folder / f"{folder_name(case_id)}-{folder_name(owner)}-{secrets.token_hex(16)}"
        folder.mkdir(0o700, parents=True)
        try:
            yield folder
        except BaseException as error:
            if isinstance(error, Exception) and not folder.exists():
                raise Conflict(
                    f"The {self._kind} was removed while it was made, as when any patient is deleted. Try again."
                ) from None
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def open(self, owner: str, name: str) -> Path:
        """Return the owner's folder of this name, and restart its hour. Another account's is not found."""
        folder = self._folder / name
        if not re.fullmatch(f"[0-9a-f]{{32}}-{folder_name(owner)}-[0-9a-f]{{32}}", name) or not folder.is_dir():
            raise NotFound(f"The {self._kind} has expired, or is not yours. Open the case or choose the files again.")
        os.utime(folder)
        return folder

    def owned(self, owner: str, case_id: str = "") -> list[Path]:
        """List the owner's folders that are filed under a case, or under none."""
        return [*self._folder.glob(f"{folder_name(case_id)}-{folder_name(owner)}-*")]

    def expire(self) -> None:
        remove_idle(self._folder, IDLE_SECONDS)
