"""The Dice that the tumour starter loses on a study as a hospital has it, beside the same case prepared."""

import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

import raw_scans
from bench import Bench
from figures import Result, figure
from harness import dice
from raw_scans import Study
from vessel_tumor.errors import Refusal
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import device_named
from vessel_tumor.learning.model import Model
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.tasks import TUMOR

MOST_LOST = {"moved": 0.02, "5 mm slices": 0.05, "without either T1": 0.03, "skull": 0.03}
SUBSETS = {
    "without either T1": ("flair", "t2"),
    "without T1": ("t1c", "flair", "t2"),
    "without contrast T1": ("flair", "t2", "t1"),
    "FLAIR alone": ("flair",),
    "T2 alone": ("t2",),
}


def conditions(study: Study, seed: int) -> Iterator[tuple[str, Study]]:
    yield "moved", raw_scans.moved(study, seed)
    yield "5 mm slices", raw_scans.thick(study)
    for name, sequences in SUBSETS.items():
        yield name, study.only(*sequences)
    head = raw_scans.with_skull(study, seed)
    yield "skull", head
    yield "skull, FLAIR alone", head.only("flair")
    yield "skull, T2 alone", head.only("t2")
    raw = raw_scans.thick(raw_scans.moved(head, seed), t2=1, t1=0)
    yield "skull, moved, 5 mm slices in three planes", raw
    yield "all at once", raw.only(*SUBSETS["without either T1"])


def scored(model: Model, study: Study) -> Result:
    """Whole-tumour Dice on the first sequence's grid. A refusal scores zero."""
    reference, started = next(iter(study.volumes)), time.monotonic()
    try:
        aligned = align(TUMOR, study.volumes, None)
        scan, seconds = aligned.scan(reference), time.monotonic() - started
    except Refusal as refusal:
        return {"dice": 0.0, "refusal": str(refusal)}
    mask = model.segment(scan).labels.voxels > 0
    return {"dice": dice(mask, study.tumor_on(reference)), "seconds": round(seconds, 1), "notes": aligned.notes}


def raw_studies(bench: Bench) -> Result:
    """The shipped starter on the test patients."""
    model = model_of(bench.starter(TUMOR), device_named("auto"))
    cases: dict[str, Result] = {}
    losses = defaultdict(list)
    for seed, patient in enumerate(bench.gliomas("test")):
        study = raw_scans.prepared(patient)
        cases[patient.id] = scores = {"prepared": scored(model, study)}
        for name, raw in conditions(study, seed):
            scores[name] = scored(model, raw)
            losses[name].append(scores["prepared"]["dice"] - scores[name]["dice"])
    figures = [figure(name, np.mean(lost), most=MOST_LOST.get(name)) for name, lost in losses.items()]
    refusals = sum("refusal" in one for scores in cases.values() for one in scores.values())
    slowest = max(one.get("seconds", 0) for scores in cases.values() for one in scores.values())
    figures += [figure("refusals", refusals, most=0), figure("slowest alignment, s", slowest)]
    return {"figures": figures, "cases": cases}
