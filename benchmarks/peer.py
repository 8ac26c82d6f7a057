"""nnU-Net as the peer: its environment, its folder layout, and jobs run there."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from harness import REPOSITORY
from loop import Patient

HERE = Path(__file__).parent / "nnunet"
ENVIRONMENT = REPOSITORY / ".venv-nnunet"
# Regions, as nnU-Net's own BraTS example has them. The values are the tasks' own.
DESCRIPTIONS = {
    "tumor": {
        "channel_names": {"0": "T1", "1": "T1ce", "2": "T2", "3": "FLAIR"},
        "labels": {"background": 0, "whole": [1, 2, 3], "core": [1, 3], "enhancing": [3]},
        "regions_class_order": [2, 1, 3],
    },
    "vessel": {"channel_names": {"0": "TOF"}, "labels": {"background": 0, "vessel": 1}},
}


def nnunet_python() -> Path:
    """$NNUNET_PYTHON, or else that of an environment which is installed on first use."""
    if stated := os.environ.get("NNUNET_PYTHON"):
        return Path(stated)
    if not (ENVIRONMENT / "bin/nnUNetv2_train").exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([ENVIRONMENT / "bin/pip", "install", "-r", HERE / "requirements.txt"], check=True)
    return ENVIRONMENT / "bin/python"


def _lay_out(dataset: Path, model: str, patients: list[Patient]) -> None:
    for part in ("imagesTr", "labelsTr"):
        (dataset / part).mkdir(parents=True)
    for patient in patients:
        for channel, scan in enumerate(patient.scans):
            (dataset / "imagesTr" / f"{patient.id}_{channel:04}.nii.gz").symlink_to(scan)
        label = nib.load(patient.label)
        # BraTS skips the value 3.
        voxels = np.asanyarray(label.dataobj).clip(0, 3).astype(np.uint8)
        nib.save(nib.Nifti1Image(voxels, label.affine, label.header), dataset / "labelsTr" / f"{patient.id}.nii.gz")
    # A bare training host has no SimpleITK, which is its default reader.
    files = {"numTraining": len(patients), "file_ending": ".nii.gz", "overwrite_image_reader_writer": "NibabelIO"}
    (dataset / "dataset.json").write_text(json.dumps(DESCRIPTIONS[model] | files))


def run_job(job: str, model: str, labelled: list[Patient], **order: Any) -> dict[str, Any]:
    """nnU-Net plans for the `labelled` patients, with as many threads as this process has."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = {f"nnUNet_{name}": f"{scratch}/{name}" for name in ("raw", "preprocessed", "results")}
        _lay_out(Path(scratch, "raw", "Dataset001_Peer"), model, labelled)
        settings = dict.fromkeys(("OMP_NUM_THREADS", "nnUNet_def_n_proc"), str(torch.get_num_threads()))
        # Compiling would take the minutes that it has to train.
        settings["nnUNet_compile"] = "false"
        if job.startswith("time"):
            # Our requests are timed on the CPU.
            settings["CUDA_VISIBLE_DEVICES"] = ""
        result = Path(scratch, "result.json")
        command = [nnunet_python(), HERE / "job.py", job, json.dumps(order, default=str), result]
        subprocess.run(command, env=os.environ | folders | settings, check=True, stdout=sys.stderr)
        return json.loads(result.read_bytes())


def files_of(patients: list[Patient], folder: Path) -> dict[str, Any]:
    """What to predict, and where each mask goes, less its extension."""
    return {"scans": [patient.scans for patient in patients], "masks": [folder / patient.id for patient in patients]}
