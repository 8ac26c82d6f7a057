"""Studies and versions for the tests of the web page."""

import numpy as np

from dicom_writer import write_study
from vessel_tumor.admin.demo import tumor_phantom

SMALL = (32, 32, 32)
PATIENT = {"PatientName": "Phäntom^Zwölf", "PatientID": "QZ4711", "SpecificCharacterSet": "ISO_IR 192"}
PERSON = "Phäntom, Zwölf · ID QZ4711 · born 1970-01-01"


def add_version(workspace, task, labels=1, dice=0.5):
    """With the starter's weights."""
    starter = workspace.versions.starter(task)
    changes = {"scores": dict.fromkeys(task.regions, dice), "trained_on": starter.card.trained_on[:1] * labels}
    card = starter.card.model_copy(update=changes | {"int8_dice_lost": None})
    return workspace.versions.add(task, card, starter.weights.read_bytes())


def save_visit(folder, date, sequences=("flair",), shape=SMALL, **tags):
    """One head on a day. A `tof` is its T1, as a stand-in on the same voxels. Gives the study's UID and the label."""
    volumes, label = tumor_phantom(1, shape)
    scans = {name: (volumes.get(name, volumes["t1"]).voxels, label.grid.affine) for name in sequences}
    return write_study(folder, scans, **PATIENT | {"StudyDate": date} | tags)[0], label


def box(shape, *sides, value=1):
    voxels = np.zeros(shape, np.uint8)
    voxels[tuple(slice(*side) for side in sides)] = value
    return voxels
