"""The scan that a client means by a name: what it last uploaded under that title, or else the stored case."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.server.auth.callers import Caller
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.cases.upload_titles import Upload, digest
from vessel_tumor.store.labels.record import annotator_of
from vessel_tumor.store.workspace import Workspace


@dataclass(frozen=True)
class Titles:
    """One sender's titles."""

    workspace: Workspace
    sender: str

    @classmethod
    def of(cls, workspace: Workspace, request: Request, who: Caller, params: dict[str, Any]) -> "Titles":
        """Return the titles of a request's sender, who is known by account, or else Client ID, or else machine."""
        name = who.name or annotator_of({"client_id": params.get("client_id")})
        return cls(workspace, f"name {name}" if name else f"host {request.client and request.client.host}")

    def note_stored(self, title: str, view: View) -> None:
        with suppress(Refusal):
            if self.workspace.studies.catalog.view(title).id == view.id:
                self.forget(title)
                return
        self.workspace.upload_titles.remember(self.sender, title, Upload(digest(view.case.id), view.chosen))

    def note_session(self, title: str, session_id: str) -> None:
        self.workspace.upload_titles.remember(self.sender, title, Upload(session=session_id))

    def forget(self, title: str) -> None:
        self.workspace.upload_titles.forget(self.sender, title)

    def resolve(self, title: str) -> tuple[str, str]:
        """Return the image id that the title stands for, and the session that holds it, if it is not stored."""
        upload = self.workspace.upload_titles.find(self.sender, title)
        if not upload or upload.session:
            return title, upload.session if upload else ""
        for case in self.workspace.studies.catalog.cases.values():
            if digest(case.id) == upload.case:
                return View(case, upload.sequence).id, ""
        raise NotFound(f"The scan that you uploaded as {title!r} has been removed. Load and upload it again.")
