"""The same requests with some cases and with ten times as many, half of them labelled."""

import gzip
import time
from collections.abc import Callable
from pathlib import Path

import requests

from figures import Result, figure
from harness import PlainServer
from proofs.gliomas import Glioma
from proofs.members import Member, nifti_bytes
from proofs.trial import Trial
from vessel_tumor.admin.demo import tumor_phantom
from vessel_tumor.imaging.labels import Label
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR

FACTOR = 10
# Work that is just proportional to the cases measures a little over or under the factor. A square would give 100.
MOST_RATIO = 12
REPEATS = 9
SHAPE = (16, 18, 16)
DESCRIPTION = slice(148, 228)


def _copy(source: Path, target: Path, case: str) -> None:
    """With the case's name in its header, since like headers are parsed only once."""
    content = bytearray(gzip.decompress(source.read_bytes()))
    content[DESCRIPTION] = case.encode().ljust(DESCRIPTION.stop - DESCRIPTION.start, b"\0")
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(gzip.compress(content, 1))


def _lay_out(studies: Path, glioma: Glioma, count: int) -> None:
    """A quarter come with a label. Another quarter have a copy of one saved label, with its record and history."""
    glioma.add_to(studies, "case1")
    workspace = Workspace(studies)
    case = workspace.studies.view("case1").case
    workspace.labels.save(case, "final", Label(TUMOR, glioma.label, case.reference), {"annotator": "annotator1"})
    saved = studies / "labels" / "final" / "case1.nii.gz"
    with workspace.database.writing() as connection:
        for number in range(2, count + 1):
            name = f"case{number}"
            for part, path in glioma.files.items():
                if part != "seg" or number % 4 == 3:
                    _copy(path, studies / name / f"{name}_{part}.nii.gz", name)
            if number % 4 == 1:
                _copy(saved, saved.with_name(f"{name}.nii.gz"), name)
                connection.execute("INSERT INTO label_info SELECT ?, tag, info FROM label_info LIMIT 1", (name,))
                columns = "NULL, ?, tag, file, saved_at, info"
                connection.execute(f"INSERT INTO label_history SELECT {columns} FROM label_history LIMIT 1", (name,))


def _least_seconds(send: Callable[[], requests.Response]) -> float:
    """The others may have shared the interpreter with the server's background ranking."""

    def once() -> float:
        started = time.monotonic()
        send().raise_for_status()
        return time.monotonic() - started

    return min(once() for _ in range(REPEATS))


def _measured(folder: Path, glioma: Glioma, count: int) -> dict[str, float]:
    _lay_out(folder / "studies", glioma, count)
    # Scoring thousands of cases in the background would be timed with the requests.
    server, label = PlainServer(folder / "studies", folder, draft_ahead="off"), nifti_bytes(glioma.label)
    member, unlabelled = Member(server, "annotator1", "annotator"), (f"case{one}" for one in range(2, count + 1, 2))
    started = time.monotonic()
    with server:
        status = member.get("/info/").json()["datastore"]
        seconds = {"start-up": time.monotonic() - started}
        if (status["total"], status["completed"]) != (count, (count + 1) // 2):
            raise RuntimeError(f"Of {count} cases, half are labelled, but the server says {status}.")
        requests_timed = {
            "listing": lambda: member.request("GET", "/datastore/?output=all"),
            "looking for new files": lambda: member.request("POST", "/reload"),
            "/info": lambda: member.request("GET", "/info/"),
            "next sample": lambda: member.request("POST", "/activelearning/auto", json={"skip": True}),
            "saving": lambda: member.submit(TUMOR, next(unlabelled), label),
        }
        return seconds | {name: _least_seconds(send) for name, send in requests_timed.items()}


def run(trial: Trial) -> Result:
    glioma = Glioma.written(trial.folder / "glioma", *tumor_phantom(trial.seed, SHAPE))
    counts = trial.few_cases, FACTOR * trial.few_cases
    few, many = (_measured(trial.folder / str(count), glioma, count) for count in counts)
    figures = [
        figure(
            f"{name}: {many[name]:.3g} s for {counts[1]} cases, over {few[name]:.3g} s for {counts[0]}",
            many[name] / few[name],
            most=MOST_RATIO,
        )
        for name in few
    ]
    return {"figures": figures, "few": few, "many": many}
