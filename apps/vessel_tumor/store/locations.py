"""Where studies come from, and where their workspace lies unless the admin moves it."""

import hashlib
import logging
import os
import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.store.cases.listing import WORKSPACE_NAME
from vessel_tumor.store.database import INDEX
from vessel_tumor.store.mounts import network_type

logger = logging.getLogger(__name__)
# A folder, a zip of DICOM, or a DICOMweb archive's address.
Location = Path | str
NETWORK_RISK = "where its locks may not hold, and two machines that use it can damage it"


def location_of(text: str) -> Location:
    return text.strip().rstrip("/") if text.lower().startswith(("http://", "https://")) else Path(text)


def require_usable(studies: Location) -> None:
    if isinstance(studies, str):
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", studies, re.IGNORECASE):
            raise Refusal(
                "An archive's address has a host and a path, and no more. "
                "Its login goes in MONAI_LABEL_DICOMWEB_USERNAME and MONAI_LABEL_DICOMWEB_PASSWORD, "
                "or MONAI_LABEL_DICOMWEB_TOKEN."
            )
    elif not studies.exists():
        raise NotFound(f"The studies folder {studies} does not exist.")
    elif not studies.is_dir() and studies.suffix.lower() != ".zip":
        raise Refusal(f"The studies must be a folder, a zip of DICOM or a DICOMweb address, and {studies} is a file.")


def require_existing(path: Path) -> None:
    """Refuse scans that are not there. An address is not repeated, since it may hold a login."""
    if path.exists():
        return
    if str(path).lower().startswith(("http:", "https:")):
        raise Refusal(
            "This takes a file or a folder, not an archive's address. "
            "`vessel-tumor segment` and the web page work on an archive."
        )
    raise NotFound(f"{path} does not exist.")


def default_workspace(studies: Location) -> Path:
    if isinstance(studies, Path):
        # A zip that is being restored is not there yet.
        zipped = studies.is_file() or (studies.suffix.lower() == ".zip" and not studies.exists())
        return studies.with_name(studies.name + WORKSPACE_NAME) if zipped else studies / WORKSPACE_NAME
    from platformdirs import user_data_path

    address = urlsplit(studies)
    # Turning on TLS does not make it another archive.
    place = address.netloc.lower() + address.path
    host = re.sub(r"[^\w.-]", "_", address.netloc.lower())
    return user_data_path("vessel-tumor") / "archives" / f"{host}-{hashlib.sha256(place.encode()).hexdigest()[:8]}"


def writable_root(studies: Path, workspace: Path) -> Path:
    """Return where labels and uploads go: the studies or, if those are read-only or ever were, the workspace."""
    apart = workspace / "studies"
    places = [place for place in (studies, studies / "labels") if place.exists()]
    return studies if not apart.exists() and all(os.access(place, os.W_OK) for place in places) else apart


def require_safe_place(studies: Location, folder: Path | None, *, creating: bool = True) -> None:
    """Refuse a workspace on a network file system unless the admin named it as `folder`.

    Also refuse to begin a second one in place of moving it. A caller that is not `creating` one needs none.
    """
    usual = default_workspace(studies.resolve() if isinstance(studies, Path) else studies)
    if kind := network_type(usual):
        in_use = (usual / INDEX).exists()
        keep = f"give --workspace {shlex.quote(str(usual))}"
        launcher = "The launcher takes it as --conf workspace FOLDER."
        if in_use and not (folder and (folder / INDEX).exists()):
            raise Conflict(
                f"The workspace {usual} lies on a network file system ({kind}), {NETWORK_RISK}. "
                "Stop the server, move that folder to a local disk, and give its new path as --workspace. "
                f"Or, if only this machine ever opens it, {keep}. {launcher}"
            )
        if creating and not folder:
            raise Refusal(
                f"The workspace would lie on a network file system ({kind}), {NETWORK_RISK}. "
                "Give every command a folder on a local disk as --workspace. "
                f"Or, if only this machine will ever open it, {keep}. {launcher}"
            )
    if folder and (kind := network_type(folder)):
        logger.warning("The workspace lies on a network file system (%s). Open it from this machine only.", kind)
