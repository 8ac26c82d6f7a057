"""Dice with the default recipes, and nnU-Net's on the same split and budget."""

from collections import defaultdict

import numpy as np
import torch

import peer
import pools
from bench import GRADES, Bench, note_progress
from figures import Result, figure
from loop import run_loop
from vessel_tumor.cli.evaluation_tables import evaluation_record
from vessel_tumor.evaluation.case_metrics import measure
from vessel_tumor.evaluation.cross_validation import assign_folds, cross_validate
from vessel_tumor.evaluation.evaluate import CaseScore
from vessel_tumor.imaging.formats import read_channels
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.metrics import Overlap, as_number
from vessel_tumor.learning.model import Model
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.workspace import Workspace, visiting
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.training.examples import labelled_cases, read_example

FEW_LABELS, FEW_LABELS_MINUTES = 4, 10
VESSEL_MINUTES = 5


def _regions(scores: Result, *targets: float | None) -> list[Result]:
    return [figure(name, scores["mean"][name], least=least) for name, least in zip(TUMOR.regions, targets, strict=True)]


def starter(bench: Bench) -> Result:
    """The shipped tumour starter on the test patients."""
    version = bench.starter(TUMOR)
    scores = bench.score("starter", TUMOR, version, bench.scored(pools.gliomas))
    return {"figures": _regions(scores, 0.89, 0.84, 0.81), "scores": scores, "version": version.id}


def fast_path(bench: Bench) -> Result:
    """What the shipped tumour starter loses on the test patients by its 8-bit copy."""
    version, cpu, lost = bench.starter(TUMOR), torch.device("cpu"), []
    models = Model(TUMOR, version.card.recipe, cpu, version.weights).finish(), model_of(version, cpu)
    with visiting(bench.studies("fast-path", bench.scored(pools.gliomas))) as workspace:
        for example in (read_example(workspace, TUMOR, case) for case in labelled_cases(workspace, TUMOR)):
            exact, rounded = (
                Overlap.of(TUMOR, model.segment(example.scan).labels.voxels, example.label.voxels).dice()
                for model in models
            )
            lost.append([as_number(exact[region]) - as_number(rounded[region]) for region in TUMOR.regions])
    return {"figures": [figure("most Dice lost by 8 bits", np.mean(lost, axis=0).max(), most=0.003)], "lost": lost}


def few_labels(bench: Bench) -> Result:
    """Four gliomas, submitted to the real server with the stock client."""
    folder, test = bench.fresh("few-labels"), bench.gliomas("test")
    loop = run_loop(folder, "tumor", bench.gliomas("pool")[:FEW_LABELS], test, bench.minutes(FEW_LABELS_MINUTES))
    scores = bench.score("few-labels", TUMOR, bench.trained("few-labels/studies", TUMOR), test)
    return {"figures": _regions(scores, 0.85, None, None), "scores": scores, "loop": loop}


def nnunet(bench: Bench) -> Result:
    """nnU-Net on the same four gliomas. Its planning and preprocessing are not counted against its budget."""
    masks, test = bench.fresh("nnunet-masks"), bench.gliomas("test")
    labelled, minutes = bench.gliomas("pool")[:FEW_LABELS], bench.minutes(FEW_LABELS_MINUTES)
    run = peer.run_job("train_and_predict", "tumor", labelled, minutes=minutes, **peer.files_of(test, masks))
    scored = []
    with visiting(bench.studies("nnunet-scored", test)) as workspace:
        for case in labelled_cases(workspace, TUMOR):
            label = read_example(workspace, TUMOR, case).label
            header, voxels = read_channels(masks / f"{case.id}.nii.gz")
            mask = resampled(Volume(voxels[..., 0], header.grid), label.grid, labels=True).voxels
            scored.append(CaseScore(case.id, Overlap.of(TUMOR, mask, label.voxels), measure(TUMOR, mask, label)))
    scores = evaluation_record(TUMOR, scored, GRADES)
    ours = bench.result("few-labels")["scores"]["mean"]["whole_tumor"]
    lead = figure("our lead in whole tumour", ours - scores["mean"]["whole_tumor"], least=0)
    return {"figures": [*_regions(scores, None, None, None), lead], "scores": scores, "run": run}


def angiograms(bench: Bench) -> Result:
    """Each manually labelled angiogram, by a model trained on the other."""
    runs = {}
    for labelled, scored in (bench.angiograms(), bench.angiograms()[::-1]):
        trained = bench.train(f"from-{labelled.id}", VESSEL, [labelled], VESSEL_MINUTES)
        runs[scored.id] = trained.record() | {"scores": bench.score("angiograms", VESSEL, trained.version, [scored])}
    dice = {name: run["scores"]["mean"]["vessel"] for name, run in runs.items()}
    figures = [figure("mean", np.mean(list(dice.values())), least=0.90), *map(figure, dice, dice.values())]
    return {"figures": figures, "runs": runs}


def two_photon(bench: Bench) -> Result:
    """Three folds, as `vessel-tumor evaluate --folds 3` runs them."""
    workspace = Workspace(bench.data / "twophoton", bench.fresh("two-photon"), starters=None)
    folds = assign_folds(labelled_cases(workspace, VESSEL), 3, bench.two_photon_folds(), seed=0)
    options, curves = TrainOptions(minutes=bench.minutes(VESSEL_MINUTES), start_from="scratch"), defaultdict(list)
    maps = bench.folder / "error-maps/two-photon"
    scored = list(
        cross_validate(workspace, VESSEL, folds, options, lambda fold, run: note_progress(curves[fold], run), maps)
    )
    if skipped := [score.case for score in scored if score.skipped]:
        raise RuntimeError(f"{skipped} were not scored")
    scores = evaluation_record(VESSEL, scored, bench.two_photon_folds())
    figures = [
        figure("pooled over voxels", scores["summary"]["pooled_dice"]["vessel"], least=0.83),
        figure("mean of stacks", scores["mean"]["vessel"]),
    ]
    return {"figures": figures, "scores": scores, "curves": curves}
