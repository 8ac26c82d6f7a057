"""Loaded by schemathesis. Its own values rarely name anything, so real ones are mixed in to get past the 404s."""

import json
import os
import random
from functools import lru_cache
from pathlib import Path
from typing import Any

import requests
import schemathesis

from proofs.samples.volumes import LABEL, nifti
from vessel_tumor.active_learning.strategies import STRATEGIES
from vessel_tumor.store.accounts.store import Accounts
from vessel_tumor.tasks import BUILT_IN

# What proofs/api.py has set up.
STAGE = json.loads(os.environ["API_PROOF"])
REAL_SHARE = 0.6
JOBS = {"/train/": "/train/", "/batch/": "/batch/infer", "/scoring/": "/scoring/"}
chance = random.Random(STAGE["seed"])

CASES = ["angio", "angio", "angio2", "glioma", "glioma@flair", "angio@right-handed", STAGE["series"]]
VERSIONS = ["served", "latest", "starter", *STAGE["versions"]]
REAL = {
    **dict.fromkeys(("image", "label", "id", "case", "subject"), CASES),
    **dict.fromkeys(("version", "served"), VERSIONS),
    **dict.fromkeys(("tag", "label_tag"), ("final", "final", "original", "partial", "version_1")),
    "model": ["vessel", "vessel", "tumor"],
    "strategy": list(STRATEGIES),
    "method": ["uncertainty"],
    "study": [STAGE["study"]],
    "sequence": ["unknown", "unknown", "flair", "tof"],
    "plane": ["axial", "coronal", "sagittal"],
    "index": [0, 9],
    "confirm": [1],
    "address": ["", "viewer", "app-config.js", "studies"],
    "username": ["spare"],
    **dict.fromkeys(("password", "new"), (STAGE["password"],)),
}
POINTS = [[[20, 20, 16]], [[0, 0, 0], [47, 47, 31]], [[1e300, 0, 0]], [[1, 2]]]
# The schema has these as one string of JSON, or not at all.
OPTIONS = {
    **{name: REAL[name] for name in ("version", "sequence", "case", "model", "label_tag")},
    **dict.fromkeys(("vessel", "edema", "background", "foreground"), POINTS),
    **dict.fromkeys(("save_label", "result_compress", "skip", "right_handed", "download_ticket", "frames"), (True,)),
    "device": ["cpu", "auto", "cuda:7"],
    "series": ["tof=1", "tof=auto", "flair=99"],
    "sequences": ["flair,t1", ["tof"]],
    "result_extension": [".nii", ".nrrd", ".seg.nrrd", ".mha", ".tif", ".dcm"],
    "result_dtype": ["int8", "int32", "float64"],
    "client_id": ["annotator1", "ohif", "ohif-1"],
    "slices": [1, 100],
    "checked_slices": [[3, 16], [-1], [10**30]],
    "label_info": [[{"name": "vessel", "id": 1}], [{"name": "foreground_scribbles", "id": 1}], [{"name": [], "id": 1}]],
    "selected_label_name": ["vessel"],
    "roi": [[0, 40, 0, 40, 0, 30], [-(10**30), 10**30] * 3],
    "segmentationMeta": [{"status": "approved"}, {"status": "flagged", "approvedBy": 1}, {"status": {}}],
    **dict.fromkeys(("params", "name", "annotator", "agreement", "change", "label"), ("text",)),
}
TRAINING = {"start_from": ["served", "scratch"], "seed": [1], "processes": [1, 999], "minutes": [0.01, 1e-300]}
ODD = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    1e308,
    "",
    " ",
    "\0",
    "../x",
    "é" * 300,
    "\ud800",
    [],
    [[]],
    [None],
    {},
    {"": {}},
]
ODD.append(json.loads("[" * 400 + "]" * 400))
ODD_WORDS = ["x" * 5000, "\0", "..", "../x", "angio@", "@flair", "angio@t1", "*", "9" * 40]


def _ask(method: str, path: str, **arguments: Any) -> Any:
    headers = {"Authorization": f"Bearer {STAGE['token']}"}
    response = requests.request(method, STAGE["url"] + path, headers=headers, timeout=300, **arguments)
    response.raise_for_status()
    return response.json()


@lru_cache(maxsize=1)
def _made(kind: str, _operation: str) -> str:
    """Afresh for each operation, since an earlier one may have ended it."""
    scan = {"files": ("first.nii", nifti())}
    if kind == "session_id":
        return _ask("PUT", "/session/", files=scan)["session_id"]
    if kind == "result":
        return _ask("POST", "/app/results", params={"case": "angio"})["id"]
    return _ask("POST", f"/app/uploads/{_ask('POST', '/app/uploads')['id']}", files=scan)["id"]


