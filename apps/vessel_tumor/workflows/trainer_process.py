"""A training run in its own process, so that a crash or a full memory cannot take the server down."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from vessel_tumor.tasks import Task, task_named
from vessel_tumor.workflows.options import TrainOptions
from vessel_tumor.workspace.workspace import Workspace

# Annotators' requests come first when both want the CPU.
NICENESS = 10


def start(workspace: Workspace, task: Task, options: TrainOptions) -> subprocess.Popen[str]:
    """The process ends when its standard input closes, as it does if the caller dies."""
    order = {
        "studies": str(workspace.root),
        "workspace": str(workspace.folder),
        "starters": workspace.starters and str(workspace.starters),
        "task": task.name,
        "options": options.model_dump(),
    }
    # -P keeps the working folder off the import path; the launcher's PYTHONPATH would put it back.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(order)],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main() -> None:
    started = time.monotonic()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.nice(NICENESS)
    # Loading torch takes seconds, which count against the budget.
    from vessel_tumor.errors import Refusal
    from vessel_tumor.workflows.retrain import retrain

    order = json.loads(sys.argv[1])
    starters = Path(order["starters"]) if order["starters"] else None
    workspace = Workspace(Path(order["studies"]), Path(order["workspace"]), starters)
    task, options = task_named(order["task"]), TrainOptions.parse(order["options"])
    try:
        retrain(workspace, task, options, lambda run: print(run.line(), flush=True), started=started)
    except Refusal as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    _main()
