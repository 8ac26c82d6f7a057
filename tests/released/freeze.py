"""Write format-5.zip: what commit e56ff4d stores for a small team, with what it answered about that.

Run it with that commit's package first on the path: PYTHONPATH=CHECKOUT/apps python tests/released/freeze.py
"""

import json
import shutil
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import phantoms
from fastapi.testclient import TestClient

import vessel_tumor
from vessel_tumor.cli import main
from vessel_tumor.learning.training import Trainer
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.tasks import TASKS
from vessel_tumor.workflows.options import ServerOptions, TrainOptions
from vessel_tumor.workflows.plan import plan_training
from vessel_tumor.workflows.retrain import retrain
from vessel_tumor.workspace.roles import Role
from vessel_tumor.workspace.workspace import Workspace

PASSWORD = "for the frozen workspace only"
STEPS = 250


def train(workspace, task):
    """A narrow network, to keep the archive small."""
    options = TrainOptions(start_from="scratch")
    plan = plan_training(workspace, task, options)
    recipe = plan.recipe.changed(network={"widths": (8, 8, 8)}, optimisation={"patch": 48, "batch": 8})
    Trainer.run = lambda self, *_: (self.step(step / STEPS) for step in range(STEPS))
    retrain(workspace, task, options, lambda _: None, plan=replace(plan, recipe=recipe))


def freeze(frozen, scratch):
    studies = frozen / "studies"
    phantoms.write_scans(studies)
    scans = set(studies.rglob("*.nii"))
    workspace = Workspace(studies, starters=None)
    api, clients = create_api(Service(workspace, ServerOptions(auto_train=False, draft_ahead=False)), dict), {}
    for name, role in (("anna", Role.ANNOTATOR), ("ben", Role.ANNOTATOR), ("rita", Role.ADMIN)):
        token = workspace.accounts.new_token(workspace.accounts.add(name, role, PASSWORD), "personal")
        headers = {"Authorization": f"Bearer {token}"}
        clients[name] = TestClient(api, "http://localhost", headers=headers, client=("127.0.0.1", 1))

    def ask(who, method, path, **arguments):
        return clients[who].request(method, path, **arguments).raise_for_status()

    def submit(who, case, voxels, tag="final", **params):
        file = phantoms.write(scratch / "label.nii", voxels, 0.6 if "tof" in case else 1.5)
        sent = {"files": {"label": file.open("rb")}, "data": {"params": json.dumps(params)}}
        ask(who, "PUT", "/datastore/label", params={"image": case, "tag": tag}, **sent)

    def judge(case, tag, status):
        verdict = {"segmentationMeta": {"status": status, "comment": "seen"}}
        ask(
            "rita",
            "PUT",
            "/datastore/label/info",
            params={"label": case, "tag": tag},
            data={"info": json.dumps(verdict)},
        )

    submit("anna", "g1", np.roll(phantoms.glioma_label(0), 2, 0))
    submit("ben", "g1", phantoms.glioma_label(0))
    submit("anna", "a1_tof", phantoms.vessel_label(0))
    for task in TASKS.values():
        train(workspace, task)
    ask("anna", "POST", "/infer/tumor?image=g2")
    submit("anna", "g2", np.roll(phantoms.glioma_label(1), 1, 1))
    submit("rita", "g2", phantoms.glioma_label(1), "version_1")
    judge("g2", "version_1", "approved")
    submit("ben", "g3", phantoms.glioma_label(4))
    judge("g3", "final", "flagged")
    submit("ben", "g4", phantoms.glioma_label(3), checked_slices=[18, 20])
    submit("anna", "6", phantoms.glioma_label(5).clip(0, 1), label_info=[{"name": "whole_tumor"}])
    upload = phantoms.write(
        scratch / "x.nii.gz", phantoms.scanned(100 + 200 * phantoms.vessel_label(7).astype(int), 7), 0.6
    )
    ask("anna", "PUT", "/datastore/image?image=sent_tof", files={"file": upload.open("rb")})
    submit("anna", "sent_tof", phantoms.vessel_label(7))

    arrays, answers = {}, {"labels": {}}
    for model, case in (("tumor", "g5"), ("vessel", "a2_tof")):
        params = json.dumps({"result_extension": ".nii", "save_label": True})
        mask = ask("ben", "POST", f"/infer/{model}?image={case}&output=image", data={"params": params})
        arrays[f"mask {model}"] = np.asarray(nib.Nifti1Image.from_bytes(mask.content).dataobj)
    for case, entry in ask("rita", "GET", "/datastore/?output=all").json()["objects"].items():
        for tag in entry["labels"]:
            info = ask("rita", "GET", "/datastore/label/info", params={"label": case, "tag": tag}).json()
            info["history"] = [past | {"file": Path(past["file"]).name} for past in info["history"]]
            answers["labels"][f"{case} {tag}"] = info
            (file := scratch / "got.nii.gz").write_bytes(
                ask("rita", "GET", "/datastore/label", params={"label": case, "tag": tag}).content
            )
            arrays[f"{case} {tag}"] = np.asarray(nib.load(file).dataobj)
    answers["counted"] = {
        case: one.tag for case, one in workspace.reviews.counted(workspace.studies.catalog.cases.values()).items()
    }
    answers["token"] = clients["rita"].headers["Authorization"]
    assert main(["backup", "studies", "--output", "backup.zip"]) == 0
    assert main(["models", "studies", "--model", "tumor", "--export", "tumor.zip"]) == 0
    np.savez_compressed(frozen / "arrays.npz", **arrays)
    (frozen / "answers.json").write_text(json.dumps(answers))
    for scan in scans:
        scan.unlink()


if __name__ == "__main__":
    assert vessel_tumor.__version__ == "0.5.0"
    with tempfile.TemporaryDirectory() as frozen, tempfile.TemporaryDirectory() as scratch:
        with chdir(frozen):
            freeze(Path(frozen), Path(scratch))
        shutil.make_archive(Path(__file__).with_name("format-5"), "zip", frozen)