def _real_values(name: str, case: schemathesis.Case) -> list[Any]:
    if name in ("session_id", "result", "upload"):
        return [_made(name, case.operation.label)]
    if name == "model" and case.path.startswith("/infer/"):
        return [task + kind for task in ("vessel", *BUILT_IN) for kind in ("", "", "_clicks", "_slices", "_scribbles")]
    if name == "case" and case.method == "DELETE":
        return [STAGE["doomed"]]
    if name == "name" and "/layers/" in case.path:
        return ["mask.nii.gz"]
    if name == "name":
        return STAGE["downloads"] if "{result}" in case.path else ["index.html"]
    if name == "id" and "label" not in case.path:
        return ["scan", "angio"]
    return list(REAL.get(name, ()))


def _options(case: schemathesis.Case) -> str:
    known = TRAINING if case.path.startswith("/train/") else OPTIONS
    names = chance.sample(sorted(known), chance.randint(0, 4))
    if case.path == "/datastore/label" and chance.random() < 0.2:
        return json.dumps({"checked_slices": [3, 16]})
    return json.dumps({name: chance.choice(known[name] if chance.random() < 0.7 else ODD) for name in names})


def _real_body(case: schemathesis.Case) -> dict[str, Any]:
    """As arguments for `requests`."""
    if not (fields := STAGE["fields"].get(case.operation.label)):
        return {"data": _options(case)}
    files = dict.fromkeys(("file", "files"), ("scan.nii", nifti())) | {"label": ("label.nii", nifti(LABEL))}
    if case.path.startswith("/model/"):
        files["file"] = "model.zip", Path(STAGE["model_file"]).read_bytes()
    form = dict.fromkeys(("params", "info"), _options(case)) | {"number": chance.randint(1, 9)}
    form |= {name: chance.choice(REAL[name]) for name in ("username", "password", "new")}
    sent = {name for name in fields if not case.path.startswith("/infer/") or name == "params" or chance.random() < 0.3}
    return {
        "data": {name: value for name, value in form.items() if name in sent},
        "files": {name: file for name, file in files.items() if name in sent},
    }


def _make_real(case: schemathesis.Case, kwargs: dict[str, Any]) -> None:
    query = {}
    for parameter in case.operation.path_parameters:
        if values := _real_values(parameter.name, case):
            case.path_parameters = case.path_parameters | {parameter.name: chance.choice(values)}
    for parameter in case.operation.query:
        name, generated = parameter.name, case.query if isinstance(case.query, dict) else {}
        wanted = parameter.is_required or chance.random() < (0.9 if name in ("image", "case") else 0.2)
        if wanted and (values := _real_values(name, case)):
            query[name] = chance.choice(values if chance.random() < 0.9 else ODD_WORDS)
        elif wanted and name in generated:
            query[name] = generated[name]
    case.query = query
    if case.method in ("POST", "PUT"):
        case.media_type = None
        kwargs |= _real_body(case)


@schemathesis.hook
def before_call(context: schemathesis.HookContext, case: schemathesis.Case, kwargs: dict[str, Any]) -> None:
    kwargs["allow_redirects"] = False
    if chance.random() < REAL_SHARE:
        _make_real(case, kwargs)
    if isinstance(case.query, dict) and case.path.startswith("/train/"):
        case.query = {name: value for name, value in case.query.items() if name != "run_sync"}
    if STAGE["signed_in"]:
        token = STAGE["token"]
        if case.path.startswith("/auth/") and case.method == "POST":
            # These end logins, so they get one of their own, of another admin.
            accounts = Accounts(Path(STAGE["accounts"]))
            token = accounts.new_token(accounts.find("spare"), "login")
        case.headers["Authorization"] = f"Bearer {token}"


@schemathesis.hook
def after_call(context: schemathesis.HookContext, case: schemathesis.Case, response: schemathesis.Response) -> None:
    entry = {"operation": case.operation.label, "status": response.status_code}
    if response.status_code >= 500:
        sent = response.request
        entry["fault"] = f"{sent.method} {sent.path_url[:200]} {str(sent.body)[:300]}: {response.content[:200]}"
    with Path(STAGE["answers"]).open("a") as log:
        print(json.dumps(entry), file=log)
    if case.method == "POST" and response.status_code == 200:
        for stop in (stop for start, stop in JOBS.items() if case.path.startswith(start)):
            _ask("DELETE", stop)
