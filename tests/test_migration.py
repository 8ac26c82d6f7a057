import json
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest

from support import save, save_tumor
from vessel_tumor.workflows.submit import submit_label
from vessel_tumor.workspace.database import FORMATS
from vessel_tumor.workspace.workspace import Workspace


def rewrite_as_format(workspace, number):
    """Only what that format's release stored: its tables, and records without today's fields."""
    path = workspace.folder / "index.sqlite"
    today = path.rename(path.with_name("today.sqlite"))
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        for statement in (statement for statements in FORMATS[:number] for statement in statements):
            connection.execute(statement)
        connection.execute("ATTACH ? AS today", (str(today),))
        for table in ("case_ids", "label_info", "label_history"):
            connection.execute(f"INSERT INTO {table} SELECT * FROM today.{table}")
        for table in ("label_info", "label_history"):
            connection.execute(
                f"UPDATE main.{table} SET info = json_remove(info, '$.annotator', '$.agreement', '$.draft')"
            )
        verdict = json.dumps({"status": "flagged"})
        query = "UPDATE main.label_info SET info = json_set(info, '$.segmentationMeta', json(?)) WHERE case_id = 'p2'"
        connection.execute(query, (verdict,))
        held = "handouts VALUES ('p3', ?)" if number < 3 else "reservations VALUES ('p3', '', ? + 3600)"
        connection.execute(f"INSERT INTO {held}", (time.time(),))
        connection.execute(f"PRAGMA user_version = {number}")


@pytest.mark.parametrize("number", range(1, len(FORMATS)))
def test_an_earlier_workspace_opens_whole(workspace, studies, tmp_path, number):
    for name in ("p2", "p1"):
        label = save_tumor(studies, name, int(name[1]), labelled=False)
        file = save(tmp_path / "label.nii.gz", label.voxels, label.grid.affine)
        submit_label(workspace, workspace.studies.view(name), file, "final", {"client_id": "first"})
    rewrite_as_format(workspace, number)
    later = Workspace(studies)
    view = later.studies.view("p1")
    assert later.database.read("PRAGMA user_version") == [(len(FORMATS),)]
    assert np.array_equal(later.labels.read(view.case).volume.voxels, label.voxels)
    assert [entry["client_id"] for entry in later.labels.history(view.case, "final")] == ["first"]
    assert list(later.reviews.counted(later.studies.catalog.cases.values())) == ["p1"]
    assert list(later.reservations.current()) == ["p3"]
    submit_label(later, view, file, "final", {"client_id": "second"})
    assert later.labels.info(view.case, "final")["agreement"][0]["annotator"] == "first"
    assert later.labels.info(view.case, "annotator_1")["client_id"] == "first"
