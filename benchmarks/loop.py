"""The annotator's loop on real scans: next case, submit, train from scratch, then score what is served.

The server runs without starters, because the shipped ones have seen these scans.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from harness import Server, dice, glioma_split, unpack, voxels_of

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
TARGETS = {"whole": 0.82, "core": 0.60, "enhancing": 0.68, "vessel": 0.87}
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--model", choices=list(CLASSES), action="append")
    args = parser.parse_args()
    means: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        data = unpack(Path(scratch, "data"), "glioma", "mra/manual")
        first, second = (angiogram(data, name) for name in ANGIOGRAMS)
        pool, test = ([glioma(data, split, name) for name in glioma_split(split)] for split in ("pool", "test"))
        runs = [("tumor", pool[:4], test), ("vessel", [first], [second]), ("vessel", [second], [first])]
        for index, (model, labelled, scored) in enumerate(runs):
            if model in (args.model or CLASSES):
                result = run_loop(Path(scratch, str(index)), model, labelled, scored, args.minutes)
                print(json.dumps({"labelled": [patient.id for patient in labelled], **result}), flush=True)
                for region, value in result["mean"].items():
                    means.setdefault(region, []).append(value)
    for region, values in means.items():
        print(f"{region:10} Dice {np.mean(values):.3f}  target {TARGETS[region]:.2f}")
    return int(any(np.mean(values) < TARGETS[region] for region, values in means.items()))


if __name__ == "__main__":
    raise SystemExit(main())
