"""Clicks as viewers send them: all so far, listed by label."""

import numpy as np
import pytest

from harness import dice
from support import itk_voxels, save_tumor, tumor_phantom
from vessel_tumor.server.monailabel.app import VesselTumorApp


@pytest.fixture
def app(studies, tmp_path):
    save_tumor(studies, "p1", 3, labelled=False, shape=(40, 40, 40))
    return VesselTumorApp(str(tmp_path), str(studies), {})


def mask_of(app, model, **clicks):
    return itk_voxels(app.infer({"model": model, "image": "p1", **clicks})["file"])


def test_a_later_click_wins_whatever_its_label_and_deleting_it_undoes_it(app):
    draft = mask_of(app, "tumor")
    spot = np.median(np.argwhere(draft), axis=0).astype(int).tolist()
    for first, second, value in (("edema", "background", 0), ("background", "edema", 2)):
        before = mask_of(app, "tumor_clicks", **{first: [spot]})
        assert before[*spot] != value
        assert mask_of(app, "tumor_clicks", **{first: [spot], second: [spot]})[*spot] == value
        assert np.array_equal(mask_of(app, "tumor_clicks", **{first: [spot]}), before)
        assert np.array_equal(mask_of(app, "tumor_clicks"), draft)


def test_a_task_with_no_model_is_drawn_by_clicks(studies, tmp_path):
    save_tumor(studies, "p1", 3, labelled=False, shape=(40, 40, 40))
    truth = tumor_phantom(3, (40, 40, 40))[1].voxels > 0
    app = VesselTumorApp(str(tmp_path), str(studies), {"starters": "none"})
    spot = np.median(np.argwhere(truth), axis=0).astype(int).tolist()
    assert not mask_of(app, "tumor_clicks").any()
    assert dice(mask_of(app, "tumor_clicks", edema=[spot]) > 0, truth) > 0.5
