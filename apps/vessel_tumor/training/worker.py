"""The server's long jobs in processes of their own, so that a crash or a full memory cannot take it down."""

import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]

from vessel_tumor.failures import failure_reason, log_failure
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.locations import location_of
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

logger = logging.getLogger(__name__)
MODULE = "vessel_tumor.training.worker"
# Annotators' requests come first when both want the CPU.
NICENESS = 10
# Starts a line of output that is a message to the server. The rest is libraries', and may quote DICOM.
MARK = "vessel-tumor-message "
# Of a traceback that the job could not catch, these lines are safe to log.
FRAME = re.compile(r'\s*File "[^"]+\.py", line \d+')
# A job that reports nothing for this long has hung. It allows for aligning a raw study on a busy machine.
SILENT_SECONDS = 600.0
TICK_SECONDS = 0.5


class Worker:
    """A job's running process, under a watchdog."""

    def __init__(self, process: subprocess.Popen[str], stop: threading.Event, patience: float) -> None:
        self.process, self.patience = process, patience
        # Whether the watchdog ended it.
        self.hung = False
        # Why it failed, if it could say.
        self.failure: str | None = None
        self._stop, self._heard = stop, time.monotonic()
        threading.Thread(target=self._watch, daemon=True).start()

    def progress(self) -> Iterator[Any]:
        """Yield what the job reports, until it has ended."""
        assert self.process.stdout
        for line in self.process.stdout:
            if line.startswith(MARK):
                kind, value = json.loads(line.removeprefix(MARK))
                if kind == "progress":
                    self._heard = time.monotonic()
                    yield value
                elif kind == "failure":
                    self.failure = self.failure or value
                else:
                    logger.warning("%s", value)
            elif frame := FRAME.match(line):
                logger.warning("%s", frame[0])
        self.process.wait()

    def _watch(self) -> None:
        while self.process.poll() is None and not self.hung and not self._stop.wait(TICK_SECONDS):
            self.hung = time.monotonic() - self._heard > self.patience
        # A hung process would not notice that its input has closed.
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
        self.process.kill()
        assert self.process.stdin
        self.process.stdin.close()


@contextmanager
def running(
    workspace: Workspace, task: Task, stop: threading.Event, quiet_seconds: float = 0, **job: Any
) -> Iterator[Worker]:
    """Start a job. All its processes end on `stop`, if the caller dies, or if it hangs.

    It may be silent for `quiet_seconds` longer than other jobs.
    """
    places = {"studies": workspace.location, "workspace": workspace.folder, "starters": workspace.starters}
    with workspace.temporary_folder() as folder:
        order = folder / "order.json"
        order.write_text(json.dumps(job | places | {"task": task.name}, default=str), encoding="utf-8")
        # -P keeps the working folder off the import path; the launcher's PYTHONPATH would put it back.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", MODULE, order],
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            yield Worker(process, stop, SILENT_SECONDS + quiet_seconds)


def _send(kind: str, value: Any) -> None:
    # One write, so that two processes' lines cannot mix.
    os.write(sys.stdout.fileno(), f"\n{MARK}{json.dumps([kind, value])}\n".encode())


class _ToServer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in record.getMessage().splitlines():
            _send("log", line)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main() -> int:
    started = time.monotonic()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logging.getLogger("vessel_tumor").addHandler(_ToServer())
    os.nice(max(0, NICENESS - os.nice(0)))
    # Loading torch takes seconds, which count against the budget.
    from vessel_tumor.inference.drafts import draft_cases
    from vessel_tumor.learning.distributed import join_process_group, under_torchrun
    from vessel_tumor.training.assist import assist
    from vessel_tumor.training.launch import several_machines, torchrun
    from vessel_tumor.training.run import retrain

    order = json.loads(Path(sys.argv[1]).read_bytes())
    training = "options" in order
    if not under_torchrun() and (order["processes"] > 1 or (training and several_machines())):
        # Drafts are entered in the index, and SQLite is safe on one machine only.
        return torchrun(order["processes"], MODULE, sys.argv[1:], this_machine_only=not training)
    with join_process_group() as group:
        if training and not group.leads:
            assist(group)
            return 0
        starters = Path(order["starters"]) if order["starters"] else None
        workspace = Workspace(location_of(order["studies"]), Path(order["workspace"]), starters)
        task = workspace.tasks.named(order["task"])
        if training:
            options = TrainOptions.parse(order["options"])
            retrain(
                workspace,
                task,
                options,
                lambda run: _send("progress", run.line()),
                started=started,
                group=group,
                automatic=order["automatic"],
            )
            return 0
        version, share = workspace.versions.get(task, order["version"]), order["cases"][group.rank :: group.size]
        for outcome in draft_cases(workspace, task, share, version, str(group.device(order["device"])), order["tag"]):
            _send("progress", outcome)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(_main())
    except Exception as error:
        log_failure("A background process", error)
        _send("failure", failure_reason(error))
        sys.exit(1)
