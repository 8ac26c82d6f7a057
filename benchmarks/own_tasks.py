"""Tasks and classes that a team defines, each through the command and the real server."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from scipy import ndimage

from bench import Bench
from figures import Result, figure
from harness import Server, dice, voxels_of
from loop import CLASSES, REGIONS, Patient, add_scans, score
from pools import after_surgery, gliomas
from vessel_tumor.admin.demo import vessel_phantom

NIFTI = {"result_extension": ".nii.gz"}
CAVITY_RADII_MM = (9, 16)
# Fluid's brightness in each of a patient's scans, as a percentile of the brain's: T1, contrast T1, T2 and FLAIR.
FLUID_PERCENTILES = (2, 2, 99, 2)


def define(*words: object) -> None:
    subprocess.run([Path(sys.executable).with_name("vessel-tumor"), "task", *map(str, words)], check=True)


def train(server: Server, model: str, minutes: float) -> dict[str, Any]:
    server.client.train_start(model, {"minutes": minutes})
    status = server.finished_training()
    if status["status"] != "DONE":
        raise RuntimeError(status["details"][-1])
    return status["result"]


def enhancing_after_surgery(data: Path, folder: Path, minutes: float) -> dict[str, Any]:
    """Enhancing tumour after surgery, in contrast T1 alone. Dice is pooled over the test patients' voxels."""
    visits = {split: after_surgery(data, split) for split in ("pool", "test")}
    (studies := folder / "studies").mkdir(parents=True)
    add_scans(studies, visits["pool"])
    with Server(studies, folder / "client", auto_train="off") as server:
        define("new", studies, "recurrence", "--sequences", "t1c", "--labels", "enhancing", "--cases", "sub-*")
        for visit in visits["pool"]:
            label = nib.load(visit.label)
            server.submit_like_slicer(visit.id, {"enhancing": np.asarray(label.dataobj) > 0}, label.affine)
        run = train(server, "recurrence", minutes)
        add_scans(studies, visits["test"])
        found = [voxels_of(server.client.infer("recurrence", one.id, NIFTI)[0]) > 0 for one in visits["test"]]
    truth = [voxels_of(visit.label) > 0 for visit in visits["test"]]
    pooled = dice(*(np.concatenate([mask.ravel() for mask in masks]) for masks in (found, truth)))
    return {"dice": pooled, "each": [*map(dice, found, truth)], "run": run["message"], "steps": run["steps"]}


def resected(patient: Patient, folder: Path, seed: int) -> Patient:
    """A copy with a fluid-filled hollow at the edge of the tumour's core, labelled as BraTS 2024 numbers it."""
    random, image = np.random.default_rng(seed), nib.load(patient.label)
    label = np.array([0, 1, 2, 0, 3], np.uint8)[voxels_of(patient.label)]
    brain, core = voxels_of(patient.scans[0]) > 0, np.argwhere((label == 1) | (label == 3))
    offsets = np.indices(label.shape, np.float32) - core[random.integers(len(core))].reshape(3, 1, 1, 1)
    ripple = ndimage.zoom(
        random.normal(0, 2, (20, 20, 16)).astype(np.float32), np.divide(label.shape, (20, 20, 16)), order=1
    )
    depth = random.uniform(*CAVITY_RADII_MM) + ripple - np.linalg.norm(offsets, axis=0)
    share = (depth / 1.5 + 0.5).clip(0, 1) * brain
    label[share > 0.5] = 4
    name, scans = f"{patient.id}_resected", []
    folder.mkdir(exist_ok=True)
    for scan, percentile in zip(patient.scans, FLUID_PERCENTILES, strict=True):
        voxels = voxels_of(scan).astype(np.float32)
        fluid = np.percentile(voxels[brain], percentile) + random.normal(0, 0.1 * voxels[brain].std(), voxels.shape)
        scans.append(folder / scan.name.replace(patient.id, name))
        nib.save(nib.Nifti1Image((voxels + share * (fluid.clip(1) - voxels)).astype(np.int16), image.affine), scans[-1])
    nib.save(nib.Nifti1Image(label, image.affine), folder / f"{name}_seg.nii.gz")
    return Patient(name, scans, folder / f"{name}_seg.nii.gz")


