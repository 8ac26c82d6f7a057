"""Fill the studies' disk in the middle of saves, training and promotion. It is a small one, in memory."""

import json
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import requests

from figures import Result, figure
from proofs.department import MINUTES, WEAK, Department
from proofs.members import nifti_bytes
from proofs.moments import MOMENTS, Moment, awaited
from proofs.trial import Trial
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.tasks import VESSEL

SIZE, PAGE = "64m", 4096
MOST_PAGES_FOR_A_SAVE = 100
CLEAR = "disk is full"


def _noise(seed: int, side: int) -> bytes:
    shape = (side,) * 3
    return nifti_bytes(Volume(np.random.default_rng(seed).integers(50, 2000, shape), Grid(shape, np.eye(4))))


class FullDisk:
    def __init__(self, folder: Path, seed: int) -> None:
        self._disk = folder / "disk"
        (self._disk / "tmp").mkdir(parents=True)
        self.department = Department(self._disk / "studies", folder, seed)
        # Uploads pass through the temporary folder, which on most machines is on the same disk.
        self.department.server.environment["TMPDIR"] = str(self._disk / "tmp")
        self.counts: Counter[str] = Counter()

    def _fill(self, pages_left: int = 0) -> None:
        with (self._disk / "filler").open("ab", buffering=0) as file:
            with suppress(OSError):
                while True:
                    file.write(bytes(256 * PAGE))
            file.truncate(file.tell() - pages_left * PAGE)

    @contextmanager
    def _full(self, occasion: str, pages_left: int = 0) -> Iterator[None]:
        self._fill(pages_left)
        self.counts["fillings"] += 1
        yield
        self.department.admin.get("/info/")
        (self._disk / "filler").unlink()
        self.department.inspect(f"after a full disk {occasion}")

    def _validator(self, response: requests.Response, occasion: str) -> None:
        if response.status_code == 507 and CLEAR in response.text:
            self.counts["refusals"] += 1
        elif not response.ok:
            self.department.note("unclear", f"{response.status_code} {response.text}", occasion)

    def _ended_run(self) -> Result:
        admin = self.department.admin
        awaited(lambda: admin.get("/train/").json()["status"] != "RUNNING")
        return admin.run_of(VESSEL)

    def _restart(self) -> None:
        self._fill()
        self.department.restart()
        self.counts["restarts"] += 1

    def with_little_room(self) -> None:
        """One more page each time, until a save fits. So it fails at each write that needs more than those before."""
        for pages in range(MOST_PAGES_FOR_A_SAVE):
            with self._full(occasion := f"with {pages} pages left", pages):
                self._validator(response := self.department.save(self.department.any_case()), occasion)
            if response.ok:
                return
        self.department.note("failed", "no save fitted", "with little room")

    def at(self, moment: Moment) -> None:
        """The process that writes is stopped while the disk is filled."""
        department, training, occasion = self.department, moment.phase in MINUTES, f"when {moment.name}"
        answer = department.interrupt(moment, signal.SIGSTOP, server=not training, trainer=training)
        if not answer:
            raise RuntimeError(f"The moment {occasion} never came.")
        with self._full(occasion):
            for process in department.trainers or [psutil.Process(department.server.process.pid)]:
                process.resume()
            self._validator(answer.result(), occasion)
            if training:
                run = self._ended_run()
                promoted = run["served_version"] != WEAK
                if run["status"] != ("DONE" if promoted else "ERROR") or not (promoted or CLEAR in run["message"]):
                    department.note(
                        "unclear", "{status} with {served_version} served: {message}".format_map(run), occasion
                    )
            if department.live_trainers():
                department.note("trainer", f"a trainer is left {occasion}", occasion)

    def killed_at(self, moment: Moment) -> None:
        """So that the server has something to mend as it starts."""
        if not self.department.interrupt(moment, signal.SIGKILL, server=True, trainer=True):
            raise RuntimeError(f"The moment when {moment.name} never came.")
        awaited(lambda: not self.department.live_trainers())
        with self._full(f"and a kill when {moment.name}"):
            self._restart()

    def by_new_scans(self) -> None:
        """The usual cause. The server starts with a case whose id it cannot store."""
        department, scan = self.department, {"file": ("upload.nii.gz", _noise(0, 128))}
        with self._full("during an upload", pages_left=100):
            self._validator(department.admin.request("PUT", "/datastore/image", files=scan), "during an upload")
        (department.studies / "new.nii.gz").write_bytes(_noise(1, 32))
        with self._full("with a new scan"):
            self._restart()
            self._validator(department.admin.train(VESSEL), "when training is asked for")
        department.admin.request("PUT", "/datastore/image", files=scan).raise_for_status()
        department.admin.get("/datastore/image", image="new")

    def works_again(self) -> bool:
        department = self.department
        saved = department.save(department.any_case()).ok and department.train("promotion").ok
        return saved and self._ended_run()["served"]


def _within_namespace(folder: Path, seed: int) -> Result:
    (folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={SIZE}", "tmpfs", folder / "disk"], check=True)
    disk, recovered = FullDisk(folder, seed), False
    needing_repair = ("the index commits", "the history's file is in place", "a case is prepared")
    with disk.department.at_work():
        disk.with_little_room()
        for moment in MOMENTS:
            disk.at(moment)
            if moment.name in needing_repair:
                disk.killed_at(moment)
        disk.by_new_scans()
        recovered = disk.works_again()
    faults = disk.department.fault_counts()
    figures = [
        figure("times the disk was filled", disk.counts["fillings"]),
        figure("requests refused with 507 and the cause", disk.counts["refusals"], least=1),
        figure("other errors, or runs that misreport their end", faults["unclear"] + faults["failed"], most=0),
        figure("labels or verdicts lost", faults["lost"], most=0),
        figure("labels with another's metadata", faults["mixed"], most=0),
        figure("restarts on a full disk", disk.counts["restarts"], least=len(needing_repair) + 1),
        figure("unusable or unrecorded versions, and stuck runs", faults["model"], most=0),
        figure("trainers or files left behind", faults["trainer"] + faults["debris"], most=0),
        figure("saves, trains and promotes once there is room (1: yes)", recovered, least=1),
    ]
    return {"figures": figures, "faults": disk.department.fault_texts()}


def run(trial: Trial) -> Result:
    """In a mount namespace of its own, which needs no root and goes away with it."""
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __name__, trial.folder, str(trial.seed)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


if __name__ == "__main__":
    print(json.dumps(_within_namespace(Path(sys.argv[1]), int(sys.argv[2]))))
