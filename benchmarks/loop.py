"""The annotator's loop on real scans: next case, submit, train from scratch, then score what is served.

The server runs without starters, because the shipped ones have seen these scans.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from harness import Server, dice, voxels_of

# The datasets' own voxel values.
CLASSES = {"tumor": {"necrotic_core": 1, "edema": 2, "enhancing_tumor": 4}, "vessel": {"vessel": 1}}
REGIONS = {
    "tumor": {
        "whole": ["necrotic_core", "edema", "enhancing_tumor"],
        "core": ["necrotic_core", "enhancing_tumor"],
        "enhancing": ["enhancing_tumor"],
    },
    "vessel": {"vessel": ["vessel"]},
}
ANGIOGRAMS = ("MNI_0656", "MNI_0663")


@dataclass(frozen=True)
class Patient:
    id: str
    scans: list[Path]
    label: Path


def glioma(data: Path, split: str, name: str) -> Patient:
    folder = data / "glioma" / split / name
    scans = [folder / f"{name}_{sequence}.nii.gz" for sequence in ("t1", "t1ce", "t2", "flair")]
    return Patient(name, scans, folder / f"{name}_seg.nii.gz")


def angiogram(data: Path, name: str) -> Patient:
    folder = data / "mra" / "manual"
    return Patient(name, [folder / f"{name}.nii.gz"], folder / "labels" / "final" / f"{name}.nii.gz")


def add_scans(studies: Path, patients: list[Patient]) -> None:
    for scan in (scan for patient in patients for scan in patient.scans):
        (studies / scan.name).symlink_to(scan)


def score(server: Server, model: str, patient: Patient) -> dict[str, Any]:
    started = time.monotonic()
    path, result = server.client.infer(model, patient.id, {"result_extension": ".nii.gz"})
    seconds = time.monotonic() - started
    mask, truth = voxels_of(path), voxels_of(patient.label)
    scores = {
        region: dice(
            np.isin(mask, [result["label_names"][name] for name in names]),
            np.isin(truth, [CLASSES[model][name] for name in names]),
        )
        for region, names in REGIONS[model].items()
    }
    return {"case": patient.id, "version": result["model_version"], "seconds": round(seconds, 1), "dice": scores}


def run_loop(
    folder: Path, model: str, labelled: list[Patient], scored: list[Patient], minutes: float
) -> dict[str, Any]:
    studies = folder / "studies"
    studies.mkdir(parents=True)
    add_scans(studies, labelled)
    with Server(studies, folder / "client", starters="none") as server:
        for _ in labelled:
            sample = server.client.next_sample("first", {})
            label = nib.load(next(patient.label for patient in labelled if patient.id == sample["id"]))
            masks = {name: np.asanyarray(label.dataobj) == value for name, value in CLASSES[model].items()}
            server.submit_like_slicer(sample["id"], masks, label.affine)
        started = time.monotonic()
        server.client.train_start(model, {"minutes": minutes, "start_from": "scratch"})
        status = server.finished_training()
        seconds = time.monotonic() - started
        if not status.get("result", {}).get("served"):
            raise RuntimeError(f"No model is served: {status['details'][-1]}")
        # The scored scans arrive only now, and their labels never do.
        add_scans(studies, scored)
        cases = [score(server, model, patient) for patient in scored]
    mean = {region: float(np.mean([case["dice"][region] for case in cases])) for region in REGIONS[model]}
    return {"training_seconds": round(seconds), "steps": status["result"]["steps"], "mean": mean, "cases": cases}
