"""Receiving files and parameters: with a request, for one of Slicer's sessions, or in batches from the web page."""

import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import UploadFile

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.formats import require_extension
from vessel_tumor.store.cases.listing import list_files
from vessel_tumor.store.files import safe_name
from vessel_tumor.store.page_files import OwnedFolders

DEEPEST_JSON = 32
DEEPEST_FOLDER = 12
# DICOM, and a dataset.json or a sidecar.
OTHER_EXTENSIONS = (".dcm", ".zip", ".json")


class Limits(NamedTuple):
    """What one upload may hold, over all the requests that fill it."""

    files: int
    gibibytes: int
    advice: str
    # Whether files keep their folders, and may be of any kind, as in an exported DICOM study.
    is_tree: bool


REQUEST = Limits(16, 2, "Send DICOM as one zip.", is_tree=False)
PAGE = Limits(20_000, 4, "Choose one study's files.", is_tree=True)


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
    """Refuse deep nesting. Stored parameters become part of later answers, which cannot be as deep as a request."""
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
    """Write one file of a request into the folder, and return its path."""
    return receive_files([upload], folder, REQUEST)[0]


def receive_files(uploads: list[UploadFile], folder: Path, limits: Limits) -> list[Path]:
    """Add the files to those in the folder, and return their paths. No file is replaced."""
    sizes = [stamp[0] for stamp in list_files(folder).values()] + [upload.size or 0 for upload in uploads]
    if len(sizes) > limits.files or sum(sizes) > limits.gibibytes << 30:
        raise TooLarge(f"An upload may hold at most {limits.files:,} files and {limits.gibibytes} GiB. {limits.advice}")
    paths = []
    for upload in uploads:
        if not (relative := _path_in_tree(upload) if limits.is_tree else _volume_name(upload)):
            continue
        path = folder / relative
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as target:
                shutil.copyfileobj(upload.file, target)
        except (FileExistsError, NotADirectoryError):
            raise Refusal(f"Two files are named {relative!r}. Send the folder that holds both, or its zip.") from None
        paths.append(path)
    return paths


def _volume_name(upload: UploadFile) -> str:
    name = safe_name(file_name(upload))
    if not name.lower().endswith(OTHER_EXTENSIONS):
        require_extension(name)
    return name


def _path_in_tree(upload: UploadFile) -> str:
    """Return the file's path within the folder that was sent. Empty for a hidden file, such as .DS_Store."""
    parts = re.split(r"[/\\]", upload.filename or "")
    if len(parts) > DEEPEST_FOLDER:
        raise Refusal(f"A file lies more than {DEEPEST_FOLDER} folders deep. Choose the study's own folder.")
    is_hidden = any(re.fullmatch(r"\.[^.].*", part) for part in parts)
    return "" if is_hidden else "/".join(map(safe_name, parts))


class Sessions(OwnedFolders):
    """Uploads that stock clients keep between requests. They have no owner: whoever knows the id may use one."""

    def create(self, uploads: list[UploadFile]) -> str:
        with self.new("") as folder:
            receive_files(uploads, folder, REQUEST)
        return folder.name

    def folder(self, session_id: str) -> Path:
        return self.open("", session_id)
