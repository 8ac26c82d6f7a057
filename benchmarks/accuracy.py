"""Dice with the default and the published recipes, and nnU-Net's on the same split and budget."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import peer
import pools
from bench import GRADES, Bench, announce, announced, note_progress
from figures import Result, figure
from loop import Patient, run_loop
from vessel_tumor.cli.evaluation_tables import evaluation_record
from vessel_tumor.evaluation.case_metrics import measure
from vessel_tumor.evaluation.cross_validation import assign_folds, cross_validate
from vessel_tumor.evaluation.evaluate import CaseScore
from vessel_tumor.imaging.formats import read_channels
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.devices import chosen_device
from vessel_tumor.learning.metrics import Overlap, as_number
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.threads import in_parallel
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.workspace import Workspace, visiting
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.training.examples import labelled_cases, read_example

FEW_LABELS, FEW_LABELS_MINUTES = 4, 10
VESSEL_MINUTES, PAPER_MINUTES = 5, 30
FOLDS = ("1", "2", "3")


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


def _gliomas_from_scratch(bench: Bench, name: str, labelled: list[Patient], minutes: float, recipe: str) -> Result:
    trained = bench.train(name, TUMOR, labelled, minutes, hold_out=False, recipe=recipe)
    scores = bench.score(name, TUMOR, trained.version, bench.gliomas("test"))
    return {"figures": _regions(scores, None, None, None), "scores": scores, "run": trained.record()}


def few_labels_direct(bench: Bench) -> Result:
    """The same four gliomas as nnU-Net gets them: with no server, and nothing held out."""
    labelled = bench.gliomas("pool")[:FEW_LABELS]
    return _gliomas_from_scratch(bench, "few-labels-direct", labelled, FEW_LABELS_MINUTES, "default")


def paper_tumor(bench: Bench) -> Result:
    """NNRET as published, on the whole pool."""
    return _gliomas_from_scratch(bench, "paper-tumor", bench.gliomas("pool"), PAPER_MINUTES, "paper")


def nnunet(bench: Bench) -> Result:
    """nnU-Net on the same four gliomas. Its planning and preprocessing are not counted against its budget."""
    masks, test = bench.fresh("nnunet-masks"), bench.gliomas("test")
    labelled, minutes = bench.gliomas("pool")[:FEW_LABELS], bench.minutes(FEW_LABELS_MINUTES)
    run = peer.run_job("train_and_predict", "tumor", labelled, minutes=minutes, **peer.files_of(test, masks))

    def score(case: Case) -> CaseScore:
        label = read_example(workspace, TUMOR, case).label
        header, voxels = read_channels(masks / f"{case.id}.nii.gz")
        mask = resampled(Volume(voxels[..., 0], header.grid), label.grid, labels=True).voxels
        return announced(CaseScore(case.id, Overlap.of(TUMOR, mask, label.voxels), measure(TUMOR, mask, label)))

    with visiting(bench.studies("nnunet-scored", test)) as workspace:
        scores = evaluation_record(TUMOR, in_parallel(score, labelled_cases(workspace, TUMOR)), GRADES)
    figures = _regions(scores, None, None, None)
    if ours := bench.result("few-labels-direct"):
        lead = ours["scores"]["mean"]["whole_tumor"] - scores["mean"]["whole_tumor"]
        figures.append(figure("our lead in whole tumour", lead, least=0))
    return {"figures": figures, "scores": scores, "run": run}


def angiograms(bench: Bench) -> Result:
    """Each manually labelled angiogram, by a model trained on the other."""
    runs = {}
    for labelled, scored in (bench.angiograms(), bench.angiograms()[::-1]):
        trained = bench.train(f"from-{labelled.id}", VESSEL, [labelled], VESSEL_MINUTES)
        runs[scored.id] = trained.record() | {"scores": bench.score("angiograms", VESSEL, trained.version, [scored])}
    dice = {name: run["scores"]["mean"]["vessel"] for name, run in runs.items()}
    figures = [figure("mean", np.mean(list(dice.values())), least=0.90), *map(figure, dice, dice.values())]
    return {"figures": figures, "runs": runs}


def _fold(
    bench: Bench, stacks: Path, name: str, recipe: str, minutes: float, fold: str
) -> tuple[list[CaseScore], Result]:
    """One two-photon fold's scores, and a record of its training."""
    workspace = Workspace(stacks, bench.fresh(f"{name}-{fold}"), starters=None)
    folds = assign_folds(labelled_cases(workspace, VESSEL), len(FOLDS), bench.two_photon_folds(), seed=0)
    options = TrainOptions(minutes=bench.minutes(minutes), start_from="scratch", recipe=recipe)
    record: Result = {"curve": []}

    def note(_: str, run: Run) -> None:
        note_progress(record["curve"], run)
        if run.status == "DONE":
            record.update(steps=run.steps, seconds=run.seconds, notes=run.notes)
            announce(f"fold {fold}", record)

    scores = cross_validate(workspace, VESSEL, {fold: folds[fold]}, options, note, bench.folder / "error-maps" / name)
    return list(map(announced, scores)), record


def _two_photon(bench: Bench, name: str, recipe: str, minutes: float, least: float | None) -> Result:
    """Three folds, as `vessel-tumor evaluate --folds 3` runs them. They share a GPU, or take the CPU in turn."""
    at_once = 1 if chosen_device("auto") == "cpu" else len(FOLDS)
    run_fold = partial(_fold, bench, bench.data / "twophoton", name, recipe, minutes)
    with ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn")) as pool:
        by_fold, records = zip(*pool.map(run_fold, FOLDS), strict=True)
    scored = [score for scores in by_fold for score in scores]
    if skipped := {score.case: score.skipped for score in scored if score.skipped}:
        raise RuntimeError(f"Not scored: {skipped}")
    scores = evaluation_record(VESSEL, scored, bench.two_photon_folds())
    figures = [
        figure("pooled over voxels", scores["summary"]["pooled_dice"]["vessel"], least=least),
        figure("mean of stacks", scores["mean"]["vessel"]),
    ]
    return {"figures": figures, "scores": scores, "folds": dict(zip(FOLDS, records, strict=True)), "at_once": at_once}


def two_photon(bench: Bench) -> Result:
    """The default recipe on the two-photon stacks."""
    return _two_photon(bench, "two-photon", "default", VESSEL_MINUTES, least=0.83)


def paper_vessel(bench: Bench) -> Result:
    """UUr-cGAN as published, on the two-photon stacks."""
    return _two_photon(bench, "paper-vessel", "paper", PAPER_MINUTES, least=None)
