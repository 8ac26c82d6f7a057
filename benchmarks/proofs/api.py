"""Schemathesis against every route of a real server, as an admin and with no token."""

import copy
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from fastapi.openapi.utils import get_openapi

from dicom_writer import write_study
from figures import Result, figure
from harness import PASSWORD, PlainServer, Server
from proofs.samples.volumes import AFFINE, LABEL, SCAN, nifti
from proofs.trial import Trial
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.server.api import ROUTES
from vessel_tumor.store.database import ACCOUNTS

Schema = dict[str, Any]
# The one patient who may be deleted.
DOOMED = "leaving"
# These read a JSON body that the schema does not describe.
WITH_OPTIONS = ("/train/", "/batch/infer/", "/activelearning")
# These take so many options that they get several times as many requests.
RICH, RICH_FACTOR = "^(POST /infer/|POST /activelearning/.|PUT /datastore/(label|image/info))", 8


def _with_unlisted_routes(served: Schema) -> Schema:
    """The server's own schema, and the aliases, pages and viewer's routes that it leaves out."""
    routes = [copy.copy(route) for module in ROUTES for route in module.router.routes if not route.include_in_schema]
    for route in routes:
        route.include_in_schema = True
    unlisted = get_openapi(title="unlisted", version="0", routes=routes)
    for path, operations in unlisted["paths"].items():
        served["paths"].setdefault(path, {}).update(operations)
    served["components"]["schemas"] |= unlisted["components"]["schemas"]
    return served


