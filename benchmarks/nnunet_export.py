"""Exports each set of studies, has nnU-Net check the dataset, and compares its labels with the studies' own."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from peer import nnunet_python
from vessel_tumor.admin.export import Exported, export_dataset
from vessel_tumor.store.workspace import Workspace, visiting
from vessel_tumor.tasks import BUILT_IN, Task
from vessel_tumor.training.examples import read_example

CHECK = (
    "import sys; from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity; "
    "verify_dataset_integrity(sys.argv[1], 1)"
)


def same_labels(workspace: Workspace, dataset: Path, task: Task, exported: Exported) -> int:
    """How many cases have, in the dataset opened as studies, the label that training reads here."""
    same = 0
    with visiting(dataset) as again:
        for case_id, name in exported.names.items():
            here = read_example(workspace, task, workspace.studies.view(case_id).case)
            there = read_example(again, task, again.studies.view(name).case)
            voxels = [one.label.voxels > 0 if exported.outline_only else one.label.voxels for one in (here, there)]
            same += (
                np.array_equal(*voxels)
                and np.array_equal(here.checked, there.checked)
                and np.allclose(here.label.grid.affine, there.label.grid.affine, atol=1e-3)
            )
    return same


def checked(studies: Path, task: Task) -> bool:
    with visiting(studies) as workspace, tempfile.TemporaryDirectory() as scratch:
        exported = export_dataset(workspace, task, dataset := Path(scratch, "Dataset001_Check"))
        check = subprocess.run([nnunet_python(), "-c", CHECK, dataset], capture_output=True, text=True, check=False)
        # It only warns of a label that lies elsewhere than its scan.
        accepted = check.returncode == 0 and "mismatch" not in check.stdout
        same = same_labels(workspace, dataset, task, exported)
    figures = {"cases": len(exported.names), "partial": len(exported.partial), "left_out": exported.left_out}
    print(json.dumps({"studies": str(studies), "model": task.name, **figures, "accepted": accepted, "same": same}))
    if not accepted:
        print(check.stdout, check.stderr)
    return accepted and same == len(exported.names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, choices=BUILT_IN)
    parser.add_argument("studies", nargs="+", type=Path)
    args = parser.parse_args()
    outcomes = [checked(studies, BUILT_IN[args.model]) for studies in args.studies]
    raise SystemExit(not all(outcomes))
