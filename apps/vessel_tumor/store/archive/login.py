"""The login that the environment gives for a DICOMweb archive."""

import os
import re
from pathlib import Path

from requests import PreparedRequest
from requests.auth import AuthBase, HTTPBasicAuth

from vessel_tumor.errors import ArchiveFault

TOKEN = "MONAI_LABEL_DICOMWEB_TOKEN"
TOKEN_FILE = "MONAI_LABEL_DICOMWEB_TOKEN_FILE"
# Checked here, because the HTTP library would quote a malformed header in its error.
_BEARER = re.compile(r"\s*(?:Bearer\s+)?(?P<token>[!-~]+)\s*", re.IGNORECASE)


class BearerAuth(AuthBase):
    """Sends the token of the moment. requests drops the header when a redirect leaves the archive's host."""

    def __init__(self) -> None:
        self._last_read = ""

    def __call__(self, request: PreparedRequest) -> PreparedRequest:
        file = os.environ.get(TOKEN_FILE)
        found = _BEARER.fullmatch(self._read(Path(file)) if file else os.environ.get(TOKEN, ""))
        if not found:
            raise ArchiveFault(f"{f'The file in {TOKEN_FILE}' if file else TOKEN} must hold one token and no more.")
        request.headers["Authorization"] = f"Bearer {found['token']}"
        return request

    def _read(self, file: Path) -> str:
        try:
            # A shell empties the file before it writes the next token.
            self._last_read = file.read_text("utf-8-sig", errors="replace").strip() or self._last_read
        except OSError as error:
            raise ArchiveFault(f"The file in {TOKEN_FILE} cannot be read: {error.strerror}.") from None
        return self._last_read


def archive_login() -> AuthBase | None:
    """Returns a bearer token's login if there is a token, or else a password's."""
    if os.environ.get(TOKEN_FILE) or os.environ.get(TOKEN):
        return BearerAuth()
    for prefix in ("MONAI_LABEL_DICOMWEB", "MONAI_LABEL_DATASTORE"):
        if user := os.environ.get(f"{prefix}_USERNAME"):
            return HTTPBasicAuth(user.encode(), os.environ.get(f"{prefix}_PASSWORD", "").encode())
    return None


def login_advice() -> str:
    """Returns what to do about a login that the archive refused, as a sentence."""
    if os.environ.get(TOKEN_FILE):
        return f"The token may have expired: write a new one to the file in {TOKEN_FILE}."
    if os.environ.get(TOKEN):
        return f"The token in {TOKEN} may have expired. One in a file named by {TOKEN_FILE} can be renewed."
    return f"Set MONAI_LABEL_DICOMWEB_USERNAME and MONAI_LABEL_DICOMWEB_PASSWORD, or {TOKEN_FILE}."
