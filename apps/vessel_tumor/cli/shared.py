"""Arguments that several commands take, and what they lead to."""

import argparse
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

from vessel_tumor.errors import Refusal
from vessel_tumor.store.locations import Location, location_of, require_safe_place
from vessel_tumor.store.models.versions import Version, starters_named
from vessel_tumor.store.workspace import Workspace, visiting, workspace_near
from vessel_tumor.tasks import Task

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

stored = argparse.ArgumentParser(add_help=False)
stored.add_argument("--workspace", type=Path, help="where state is kept (default: STUDIES/.vessel_tumor)")
stored.add_argument("--starters", help="a folder of starter models, or `none` (default: those shipped)")
studies = argparse.ArgumentParser(add_help=False, parents=[stored])
studies.add_argument("studies", type=location_of, metavar="STUDIES", help="a folder, a zip of DICOM or a DICOMweb URL")
running = argparse.ArgumentParser(add_help=False)
running.add_argument("--model", required=True, help="vessel, tumor or a task of your own")
running.add_argument("--device", default="auto", help="auto (the GPU if there is one), cpu or cuda:N")
predicting = argparse.ArgumentParser(add_help=False, parents=[running])
predicting.add_argument("--version", default="served", help="served, latest, starter or a version id")
predicting.add_argument("--models-from", type=location_of, metavar="STUDIES", help="use the versions trained there")
processes = argparse.ArgumentParser(add_help=False)
processes.add_argument("--processes", type=int, default=1, help="share the work between this many GPUs or cores")


def operator() -> str:
    """Return who runs the command, for the audit trail. No account's name holds a colon."""
    return f"shell:{os.environ.get('SUDO_USER') or os.environ.get('USER') or os.getuid()}"


def open_workspace(args: argparse.Namespace) -> Workspace:
    """Open the workspace that a command names, and create it if there is none."""
    require_safe_place(args.studies, args.workspace)
    return Workspace(args.studies, args.workspace, starters_named(args.starters))


def visit_workspace(args: argparse.Namespace) -> AbstractContextManager[Workspace]:
    """Open the workspace that a command names or, if there is none, a temporary one."""
    require_safe_place(args.studies, args.workspace, creating=False)
    return visiting(args.studies, args.workspace, starters_named(args.starters))


def chosen_version(args: argparse.Namespace, near: Location) -> tuple[Task, Version]:
    """Return the task and the version that a command names.

    They come from the workspace of the studies that it names or is near.
    """
    with workspace_near(args.models_from or near, args.workspace, starters_named(args.starters)) as workspace:
        task = workspace.tasks.named(args.model)
        return task, workspace.versions.get(task, args.version)


def relaunch_in_parallel(args: argparse.Namespace) -> int | None:
    """Run the command again as several processes, and return their exit status; None if it runs as it is."""
    if args.processes < 1:
        raise Refusal("--processes must be at least 1.")
    if args.processes == 1:
        return None
    from vessel_tumor.learning.distributed import under_torchrun
    from vessel_tumor.training.launch import require_room_for, torchrun

    if under_torchrun():
        return None
    require_room_for(args.processes, args.device)
    return torchrun(args.processes, "vessel_tumor.cli", args.words, this_machine_only=True)
