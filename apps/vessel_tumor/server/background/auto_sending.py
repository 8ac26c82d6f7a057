"""Segmenting each study that an archive gains, and sending the result back to it."""

import logging
import math
import time

from vessel_tumor.errors import ArchiveFault, Refusal
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.options import ServerOptions
from vessel_tumor.reporting.sending import NO_ARCHIVE, SENT, send_result
from vessel_tumor.server.background.scheduler import PeriodicJob
from vessel_tumor.store.accounts.audit import REFUSED
from vessel_tumor.store.archive.handled import Handled
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.workspace import Workspace

logger = logging.getLogger(__name__)
SECONDS_BETWEEN_ROUNDS = 15
# In the audit trail.
SENDER = "server:sending"


class AutoSending:
    def __init__(self, workspace: Workspace, drafter: Drafter, options: ServerOptions) -> None:
        if options.auto_send and not workspace.archive:
            raise Refusal(f"auto_send is on. {NO_ARCHIVE}")
        self._workspace, self._drafter, self._options = workspace, drafter, options
        self._handled = Handled(workspace.folder)
        # By case: its scans and its model as they were last seen, and when it is tried if they stay so.
        self._due: dict[str, tuple[object, float]] = {}

    def start(self) -> None:
        """Start the rounds or, if it is off, forget its past: what comes meanwhile is not new when it is on again."""
        if self._options.auto_send:
            pause = min(SECONDS_BETWEEN_ROUNDS, 60 * self._options.send_minutes)
            PeriodicJob("Sending new studies", self.work, pause, quote=True).start()
        else:
            self._handled.clear()

    def work(self) -> None:
        """Send each new case whose study has stopped growing."""
        self._pass_over_old_studies()
        for case in list(self._workspace.studies.catalog.cases.values()):
            if not (case.study and case.study.in_archive):
                continue
            if f"study {case.study.uid}" in self._handled or f"case {case.id}" in self._handled:
                continue
            state = case.stamp, self._workspace.versions.served_id(case.task)
            seen, due = self._due.get(case.id, (None, math.inf))
            if seen != state or due <= time.monotonic():
                # Set first, so that whatever cuts the attempt short, the other cases go before the next.
                self._due[case.id] = state, time.monotonic() + 60 * self._options.send_minutes
                if seen == state and not self._attempt(case):
                    self._due[case.id] = state, math.inf

    def _pass_over_old_studies(self) -> None:
        """Note the studies that are there at first, and those that another search filter brings into view."""
        from vessel_tumor.store.archive.dicomweb import search_filter

        assert self._workspace.archive
        if (search := f"search {sorted(search_filter().items())}") not in self._handled:
            self._handled.add([search, *(f"study {uid}" for uid in self._workspace.archive.studies_now())])

    def _attempt(self, case: Case) -> bool:
        """Try to send a case. Return False if that is of no use until its scans or its model change."""
        try:
            self._send(case)
        except ArchiveFault as fault:
            logger.warning("The result of %s is not sent yet. %s", case.id, fault)
        except Refusal:
            # The reason may quote DICOM.
            logger.warning("%s was not segmented and sent. Open it on the web page to see why.", case.id)
            self._workspace.audit.record(SENDER, SENT, case.id, case.task.name, REFUSED)
            return False
        return True

    def _send(self, listed: Case) -> None:
        from vessel_tumor.imaging.dicom.seg_sending import describes_draft

        workspace, task = self._workspace, listed.task
        assert workspace.archive and listed.study
        view = workspace.studies.view(listed.id)
        if view.case.stamp != listed.stamp:
            # More of it has come since the last listing.
            return
        # A person or another server may have sent one, or this one just before it was stopped.
        if not any(describes_draft(one, task.name) for one in workspace.archive.seg_descriptions(listed.study.uid)):
            version = workspace.versions.get(task)
            result = self._drafter.ahead(view, version)
            workspace.labels.note_draft(view.case, result.label)
            send_result(workspace, view, result)
            workspace.audit.record(SENDER, SENT, listed.id, f"{task.name} {version.id}")
        self._handled.add([f"case {listed.id}"])
