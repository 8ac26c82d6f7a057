"""Where studies come from, and where their workspace lies unless the admin moves it."""

import hashlib
import re
from pathlib import Path
from urllib.parse import urlsplit

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.workspace.listing import WORKSPACE_NAME

# A folder, a zip of DICOM, or a DICOMweb archive's address.
Location = Path | str


def location_of(text: str) -> Location:
    return text.strip().rstrip("/") if text.lower().startswith(("http://", "https://")) else Path(text)


def require_usable(studies: Location) -> None:
    if isinstance(studies, str):
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", studies, re.IGNORECASE):
            raise Refusal(
                "An archive's address has a host and a path, and no more. "
                "Its login goes in MONAI_LABEL_DICOMWEB_USERNAME and MONAI_LABEL_DICOMWEB_PASSWORD."
            )
    elif not studies.exists():
        raise NotFound(f"The studies folder {studies} does not exist.")
    elif not studies.is_dir() and studies.suffix.lower() != ".zip":
        raise Refusal(f"The studies must be a folder, a zip of DICOM or a DICOMweb address, and {studies} is a file.")


def default_workspace(studies: Location) -> Path:
    if isinstance(studies, Path):
        return studies.with_name(studies.name + WORKSPACE_NAME) if studies.is_file() else studies / WORKSPACE_NAME
    from platformdirs import user_data_path

    address = urlsplit(studies)
    # Turning on TLS does not make it another archive.
    place = address.netloc.lower() + address.path
    host = re.sub(r"[^\w.-]", "_", address.netloc.lower())
    return user_data_path("vessel-tumor") / "archives" / f"{host}-{hashlib.sha256(place.encode()).hexdigest()[:8]}"
