import json

import numpy as np
import pytest
import torch
from monai.metrics import compute_hausdorff_distance
from PIL import Image
from scipy import ndimage
from sklearn import metrics

from harness import voxels_of
from support import ORIENTATIONS, itk_affine, save, save_tumor, save_vessels
from vessel_tumor.errors import Refusal
from vessel_tumor.evaluation.case_metrics import estimate, measure
from vessel_tumor.evaluation.case_table import read_case_table
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.learning.training import Trainer
from vessel_tumor.store.models.versions import VersionStore
from vessel_tumor.tasks import TUMOR, VESSEL


def volume(voxels, spacing=(1, 1, 1)):
    return Volume(voxels.astype(np.uint8), Grid(voxels.shape, np.diag([*spacing, 1.0])))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(4))
def test_measures_agree_with_monai_and_scikit_learn(seed):
    random = np.random.default_rng(seed)
    spacing = random.uniform(0.4, 3, 3)
    field = ndimage.gaussian_filter(random.normal(size=(2, 24, 20, 16)), (0, 2, 2, 2))
    truth, predicted = (
        np.pad(np.digitize(part, [0.02, 0.05, 0.08]), 3) for part in (field[0], field[0] + field[1] / 2)
    )
    figures = measure(TUMOR, predicted, volume(truth, spacing))
    for name in ("whole_tumor", "tumor_core", "edema"):
        true, found = (np.isin(voxels, TUMOR.values_of(name)) for voxels in (truth, predicted))
        pair, tensors = (true.ravel(), found.ravel()), (torch.tensor(mask)[None, None] for mask in (found, true))
        expected = {
            "dice": metrics.f1_score(*pair),
            "iou": metrics.jaccard_score(*pair),
            "precision": metrics.precision_score(*pair),
            "sensitivity": metrics.recall_score(*pair),
            "specificity": metrics.recall_score(*pair, pos_label=False),
            "hd95_mm": compute_hausdorff_distance(*tensors, True, percentile=95, spacing=spacing.tolist()).item(),
        }
        assert figures[name] == pytest.approx(expected, rel=1e-4)


def test_a_missed_class_scores_zero_and_has_no_distance():
    truth = np.zeros((8, 8, 8))
    truth[2:5, 2:5, 2:5] = 2
    figures = measure(TUMOR, np.zeros(truth.shape, np.uint8), volume(truth))
    assert [figures["edema"][kind] for kind in ("dice", "sensitivity", "precision", "hd95_mm")] == [0, 0, None, None]
    assert figures["enhancing_tumor"]["dice"] == 1


def test_cldice_minds_a_lost_thin_vessel_more_than_a_thinner_thick_one():
    truth = np.zeros((60, 24, 24), bool)
    truth[:, 3:10, 3:10] = truth[:, 18, 18] = True
    lost, thinner = truth.copy(), truth.copy()
    lost[:, 18, 18] = thinner[:, [3, 9]] = False
    lost, thinner = (measure(VESSEL, mask.astype(np.uint8), volume(truth))["vessel"] for mask in (lost, thinner))
    assert lost["dice"] > 0.98 > 0.9 > thinner["dice"]
    assert lost["cldice"] < 0.7 < 0.95 < thinner["cldice"]


def test_the_interval_is_as_wide_as_the_standard_error_says():
    values = np.random.default_rng(0).normal(0.8, 0.1, 100)
    result = estimate([*values, None])
    assert result.cases == 100
    assert result.interval == pytest.approx(values.mean() + np.array([-1.96, 1.96]) * values.std() / 10, abs=0.002)
    assert estimate([0.5]).interval is estimate([None]) is None


