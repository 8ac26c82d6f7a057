"""What five simulated clicks do to a glioma's draft, and to an empty mask of another task."""

import time
from collections import defaultdict

import nibabel as nib
import nrrd
import numpy as np

import pools
from bench import Bench
from click_drafts import undrafted
from clicker import next_click
from figures import Result, figure
from harness import Server, dice, voxels_of
from loop import CLASSES, Patient, add_scans
from vessel_tumor.annotation.clicks.correction import correct_labels
from vessel_tumor.learning.metrics import Overlap, as_outline, mean_over_regions
from vessel_tumor.tasks import TUMOR

CLICKS = 5
AS_SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}
NAMES = {value: name for name, value in TUMOR.names.items()} | {0: "background"}


def _corrected(server: Server, patient: Patient, *, outline: bool) -> Result:
    """The error of the draft and after each click, and the seconds that each of those requests took."""
    given, spacing = voxels_of(patient.label), nib.load(patient.label).header.get_zooms()
    truth = sum((given == value) * np.uint8(TUMOR.labels[name]) for name, value in CLASSES["tumor"].items())
    truth = as_outline(TUMOR, truth) if outline else truth
    points, errors, seconds = defaultdict(list), [], []
    for model in ["tumor"] + CLICKS * ["tumor_clicks"]:
        started = time.monotonic()
        path, _ = server.client.infer(model, patient.id, AS_SLICER | points)
        seconds.append(time.monotonic() - started)
        mask = as_outline(TUMOR, nrrd.read(path)[0]) if outline else nrrd.read(path)[0]
        errors.append(1 - mean_over_regions(TUMOR, Overlap.of(TUMOR, mask, truth, outline_only=outline).dice()))
        value, voxel = next_click(mask, truth, spacing)
        points[NAMES[value]].append(list(voxel))
    return {"errors": errors, "seconds": seconds}


def _figures(kind: str, cases: list[Result]) -> list[Result]:
    errors, seconds = (np.array([case[key] for case in cases]) for key in ("errors", "seconds"))
    shares = seconds[:, 1:] / seconds[:, :1]
    return [
        figure(f"{kind}: share of the mean error removed", 1 - errors[:, -1].mean() / errors[:, 0].mean(), least=0.45),
        figure(f"{kind}: mean share of a case's error removed", np.mean(1 - errors[:, -1] / errors[:, 0])),
        figure(f"{kind}: share of clicks that made it worse", np.mean(np.diff(errors) > 0), most=0.05),
        figure(f"{kind}: slowest click, as a share of its case's full request", shares.max(), most=0.2),
        figure(f"{kind}: mean click, the same", shares.mean()),
    ]


def clicks(bench: Bench) -> Result:
    """On the starter's drafts, through the real server and the stock client. Low-grade labels are only outlines."""
    studies, warm_up = bench.fresh("clicks"), bench.gliomas("pool")[0]
    kinds = {"BraTS": bench.scored(pools.gliomas), "low grade": bench.scored(pools.low_grade)}
    add_scans(studies, [warm_up, *(patient for patients in kinds.values() for patient in patients)])
    figures, cases = [], {}
    with Server(studies, bench.fresh("client"), starters=str(bench.starters)) as server:
        _corrected(server, warm_up, outline=False)
        for kind, patients in kinds.items():
            own = {patient.id: _corrected(server, patient, outline=kind != "BraTS") for patient in patients}
            figures += _figures(kind, list(own.values()))
            cases |= own
    return {"figures": figures, "cases": cases}


def _drawn_by_clicks(visit: Patient) -> list[float]:
    """The Dice after each click."""
    start = undrafted(visit)
    mask, truth, steps, scores = start.labels.T, start.truth.T, [], []
    for _ in range(CLICKS):
        value, voxel = next_click(mask, truth, start.evidence.grid.spacing)
        steps.append({value: np.array([voxel])})
        mask = correct_labels(start.task, start.evidence, start.labels.T, steps)
        scores.append(dice(mask, truth))
    return scores


def clicks_from_nothing(bench: Bench) -> Result:
    """Enhancing tumour after surgery, as a team's own task with no draft and no model's beliefs."""
    cases = {visit.id: _drawn_by_clicks(visit) for visit in pools.after_surgery(bench.data, "test")}
    means = np.mean(list(cases.values()), axis=0)
    return {"figures": [figure(f"Dice after click {count}", one) for count, one in enumerate(means, 1)], "cases": cases}
