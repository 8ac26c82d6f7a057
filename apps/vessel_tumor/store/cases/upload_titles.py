"""What each sender last uploaded under a title. Slicer goes on using the title, whatever id the scan was given."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from vessel_tumor.store.files import replacing
from vessel_tumor.store.stored_files import StoredFiles


@dataclass(frozen=True)
class Upload:
    """A stored case, by the digest of its id, or a session that holds a passing scan."""

    case: str = ""
    sequence: str | None = None
    session: str = ""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


class UploadTitles:
    """Keeps only digests, since a title may be a patient's name."""

    FILES = (StoredFiles("upload-titles/*"),)

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, sender: str, title: str) -> Path:
        return self._folder / digest(json.dumps([sender, title]))

    def remember(self, sender: str, title: str, upload: Upload) -> None:
        with replacing(self._path(sender, title)) as path:
            path.write_text(json.dumps(asdict(upload)), encoding="utf-8")

    def forget(self, sender: str, title: str) -> None:
        self._path(sender, title).unlink(missing_ok=True)

    def find(self, sender: str, title: str) -> Upload | None:
        try:
            return Upload(**json.loads(self._path(sender, title).read_bytes()))
        except FileNotFoundError:
            return None
