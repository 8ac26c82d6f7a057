"""The server's long jobs in processes of their own, so that a crash or a full memory cannot take it down."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Refusal
from vessel_tumor.tasks import Task, task_named
from vessel_tumor.workflows.options import TrainOptions
from vessel_tumor.workspace.files import FULL_DISK, disk_is_full
from vessel_tumor.workspace.locations import location_of
from vessel_tumor.workspace.workspace import Workspace

MODULE = "vessel_tumor.workflows.worker"
# Annotators' requests come first when both want the CPU.
NICENESS = 10
# Starts a line of output that is a drafted case's outcome.
DRAFTED = "drafted "


@contextmanager
def running(workspace: Workspace, task: Task, stop: threading.Event, **job: Any) -> Iterator[subprocess.Popen[str]]:
    """Every process of the job ends when its standard input closes, as it does on `stop` or if the caller dies."""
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
            threading.Thread(target=_end_on, args=(stop, process), daemon=True).start()
            yield process


def _end_on(stop: threading.Event, process: subprocess.Popen[str]) -> None:
    while process.poll() is None and not stop.wait(0.5):
        pass
    assert process.stdin
    process.stdin.close()
    process.kill()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main() -> int:
    started = time.monotonic()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.nice(max(0, NICENESS - os.nice(0)))
    # Loading torch takes seconds, which count against the budget.
    from vessel_tumor.learning.team import joined, under_torchrun
    from vessel_tumor.workflows.assist import assist
    from vessel_tumor.workflows.drafts import draft_cases
    from vessel_tumor.workflows.launch import several_machines, torchrun
    from vessel_tumor.workflows.retrain import retrain

    order = json.loads(Path(sys.argv[1]).read_bytes())
    training = "options" in order
    if not under_torchrun() and (order["processes"] > 1 or (training and several_machines())):
        # Drafts are entered in the index, and SQLite is safe on one machine only.
        return torchrun(order["processes"], MODULE, sys.argv[1:], this_machine_only=not training)
    with joined() as team:
        if training and not team.leads:
            assist(team)
            return 0
        starters = Path(order["starters"]) if order["starters"] else None
        workspace, task = (
            Workspace(location_of(order["studies"]), Path(order["workspace"]), starters),
            task_named(order["task"]),
        )
        if training:
            options = TrainOptions.parse(order["options"])
            retrain(
                workspace,
                task,
                options,
                lambda run: print(run.line(), flush=True),
                started=started,
                team=team,
                automatic=order["automatic"],
            )
            return 0
        version, share = workspace.versions.get(task, order["version"]), order["cases"][team.rank :: team.size]
        for outcome in draft_cases(workspace, task, share, version, str(team.device(order["device"])), order["tag"]):
            # One write, so that two processes' lines cannot mix.
            os.write(sys.stdout.fileno(), f"\n{DRAFTED}{json.dumps(outcome)}\n".encode())
    return 0


if __name__ == "__main__":
    try:
        sys.exit(_main())
    except Refusal as refusal:
        sys.exit(str(refusal))
    except Exception as error:
        if not disk_is_full(error):
            raise
        sys.exit(FULL_DISK)
