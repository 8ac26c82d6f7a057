"""Whether the workspace's databases and task files are sound, for a monitor."""

import threading
import time

from vessel_tumor.errors import DamagedDatabase
from vessel_tumor.store.repair import check_databases
from vessel_tumor.store.workspace import Workspace

# Anyone may ask, so a check that takes longer than this is followed by a rest of so many times its length.
QUICK_SECONDS = 0.1
REST_FACTOR = 50


class Health:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lock = threading.Lock()
        self._fault: str | None = None
        self._rested = 0.0

    def fault(self) -> str | None:
        """Return what is damaged, with the way to recover. None if nothing is."""
        with self._lock:
            if time.monotonic() >= self._rested:
                started = time.thread_time()
                self._fault = self._check()
                spent = time.thread_time() - started
                self._rested = time.monotonic() + (REST_FACTOR * spent if spent > QUICK_SECONDS else 0)
            return self._fault

    def _check(self) -> str | None:
        try:
            # This notices an index that has gone.
            self._workspace.database.read("PRAGMA user_version")
            check_databases(self._workspace.folder)
        except DamagedDatabase as damage:
            return str(damage)
        return self._workspace.tasks.fault()