def _form_fields(schema: Schema) -> dict[str, list[str]]:
    """By operation. Empty for one with no form."""
    fields: dict[str, list[str]] = {}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            bodies = operation.get("requestBody", {}).get("content", {}).values()
            forms = (schema["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]] for body in bodies)
            fields[f"{method.upper()} {path}"] = [name for form in forms for name in form["properties"]]
    return fields


def _describe_options(schema: Schema) -> None:
    for path, operations in schema["paths"].items():
        if path.startswith(WITH_OPTIONS) and "post" in operations:
            operations["post"]["requestBody"] = {"content": {"application/json": {"schema": {"type": "object"}}}}


def _write_studies(studies: Path) -> tuple[str, str]:
    """Gives the UIDs of the DICOM study and of its series."""
    study, series = write_study(studies / "dicom", {"tof": (SCAN, AFFINE)})
    for name, voxels in {"angio": SCAN, "angio_seg": LABEL, "angio2": SCAN[::-1], DOOMED: SCAN[:, ::-1]}.items():
        (studies / f"{name}.nii").write_bytes(nifti(voxels))
    sequences, label = tumor_phantom(1, (40, 44, 40))
    for name, volume in (sequences | {"seg": label}).items():
        write_volume(studies / f"glioma_{name}.nii", volume)
    return study, series["tof"]


def _fuzzed(folder: Path, stage: dict[str, Any], examples: int) -> tuple[list[dict[str, Any]], list[str]]:
    """Every answer, and what schemathesis itself objects to."""
    name = "admin" if stage["signed_in"] else "stranger"
    answers, log = folder / f"{name}.jsonl", folder / f"{name}.log"
    (folder / "schemathesis.toml").write_text(
        f"generation.max-examples = {examples}\n"
        f"[[operations]]\ninclude-name-regex = '{RICH}'\ngeneration.max-examples = {examples * RICH_FACTOR}\n"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", folder / "schema.json", "--url", stage["url"]]
    command += [
        "--checks",
        "not_a_server_error",
        "--phases",
        "coverage,fuzzing",
        "--continue-on-failure",
        "--no-shrink",
    ]
    command += ["--seed", str(stage["seed"]), "--generation-database", "none"]
    command += ["--request-timeout", "120", "--suppress-health-check", "all", "--warnings", "off", "--no-color"]
    environment = os.environ | {
        "SCHEMATHESIS_HOOKS": "proofs.api_hooks",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "NO_PROXY": "*",
        "API_PROOF": json.dumps(stage | {"answers": str(answers)}),
    }
    with log.open("w") as output:
        status = subprocess.run(command, cwd=folder, env=environment, stdout=output, stderr=output).returncode
    entries = [json.loads(line) for line in answers.read_text().splitlines()]
    return entries, [f"schemathesis exits with {status}: see {log}"] * bool(status)


def _staged(server: Server, folder: Path) -> dict[str, Any]:
    """Two admins, a trained version, and what the hooks need to know of them."""
    token = server.add_account("admin1", "admin")
    server.add_account("spare", "admin")

    def ask(method: str, path: str, **arguments: Any) -> Any:
        (response := server.request(method, path, token, **arguments)).raise_for_status()
        return response

    schema = _with_unlisted_routes(ask("GET", "/openapi.json").json())
    fields = _form_fields(schema)
    _describe_options(schema)
    (folder / "schema.json").write_text(json.dumps(schema))
    (folder / "model.zip").write_bytes(ask("GET", "/model/file/vessel").content)
    ask("POST", "/train/vessel?run_sync=true", json={"minutes": 0.02})
    return {
        "url": server.url,
        "token": token,
        "password": PASSWORD,
        "doomed": DOOMED,
        "accounts": str(server.workspace / ACCOUNTS),
        "fields": fields,
        "model_file": str(folder / "model.zip"),
        "versions": [ask("GET", f"/model/info/vessel?version={name}").json()["id"] for name in ("starter", "latest")],
        "downloads": [one["file"] for one in ask("POST", "/app/results?case=angio").json()["downloads"]],
    }


def run(trial: Trial) -> Result:
    study, series = _write_studies(studies := trial.folder / "studies")
    with PlainServer(studies, trial.folder / "client", auto_train="off", draft_ahead="off") as server:
        stage = _staged(server, trial.folder) | {"study": study, "series": series, "seed": trial.seed}

        def cases() -> set[str]:
            return {*server.request("GET", "/datastore/?output=all", stage["token"]).json().get("objects", ())}

        before = cases()
        admin, complaints = _fuzzed(trial.folder, stage | {"signed_in": True}, trial.api_examples)
        stranger, more = _fuzzed(trial.folder, stage | {"signed_in": False}, max(1, trial.api_examples // 10))
        lost = before - cases() - {DOOMED}
        afterwards = server.request("POST", "/infer/vessel?image=angio2&output=json", stage["token"]).status_code

    statuses: dict[str, Counter[int]] = defaultdict(Counter)
    for entry in admin:
        statuses[entry["operation"]][entry["status"]] += 1
    operations, faults = stage["fields"], [entry["fault"] for entry in admin + stranger if "fault" in entry]
    carried_out = {name for name in operations if any(status < 400 for status in statuses[name])}
    return {
        "figures": [
            figure("Operations", len(operations)),
            figure("Operations never sent", sum(not statuses[name] for name in operations), most=0),
            figure("Operations carried out at least once, %", 100 * len(carried_out) / len(operations), least=80),
            figure("Requests as an admin", len(admin)),
            figure("Of those, carried out, %", 100 * sum(one["status"] < 400 for one in admin) / len(admin), least=20),
            figure("Requests with no token", len(stranger)),
            figure("5xx answers", len(faults), most=0),
            figure("Runs that schemathesis failed", len(complaints + more), most=0),
            figure("Tracebacks in the log", server.log.read_text().count("Traceback"), most=0),
            figure("Cases lost, or no mask afterwards", len(lost) + (afterwards != 200), most=0),
        ],
        "faults": [*faults, *complaints, *more],
        "never_carried_out": sorted(operations.keys() - carried_out),
        "statuses": {
            "admin": Counter(one["status"] for one in admin),
            "no token": Counter(one["status"] for one in stranger),
            "admin, by operation": statuses,
        },
    }
