"""Work that is repeated for as long as the server runs."""

import logging
import threading
from collections.abc import Callable

from vessel_tumor.errors import Refusal

logger = logging.getLogger(__name__)


class PeriodicJob:
    """Calls `work` again and again, with a pause after each round. Each has its own thread, and holds up no other."""

    def __init__(self, activity: str, work: Callable[[], None], pause_seconds: float, *, quote: bool = False) -> None:
        """Set up the job. With `quote`, the log gets a refusal's text, which must then name no patient."""
        self._activity, self._work, self._pause_seconds = activity, work, pause_seconds
        self._quote, self._woken = quote, threading.Event()
        self.has_run = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._repeat, name=self._activity, daemon=True).start()

    def wake(self) -> None:
        """End the present pause or, during a round, skip the next one."""
        self._woken.set()

    def _repeat(self) -> None:
        reported = ""
        while True:
            self._woken.clear()
            if (fault := self._run_once()) != reported:
                logger.warning(fault or f"{self._activity} works again.")
            reported = fault
            self.has_run.set()
            self._woken.wait(self._pause_seconds)

    def _run_once(self) -> str:
        """Do one round, and return why it failed, or nothing."""
        try:
            self._work()
        # Whatever went wrong in one round, the next must come. The error's text may quote DICOM.
        except Exception as error:
            if self._quote and isinstance(error, Refusal):
                return str(error)
            return f"{self._activity} failed with {type(error).__name__}, and will be tried again."
        return ""
