"""Whether `compare` finds the changes that there are, and no others."""

import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec

import pools
import vessel_tumor
from bench import Bench
from figures import Result, figure
from raw_scans import in_header, motion
from second_lesions import pasted
from vessel_tumor.imaging.formats import read_channels, write_volume
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.preprocessing.registration import corners, motion_size
from vessel_tumor.store.workspace import visiting
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import Example, labelled_cases, read_example

NAMES = ["enhancing_tumor"]
MOVE_MM, TURN_DEGREES, PASTED_MM = 10, 10, 14
# Blank slices are added above and below, so that a moved head stays in view.
ROOM_MM = 26


def save_moved(folder: Path, volumes: Mapping[str, Volume], change: np.ndarray) -> Path:
    """Write a visit at which the head has moved within the scanner's voxels."""
    folder.mkdir(parents=True)
    for name, volume in volumes.items():
        room = round(ROOM_MM / volume.grid.spacing[2])
        shape = (*volume.grid.shape[:2], volume.grid.shape[2] + 2 * room)
        grid = Grid(shape, volume.grid.affine @ from_matvec(np.eye(3), [0, 0, -room]))
        moved = resampled(in_header(volume, change), grid, labels=name == "seg")
        write_volume(folder / f"{folder.name}_{name}.nii", moved, compress=False)
    return folder


def label_ml(visit: Path) -> float:
    """The volume of a visit's label, by nibabel alone."""
    image = nib.load(next(visit.rglob("*_seg.nii.gz")))
    return float(np.count_nonzero(image.dataobj) * np.prod(image.header.get_zooms()) / 1000)


def registration_error(found: Result, change: np.ndarray, centre: np.ndarray) -> tuple[float, float]:
    return motion_size(np.linalg.inv(change) @ found["registration"]["from_first"], centre)


def real_pair(patient: Path, folder: Path, random: np.random.Generator) -> Result:
    """A patient's two visits, and the first against itself moved, on their labels."""
    before, after = sorted(patient.iterdir())
    changes = vessel_tumor.compare(before, after, label_names=NAMES)
    changes.save(folder)
    volumes = {}
    for name, pattern in (("t1c", "*_T1w.nii.gz"), ("seg", "*_seg.nii.gz")):
        header, voxels = read_channels(next(before.rglob(pattern)))
        volumes[name] = Volume(voxels[..., 0], header.grid)
    centre = corners(header.grid).mean(axis=0)
    change = motion(random, centre, MOVE_MM, TURN_DEGREES)
    moved = vessel_tumor.compare(before, save_moved(folder / patient.name, volumes, change), label_names=NAMES)
    return {
        "labels_change_ml": label_ml(after) - label_ml(before),
        "total": changes.summary["total"],
        "statuses": [lesion["status"] for lesion in changes.lesions],
        "match": changes.summary["visits"][1]["registration"]["match"],
        "moved": moved.summary["total"]["volume_ml"],
        "moved_statuses": [lesion["status"] for lesion in moved.lesions],
        "registration_error": registration_error(moved.summary["visits"][1], change, centre),
    }


def is_refused(first: Path, second: Path) -> bool:
    try:
        vessel_tumor.compare(first / "ses-1", second / "ses-2", label_names=NAMES)
    except vessel_tumor.Refusal as refusal:
        return "one head" in str(refusal)
    return False


def follow_up_labels(bench: Bench) -> Result:
    """The real pairs of visits, whose reports are kept beside the results."""
    folder, random = bench.fresh("follow-up-labels"), np.random.default_rng(0)
    patients = sorted((bench.data / "followup").glob("sub-*"))
    pairs = {patient.name: real_pair(patient, folder, random) for patient in patients}
    found = pairs.values()
    errors = [abs(one["total"]["volume_ml"]["change"] - one["labels_change_ml"]) for one in found]
    strangers = [is_refused(*pair) for pair in itertools.pairwise([*patients, patients[0]])]
    figures = [
        figure("Largest error of a volume change, ml", max(errors), most=0.001),
        figure("Moved: largest change, %", max(abs(one["moved"]["percent"]) for one in found), most=3),
        figure("Moved: new lesions", sum(one["moved_statuses"].count("new") for one in found), most=0),
        figure("Moved: beyond the noise", sum(one["moved"]["beyond_noise"] for one in found)),
        figure("Two people, refused", np.mean(strangers), least=1),
    ]
    return {"figures": figures, "pairs": pairs}


def three_visits(example: Example, folder: Path, random: np.random.Generator) -> Result:
    """A scan, the same moved, and the same with a pasted lesion and moved otherwise, on the model's masks."""
    grid = example.scan.grid
    centre, (grown, voxels) = corners(grid).mean(axis=0), next(pasted(example, PASTED_MM, random))
    motions = [np.eye(4), *(motion(random, centre, MOVE_MM, TURN_DEGREES) for _ in range(2))]
    visits = []
    for number, (scan, change) in enumerate(zip((example.scan, example.scan, grown), motions, strict=True), 1):
        volumes = {name: Volume(channel, grid) for name, channel in zip(TUMOR.sequences, scan.channels, strict=True)}
        visits.append(save_moved(folder / f"visit{number}", volumes, change))
    changes = vessel_tumor.compare(*visits)
    changes.save(folder)
    for visit in visits:
        shutil.rmtree(visit)
    place = nib.affines.apply_affine(grid.affine, voxels.mean(axis=0))
    new = [lesion for lesion in changes.lesions if lesion["status"] == "new"]
    there = [lesion for lesion in new if np.linalg.norm(lesion["ras_mm"] - place) < PASTED_MM / 2]
    return {
        "moved": {name: one["total"]["steps"][0]["volume_ml"] for name, one in changes.summary["regions"].items()},
        "moved_product": changes.summary["total"]["steps"][0]["product_mm2"],
        "moved_statuses": [lesion["steps"][0]["status"] for lesion in changes.lesions if lesion not in there],
        "pasted_is_new": bool(there),
        "other_new": [lesion["volume_ml"] for lesion in new if lesion not in there],
        "registration_error": registration_error(changes.summary["visits"][1], motions[1], centre),
    }


def follow_up_masks(bench: Bench) -> Result:
    """Three visits made of each BraTS patient, for the shipped starter."""
    cases, random = {}, np.random.default_rng(0)
    with visiting(bench.studies("follow-up-scans", bench.scored(pools.gliomas))) as workspace:
        for case in labelled_cases(workspace, TUMOR):
            example = read_example(workspace, TUMOR, case)
            bench.require_unseen(workspace.versions.get(TUMOR, "starter"), example)
            cases[case.id] = three_visits(example, bench.fresh(f"follow-up-masks/{case.id}"), random)
    moved = [one["moved"]["whole_tumor"] for one in cases.values()]
    figures = [
        figure("Moved: largest change, %", max(abs(one["percent"]) for one in moved), most=3),
        figure("Moved: new lesions", sum(one["moved_statuses"].count("new") for one in cases.values()), most=0),
        figure("Moved: beyond the noise", sum(one["beyond_noise"] for one in moved)),
        figure("14 mm, new", np.mean([one["pasted_is_new"] for one in cases.values()]), least=1),
    ]
    return {"figures": figures, "cases": cases}
