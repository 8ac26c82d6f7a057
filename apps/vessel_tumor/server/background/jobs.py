"""Background work, one job at a time per queue, reported in the shape that stock clients read."""

import threading
import uuid
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Any

from vessel_tumor.errors import Busy, NotFound, Refusal
from vessel_tumor.failures import failure_reason, log_failure

MOST_QUEUED = 8
JOBS_REMEMBERED = 50
LINES_REMEMBERED = 20


def _timestamp() -> str:
    return datetime.now().strftime("%Y-%m-%d %H:%M:%S")


class Job:
    def __init__(self, request: dict[str, Any], work: Callable[["Job"], dict[str, Any]]) -> None:
        self.work = work
        self.stopping = threading.Event()
        self.finished = threading.Event()
        self._fields: dict[str, Any] = {"id": str(uuid.uuid4()), "request": request}
        self.set(status="SUBMITTED", start_ts=_timestamp())
        self._lines: list[str] = []

    def say(self, line: str) -> None:
        self._lines = [*self._lines[1 - LINES_REMEMBERED :], line]

    def set(self, **fields: Any) -> None:
        self._fields = self._fields | fields

    def record(self) -> dict[str, Any]:
        return self._fields | {"details": self._lines}

    def result(self) -> dict[str, Any]:
        """Wait for the work to end, and return what it did. Raises the reason if it failed."""
        self.finished.wait()
        if "error" in self._fields:
            raise Refusal(str(self._fields["error"]))
        return dict(self._fields["result"])


class JobQueue:
    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._lock = threading.RLock()
        self._pending: deque[Job] = deque()
        self._known: deque[Job] = deque(maxlen=JOBS_REMEMBERED)

    @property
    def current(self) -> Job | None:
        with self._lock:
            return self._pending[0] if self._pending else None

    def unfinished(self) -> list[dict[str, Any]]:
        """Return the records of the running job and of those that wait, in order."""
        with self._lock:
            return [job.record() for job in self._pending]

    def submit(self, job: Job, *, enqueue: bool = False) -> Job:
        with self._lock:
            if len(self._pending) >= (MOST_QUEUED if enqueue else 1):
                raise Busy(f"{self._activity} is already running. Wait for it, or stop it.")
            self._pending.append(job)
            self._known.append(job)
            if len(self._pending) == 1:
                self._start(job)
        return job

    def current_or(self, job: Job) -> Job:
        with self._lock:
            return self.current or self.submit(job)

    def status(self, *, every: bool = False, only_running: bool = False) -> Any:
        job = self.current
        with self._lock:
            known = list(self._known)
        if not known or (only_running and not job):
            raise NotFound(f"{self._activity} is not running.")
        return [job.record() for job in known] if every and not only_running else (job or known[-1]).record()

    def stop(self) -> dict[str, Any]:
        """End the running job and drop the queued ones. Returns once a new job can start."""
        with self._lock:
            jobs = list(self._pending)
            for job in jobs:
                job.stopping.set()
        for job in jobs:
            job.finished.wait()
        return jobs[0].record() if jobs else {}

    def _start(self, job: Job) -> None:
        job.set(status="RUNNING")
        threading.Thread(target=self._run, args=(job,), daemon=True).start()

    def _run(self, job: Job) -> None:
        try:
            result = {} if job.stopping.is_set() else job.work(job)
            outcome = {"status": result.get("status", "STOPPED" if job.stopping.is_set() else "DONE"), "result": result}
        except Exception as error:
            log_failure(self._activity, error)
            reason = failure_reason(error)
            job.say(reason)
            outcome = {"status": "ERROR", "error": reason}
        with self._lock:
            job.set(end_ts=_timestamp(), **outcome)
            self._pending.popleft()
            if self._pending:
                self._start(self._pending[0])
        job.finished.set()