def test_groups_are_summed_apart_and_error_maps_lie_on_the_scan(run, studies, tmp_path):
    for number in (1, 2, 3):
        label = save_tumor(studies, f"p{number}", number)
    turned = studies / "p3_t1c.nii.gz"
    save(turned, voxels_of(turned), label.grid.affine, ORIENTATIONS[29])
    (table := tmp_path / "cases.csv").write_text("case,group\np1,low\np2,high\np3,high\n")
    command = ("evaluate", studies, "--model", "tumor", "--cases", table)
    report = json.loads(run(*command, "--json", "--error-maps", tmp_path / "maps"))
    dice = [case["measures"]["whole_tumor"]["dice"] for case in report["cases"]]
    groups = {name: group["estimates"]["whole_tumor"]["dice"]["mean"] for name, group in report["groups"].items()}
    assert groups == pytest.approx({"low": dice[0], "high": np.mean(dice[1:])})
    assert "Group low" in run(*command)

    run("segment", turned, "--model", "tumor", "--output", tmp_path / "mask.nii.gz")
    mask, errors = voxels_of(tmp_path / "mask.nii.gz"), voxels_of(tmp_path / "maps/p3_errors.nii.gz")
    truth = voxels_of(save(tmp_path / "truth.nii.gz", label.voxels, label.grid.affine, ORIENTATIONS[29]))
    assert np.allclose(itk_affine(tmp_path / "maps/p3_errors.nii.gz"), itk_affine(turned))
    assert np.array_equal(errors, np.select([mask + truth == 0, mask == truth, mask == 0, truth == 0], [0, 1, 2, 3], 4))
    assert np.ptp(np.asarray(Image.open(tmp_path / "maps/p3_errors.png")), axis=2).any()


def test_cross_validation_never_trains_on_a_scored_case_and_keeps_no_version(run, studies, workspace, monkeypatch):
    monkeypatch.setattr(Trainer, "run", lambda self, *_: [self.step(0.5)])
    trained, add = [], VersionStore.add
    monkeypatch.setattr(VersionStore, "add", lambda *arguments: trained.append(arguments[2]) or add(*arguments))
    for number in range(4):
        save_vessels(studies, f"angio{number}", number, shape=(32, 32, 24))
    (table := studies / "folds.csv").write_text("case,fold\nangio0,a\nangio1,b\nangio2,b\nangio3,b\n")
    command = ("evaluate", studies, "--model", "vessel", "--json", "--folds")
    for stated in ((), ("--cases", table)):
        trained.clear()
        cases = json.loads(run(*command, 2, *stated))["cases"]
        assert sorted(case["case"] for case in cases) == [f"angio{number}" for number in range(4)]
        for fold, card in zip(sorted({case["fold"] for case in cases}), trained, strict=True):
            assert {use.case for use in card.trained_on} == {case["case"] for case in cases if case["fold"] != fold}
    assert [case["fold"] for case in cases] == list("abbb")
    assert workspace.versions.trained_ids(VESSEL) == workspace.database.read("SELECT * FROM holdouts") == []
    assert "from 2 folds" in run(*command, 5, status=1)
    assert "2 folds, not 3" in run(*command, 3, "--cases", table, status=1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\ufeffCase;Group\r\nP1; low, é \r\n;\r\n".encode(), None),
        ('group,age,case\n"low, é",40,p1\n\n'.encode(), None),
        ("case\tgroup\np1\tlow, é".encode(), None),
        ("case,group\np1,é".encode("cp1252"), "UTF-8"),
        (b"p1,low", "first row"),
        (b"", "first row"),
        (b"case,group\np9,low", "p9"),
        (b"case,group\np1,low\np1,high", "more than one group"),
    ],
)
def test_a_table_as_spreadsheets_save_it(workspace, studies, tmp_path, content, cause):
    save(studies / "p1.nii.gz")
    (path := tmp_path / "cases.csv").write_bytes(content)
    if cause:
        with pytest.raises(Refusal, match=cause):
            read_case_table(path, workspace.studies.catalog)
    else:
        assert read_case_table(path, workspace.studies.catalog).groups == {"p1": "low, é"}
