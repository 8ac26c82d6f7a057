"""Files and parameters as clients send them, and sessions, which hold an upload between requests."""

import json
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

from fastapi import UploadFile

from vessel_tumor.errors import NotFound, Refusal, TooLarge
from vessel_tumor.imaging.formats import require_extension
from vessel_tumor.store.files import remove_idle, safe_name

MOST_FILES = 16
DEEPEST_JSON = 32
# DICOM, and a dataset.json or a sidecar.
OTHER_EXTENSIONS = (".dcm", ".zip", ".json")
SESSION_IDLE_SECONDS = 3600


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}", parse_constant=lambda _: None)
        # Stored and sent back later, so it must survive the way out as well.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The parameters are not valid JSON: {error}") from None
    if not isinstance(value, dict | None):
        raise Refusal("The parameters must be a JSON object.")
    _require_shallow(value)
    return value or {}


def _require_shallow(value: Any) -> None:
    """An answer cannot be nested as deeply as a request can, and stored parameters become part of later answers."""
    level = [value]
    for _ in range(DEEPEST_JSON + 1):
        holders = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not holders:
            return
        level = [inner for holder in holders for inner in holder]
    raise Refusal(f"The parameters are nested more than {DEEPEST_JSON} deep.")


def file_name(upload: UploadFile) -> str:
    # The stock client sends the file's whole path.
    return re.split(r"[/\\]", upload.filename or "")[-1]


def receive(upload: UploadFile, folder: Path) -> Path:
    name = safe_name(file_name(upload))
    if not name.lower().endswith(OTHER_EXTENSIONS):
        require_extension(name)
    path = folder / name
    if path.exists():
        raise Refusal(f"Two files are named {name!r}.")
    with path.open("wb") as file:
        shutil.copyfileobj(upload.file, file)
    return path


def receive_all(uploads: list[UploadFile], folder: Path) -> None:
    if len(uploads) > MOST_FILES:
        raise TooLarge(f"A request may carry at most {MOST_FILES} files. Send DICOM as one zip.")
    for upload in uploads:
        receive(upload, folder)


class Sessions:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def create(self, uploads: list[UploadFile]) -> str:
        self.expire()
        session_id = secrets.token_hex(16)
        folder = self._folder / session_id
        folder.mkdir(parents=True)
        try:
            receive_all(uploads, folder)
        except BaseException:
            shutil.rmtree(folder)
            raise
        return session_id

    def folder(self, session_id: str) -> Path:
        self.expire()
        folder = self._folder / session_id
        if not re.fullmatch(r"[0-9a-f]{32}", session_id) or not folder.is_dir():
            raise NotFound("The session is unknown, or has expired after an idle hour. Load the volume again.")
        folder.touch()
        return folder

    def remove(self, session_id: str) -> None:
        shutil.rmtree(self.folder(session_id))

    def expire(self) -> None:
        remove_idle(self._folder, SESSION_IDLE_SECONDS)