def cavity_added(data: Path, folder: Path, minutes: float, split: str = "test") -> dict[str, Any]:
    """Four pool patients with a generated cavity, beside four whose labels are older than the class."""
    pool = gliomas(data, "pool")
    scored = gliomas(data, "test") if split == "test" else pool[-6:]
    (studies := folder / "studies").mkdir(parents=True)
    new = [resected(patient, folder / "made", seed) for seed, patient in enumerate(pool[4:8])]
    unseen = [resected(patient, folder / "made", seed) for seed, patient in enumerate(scored[:4], 100)]
    add_scans(studies, [*pool[:4], *new])

    def submit(patient: Patient, values: dict[str, int]) -> None:
        label = nib.load(patient.label)
        masks = {name: np.asarray(label.dataobj) == value for name, value in values.items()}
        server.submit_like_slicer(patient.id, masks, label.affine)

    def mean_dice() -> dict[str, float]:
        cases = [score(server, "tumor", patient) for patient in scored]
        return {region: float(np.mean([case["dice"][region] for case in cases])) for region in REGIONS["tumor"]}

    with Server(studies, folder / "client", auto_train="off") as server:
        for patient in pool[:4]:
            submit(patient, CLASSES["tumor"])
        add_scans(studies, [*scored, *unseen])
        before = mean_dice()
        define("add-label", studies, "tumor", "resection_cavity")
        for patient in new:
            submit(patient, {"necrotic_core": 1, "edema": 2, "enhancing_tumor": 3, "resection_cavity": 4})
        run = train(server, "tumor", minutes)
        after = mean_dice()
        masks = [voxels_of(server.client.infer("tumor", patient.id, NIFTI)[0]) for patient in unseen]
    cavity = [dice(mask == 4, voxels_of(patient.label) == 4) for mask, patient in zip(masks, unseen, strict=True)]
    return {"cavity": float(np.mean(cavity)), "before": before, "after": after, "run": run["message"]}


def arteries_and_veins(folder: Path, minutes: float) -> dict[str, Any]:
    """Generated scans in which veins are the dimmer vessels. Two are labelled, and a third is scored."""
    (studies := folder / "studies").mkdir(parents=True)
    truths = {}
    for seed in range(3):
        (_, arteries), (_, veins) = (vessel_phantom(2 * seed + kind, (72, 72, 56)) for kind in range(2))
        truth = truths[f"av{seed}_tof"] = np.where(arteries.voxels, 1, 2 * veins.voxels)
        signal = ndimage.gaussian_filter(np.array([100.0, 380, 190])[truth], 0.5)
        noisy = signal + np.random.default_rng(seed).normal(0, 6, truth.shape)
        nib.save(nib.Nifti1Image(noisy.astype(np.int16), veins.grid.affine), studies / f"av{seed}_tof.nii.gz")
    define("new", studies, "av", "--sequences", "tof", "--labels", "artery,vein", "--cases", "av*")
    with Server(studies, folder / "client", auto_train="off") as server:
        for name in ("av0_tof", "av1_tof"):
            server.submit_like_slicer(name, {"artery": truths[name] == 1, "vein": truths[name] == 2}, veins.grid.affine)
        run = train(server, "av", minutes)
        path, result = server.client.infer("av", "av2_tof", NIFTI)
        mask = voxels_of(path)
        # A click calls one artery a vein.
        point = np.argwhere(ndimage.binary_erosion(mask == 1))[0].tolist()
        clicked = voxels_of(server.client.infer("av_clicks", "av2_tof", NIFTI | {"vein": [point]})[0])
    scores = {name: dice(mask == value, truths["av2_tof"] == value) for name, value in result["label_names"].items()}
    return scores | {"turned_by_a_click": int(np.count_nonzero((mask == 1) & (clicked == 2))), "run": run["message"]}


def own_task(bench: Bench) -> Result:
    result = enhancing_after_surgery(bench.data, bench.fresh("own-task"), bench.minutes(10))
    return result | {"figures": [figure("Pooled Dice", result["dice"], least=0.55)]}


def added_class(bench: Bench) -> Result:
    result = cavity_added(bench.data, bench.fresh("added-class"), bench.minutes(5))
    lost = [
        figure(f"{name.capitalize()} lost", old - result["after"][name], most=0.01)
        for name, old in result["before"].items()
    ]
    return result | {"figures": [figure("Dice of generated cavities", result["cavity"], least=0.7), *lost]}


def exclusive_classes(bench: Bench) -> Result:
    result = arteries_and_veins(bench.fresh("exclusive-classes"), bench.minutes(2))
    return result | {"figures": [figure(f"Dice of {name}", result[name], least=0.8) for name in ("artery", "vein")]}
