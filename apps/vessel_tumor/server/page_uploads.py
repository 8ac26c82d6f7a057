"""Files that are dropped on the web page. A DICOM folder holds thousands, so they come in batches."""

import logging
import re
import shutil
import threading
import time
from pathlib import Path

from fastapi import UploadFile

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.store.cases.listing import list_files
from vessel_tumor.store.files import safe_name
from vessel_tumor.store.workspace import Workspace

logger = logging.getLogger(__name__)
MOST_FILES, MOST_BYTES, DEEPEST = 20_000, 4 << 30, 12
SECONDS_BETWEEN_SWEEPS = 60


def scans_in(upload: Path) -> Path:
    """A case whose files name no patient is called after their folder, and two must not look alike."""
    return upload / f"upload-{upload.name[-6:]}"


def receive_batch(files: list[UploadFile], upload: Path) -> None:
    """Each file's name is its path within what was dropped. Hidden ones, such as .DS_Store, are passed over."""
    sizes = [*(stamp[0] for stamp in list_files(scans_in(upload)).values()), *(file.size or 0 for file in files)]
    if len(sizes) > MOST_FILES or sum(sizes) > MOST_BYTES:
        raise TooLarge(f"An upload may hold {MOST_FILES:,} files and {MOST_BYTES >> 30} GiB. Choose one study's files.")
    for file in files:
        parts = re.split(r"[/\\]", file.filename or "")
        if len(parts) > DEEPEST:
            raise Refusal(f"A file lies more than {DEEPEST} folders deep. Choose the study's own folder.")
        if any(re.fullmatch(r"\.[^.].*", part) for part in parts):
            continue
        path = scans_in(upload).joinpath(*map(safe_name, parts))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as target:
                shutil.copyfileobj(file.file, target)
        except (FileExistsError, NotADirectoryError):
            raise Refusal(f"Two files are named {file.filename!r}. Choose the folder that holds both.") from None


def expire_regularly(workspace: Workspace) -> None:
    """Patients' scans go on time even if nobody comes back to the page."""

    def sweep() -> None:
        while True:
            try:
                workspace.dropped.expire()
                workspace.results.expire()
            except OSError as error:
                logger.warning("The web page's old files could not be removed: %s", error.strerror)
            time.sleep(SECONDS_BETWEEN_SWEEPS)

    threading.Thread(target=sweep, daemon=True).start()
