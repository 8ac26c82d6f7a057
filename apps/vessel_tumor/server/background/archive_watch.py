"""Asking the archive for new studies and corrections, for as long as the server runs."""

import logging
import threading
import time

from vessel_tumor.errors import Refusal
from vessel_tumor.store.workspace import Workspace

logger = logging.getLogger(__name__)
SECONDS_BETWEEN_ROUNDS = 15
# A large archive's first listing, and its many corrections, go on while the server answers.
PATIENCE_SECONDS = 20


def watch_archive(workspace: Workspace) -> None:
    listed = threading.Event()

    def watch() -> None:
        reported = ""
        while True:
            fault = ""
            try:
                workspace.catch_up(PATIENCE_SECONDS)
            except Refusal as refusal:
                fault = str(refusal)
            # Whatever went wrong in one round, the next must come. The error's text may quote DICOM.
            except Exception as error:
                fault = f"Listing the archive failed with {type(error).__name__}."
            if fault != reported:
                logger.warning(fault or "The archive answers again.")
            reported = fault
            listed.set()
            time.sleep(SECONDS_BETWEEN_ROUNDS)

    threading.Thread(target=watch, daemon=True).start()
    listed.wait(PATIENCE_SECONDS)
