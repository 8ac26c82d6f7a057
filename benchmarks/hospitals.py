"""The tumour starter on other hospitals' scans: low-grade gliomas, controls, and studies that show too little."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import pools
import raw_scans
from bench import Bench
from figures import Result, figure
from harness import dice
from loop import Patient
from raw_studies import scored
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.inference.segment import model_of, segment
from vessel_tumor.learning.devices import device_named
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.workspace import visiting
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import labelled_cases, read_example

GOOD, POOR = 0.85, 0.7


def _served(bench: Bench, patients: list[Patient]) -> Iterator[Result]:
    """Each patient's whole-tumour Dice, volume and notices, as a request gives them. A refusal scores zero."""
    version = bench.starter(TUMOR)
    with visiting(bench.studies("hospitals", patients)) as workspace:
        for case in labelled_cases(workspace, TUMOR):
            try:
                result = segment(TUMOR, View(case), version, "auto", workspace.alignments)
            except Refusal as refusal:
                yield {"case": case.id, "dice": 0.0, "ml": 0.0, "notices": [], "refusal": str(refusal)}
                continue
            example = read_example(workspace, TUMOR, case)
            bench.require_unseen(version, example)
            truth = example.label
            mask, summary = resampled(result.label.volume, truth.grid, labels=True).voxels > 0, result.summary()
            yield {
                "case": case.id,
                "dice": dice(mask, truth.voxels > 0),
                "ml": summary["volumes_ml"]["whole_tumor"],
            } | {key: summary[key] for key in ("notices", "uncertainty")}


def _warned(cases: list[Result], *kinds: str) -> list[bool]:
    return [any(notice["kind"] in kinds for notice in case["notices"]) for case in cases]


def low_grade(bench: Bench) -> Result:
    """The raw low-grade studies, and how well the notices tell good masks from poor ones."""
    cases = list(_served(bench, bench.scored(pools.low_grade)))
    good, poor = [case for case in cases if case["dice"] > GOOD], [case for case in cases if case["dice"] < POOR]
    figures = [
        figure("Dice", np.mean([case["dice"] for case in cases]), least=0.86),
        figure(f"unlike or unsure, of {len(good)} good masks", np.mean(_warned(good, "unlike", "unsure")), most=0.25),
        figure("any notice, of the same", np.mean([bool(case["notices"]) for case in good])),
    ]
    if poor:
        warned = np.mean(_warned(poor, "unlike", "unsure"))
        figures.append(figure(f"unlike or unsure, of {len(poor)} poor masks", warned, least=0.8))
    return {"figures": figures, "cases": cases}


def controls(bench: Bench) -> Result:
    """People with multiple sclerosis and no tumour."""
    cases = list(_served(bench, bench.scored(pools.controls)))
    figures = [
        figure("false ml", np.mean([case["ml"] for case in cases]), most=1.5),
        figure("refusals", sum("refusal" in case for case in cases), most=0),
    ]
    return {"figures": figures, "cases": cases}


def _with_two_thirds_of_flair(study: raw_scans.Study) -> raw_scans.Study:
    """The FLAIR loses the third of the brain that is furthest from the tumour's middle."""
    flair = study.volumes["flair"].canonical()
    heights, tumor = np.nonzero(flair.voxels)[2], np.nonzero(study.tumor_on("flair"))[2]
    low, high = np.percentile(heights, [100 / 3, 200 / 3]).astype(int)
    start, stop = (low, None) if np.median(tumor) > np.median(heights) else (0, high)
    voxels, affine = flair.voxels[..., start:stop], flair.grid.affine.copy()
    affine[:, 3] += start * affine[:, 2]
    return replace(study, volumes={**study.volumes, "flair": Volume(voxels, Grid(voxels.shape, affine))})


def partial_studies(bench: Bench) -> Result:
    """The whole-tumour Dice that is lost with a FLAIR of two thirds of the brain, and with 10 mm slices."""
    model, cases = model_of(bench.starter(TUMOR), device_named("auto")), {}
    for patient in bench.scored(pools.gliomas):
        study = raw_scans.prepared(patient)
        changed = {"whole": study, "two thirds": _with_two_thirds_of_flair(study), "10 mm": raw_scans.thick(study, 10)}
        cases[patient.id] = {name: scored(model, one) for name, one in changed.items()}
    figures = [
        figure(name, np.mean([case["whole"]["dice"] - case[name]["dice"] for case in cases.values()]))
        for name in ("two thirds", "10 mm")
    ]
    refusals = sum("refusal" in one for case in cases.values() for one in case.values())
    return {"figures": [*figures, figure("refusals", refusals, most=0)], "cases": cases}
