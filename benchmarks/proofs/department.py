"""A server with accounts and a few small angiograms, which can be interrupted at any moment and then inspected."""

import random
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests
import torch

from harness import PlainServer
from proofs.ledger import Ledger
from proofs.members import Member, nifti_bytes
from proofs.moments import WATCHED_FOLDERS, Moment, awaited, signal_at
from vessel_tumor.admin.demo import vessel_phantom
from vessel_tumor.learning.model import Model
from vessel_tumor.store.database import INDEX, Database
from vessel_tumor.store.models.versions import SHIPPED_STARTERS, VersionStore
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import VESSEL

# The starter does well enough on these phantoms for one training step to be promoted.
PHANTOMS, SHAPE = range(4, 8), (48, 48, 48)
# Untrained, so that every run beats it and is promoted.
WEAK = "v1"
MINUTES = {"training": 0.3, "promotion": 0.01}


class Department:
    def __init__(self, studies: Path, logs: Path, seed: int, server: type[PlainServer] = PlainServer) -> None:
        self.studies, self._random = studies, random.Random(seed)
        self._labels = {}
        studies.mkdir(parents=True)
        for number in PHANTOMS:
            scan, self._labels[f"angio{number}"] = vessel_phantom(number, SHAPE)
            (studies / f"angio{number}.nii.gz").write_bytes(nifti_bytes(scan))
        versions = Workspace(studies).versions
        card = versions.get(VESSEL).card.model_copy(update={"int8_dice_lost": None})
        versions.add(VESSEL, card, Model(VESSEL, card.recipe, torch.device("cpu"), None).serialised())
        for folder in WATCHED_FOLDERS:
            (studies / folder).mkdir(parents=True, exist_ok=True)
        # Background work would write to the index too, and set off a signal that is meant for a save.
        self.server = server(studies, logs, draft_ahead="off", auto_train="off")
        self.server.environment["OMP_NUM_THREADS"] = "1"
        self.annotators = [Member(self.server, f"annotator{number}", "annotator") for number in (1, 2, 3)]
        self.admin = Member(self.server, "admin1", "admin")
        self.ledger = Ledger(VESSEL, self.admin)
        self.trainers: list[psutil.Process] = []
        # By description, so that a fault which stays is counted once.
        self._faults: dict[str, tuple[str, str]] = {}

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """With every case labelled. An error that ends the work early is a fault too."""
        try:
            with self.server:
                for case in self._labels:
                    self.save(case).raise_for_status()
                yield
        except (RuntimeError, requests.RequestException) as error:
            self.note("failed", str(error)[-2000:], "the end")

    def note(self, kind: str, fault: str, occasion: str) -> None:
        self._faults.setdefault(fault, (kind, f"{occasion}: {fault}"))

    def fault_counts(self) -> Counter[str]:
        return Counter(kind for kind, _ in self._faults.values())

    def fault_texts(self) -> list[str]:
        return [text for _, text in self._faults.values()]

    def any_case(self) -> str:
        return self._random.choice(list(self._labels))

    def save(self, case: str) -> requests.Response:
        return self.ledger.submit(self._random.choice(self.annotators), case, self._labels[case])

    def approve(self, case: str, mark: int) -> requests.Response:
        return self.ledger.review(self.admin, case, approving=mark)

    def train(self, phase: str) -> requests.Response:
        # Not through a Workspace: while one is open, a server clears no debris.
        folder = self.server.workspace
        VersionStore(folder / "models", Database(folder / INDEX), SHIPPED_STARTERS).serve(VESSEL, WEAK)
        return self.admin.train(VESSEL, minutes=MINUTES[phase], start_from="starter")

    def interrupt(self, moment: Moment, number: int, *, server: bool, trainer: bool) -> Future | None:
        """Sends the signal at that moment of new work. Gives the answer to its request, or None if it never came."""
        case, writer = self.any_case(), psutil.Process(self.server.process.pid)
        pids = [writer.pid] * server
        self.save(case).raise_for_status()
        # A verdict is taken only for the label that its reviewer last opened.
        self.admin.get("/datastore/label", label=case)
        mark, client, self.trainers = self.ledger.stored(case)["mark"], ThreadPoolExecutor(1), []
        if moment.phase != "verdict" and self._random.random() < 0.5:
            self.approve(case, mark).raise_for_status()
        work = {"save": lambda: self.save(case), "verdict": lambda: self.approve(case, mark)}
        answers = []

        def begin() -> None:
            if not answers:
                answers.append(client.submit(work.get(moment.phase, lambda: self.train(moment.phase))))

        if moment.phase in MINUTES or not moment.events:
            begin()
            answers[0].result().raise_for_status()
        if moment.phase in MINUTES:
            self.trainers = (writer,) = awaited(writer.children)
            pids += [writer.pid] * trainer
        if moment.events:
            came = signal_at(self.studies, moment.events, writer, dict.fromkeys(pids, number), begin)
            return answers[0] if came else None
        for pid in pids:
            psutil.Process(pid).send_signal(number)
        return answers[0]

    def live_trainers(self) -> list[psutil.Process]:
        live = []
        for process in self.trainers:
            with suppress(psutil.NoSuchProcess):
                # It shows as a zombie once its first thread has ended, but holds its locks until the last has.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    live.append(process)
        return live

    def restart(self) -> None:
        self.server.__exit__()
        self.server.__enter__()

    def inspect(self, occasion: str) -> None:
        for fault in self._debris():
            self.note("debris", fault, occasion)
        for kind, fault in self.ledger.faults():
            self.note(kind, fault, occasion)
        for fault in self._model_faults():
            self.note("model", fault, occasion)

    def _debris(self) -> Iterator[str]:
        folder = self.server.workspace
        named = {Path(one["file"]) for case in self._labels for one in self.ledger.stored(case)["history"]}
        left = {*self.studies.rglob(".*"), *folder.glob("scratch/*"), *folder.glob("history/*")} - named - {folder}
        yield from (f"{path.relative_to(self.studies)} was left behind" for path in left)

    def _model_faults(self) -> Iterator[str]:
        run = self.admin.run_of(VESSEL)
        if run.get("status") == "RUNNING":
            yield f"a run that has ended is reported as running: {run['message']}"
        for version in ("served", "latest"):
            if not (response := self.admin.draft(VESSEL, self.any_case(), version=version)).ok:
                yield f"the {version} version gives no draft: {response.text}"
        promotions = self.admin.get("/audit/", user="server:training").json()
        if (served := run["served_version"]) not in (
            WEAK,
            *(entry["detail"] for entry in promotions),
        ) and self.trainers:
            yield f"{served} is served, and the audit trail does not say so"
