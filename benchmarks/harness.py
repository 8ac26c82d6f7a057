"""The real server, the stock client and the real scans, for benchmarks and tests.

The client and the accounts are imported on use, because a bare training host lacks their packages.
"""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import requests

from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.database import ACCOUNTS
from vessel_tumor.store.locations import default_workspace

REPOSITORY = Path(__file__).resolve().parents[1]
SCANS = Path(os.environ.get("VESSEL_TUMOR_SCANS", REPOSITORY.parent / "shared" / "data"))
START_SECONDS = 180
PASSWORD = secrets.token_hex()


def unpack(folder: Path, *prefixes: str) -> Path:
    subprocess.run([sys.executable, SCANS / "unpack.py", folder, *prefixes], check=True, stdout=subprocess.DEVNULL)
    return folder


def glioma_split(name: str) -> list[str]:
    return json.loads((SCANS / "splits.json").read_bytes())["glioma"][name]


def voxels_of(path: Path | str) -> np.ndarray:
    return np.asanyarray(nib.load(path).dataobj)


def slices_reversed(image: nib.Nifti1Image) -> nib.Nifti1Image:
    return image.as_reoriented(np.array([[0, 1], [1, 1], [2, -1]]))


def dice(first: np.ndarray, second: np.ndarray) -> float:
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(first & second) / total if total else 1.0


class Server:
    """The admin's command, bound to loopback. Unless asked, it drafts nothing ahead, so a request does all its work."""

    def __init__(self, studies: Path, scratch: Path, **conf: str) -> None:
        from monailabel.client import MONAILabelClient

        self.studies, self.scratch = studies, scratch
        scratch.mkdir(parents=True, exist_ok=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = MONAILabelClient(self.url, tmpdir=str(scratch), client_id="user-xyz")
        self.environment: dict[str, str] = {}
        self.log = scratch / "server.log"
        self.workspace = Path(conf.get("workspace") or default_workspace(studies))
        self.command = [*self._command(conf), "--host", "127.0.0.1", "--port", str(self.port)]

    def _command(self, conf: dict[str, str]) -> list[str]:
        command = ["monailabel", "start_server", "--app", "apps/vessel_tumor", "--studies", str(self.studies)]
        conf = {"draft_ahead": "false"} | conf
        return command + [word for key, value in conf.items() for word in ("--conf", key, value)]

    def _launch(self, environment: dict[str, str]) -> subprocess.Popen:
        with self.log.open("ab") as log:
            return subprocess.Popen(self.command, cwd=REPOSITORY, env=environment, stdout=log, stderr=log)

    def __enter__(self) -> Self:
        # The monailabel script runs the first python on PATH.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.process = self._launch(os.environ | {"PATH": path} | self.environment)
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("GET", "/health").raise_for_status()
                return self
            except requests.ConnectionError:
                time.sleep(0.1)
        self.__exit__()
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()}")

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def peak_gigabytes(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0]) * 1024 / 1e9

    def add_account(self, name: str, role: str) -> str:
        """Its password is PASSWORD. Gives a personal token."""
        from vessel_tumor.store.accounts.store import Accounts

        self.workspace.mkdir(parents=True, exist_ok=True)
        accounts = Accounts(self.workspace / ACCOUNTS)
        return accounts.new_token(accounts.add(name, Role[role.upper()], PASSWORD), "personal")

    def request(self, method: str, path: str, token: str = "", **arguments: Any) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False
            session.headers.update({"Authorization": f"Bearer {token}"} if token else {})
            return session.request(method, self.url + path, timeout=300, **arguments)

    def submit_like_slicer(self, case: str, masks: dict[str, np.ndarray], affine: np.ndarray) -> None:
        """Number voxels by position among all models' labels, and reverse the slices, as Slicer 5.8 may."""
        names = self.client.info()["labels"]
        voxels = np.zeros(next(iter(masks.values())).shape, np.int16)
        for name, mask in masks.items():
            voxels[mask] = names.index(name) + 1
        path = self.scratch / f"{os.urandom(4).hex()}.nii.gz"
        nib.save(slices_reversed(nib.Nifti1Image(voxels, affine)), path)
        label_info = [{"name": name, "idx": index + 2} for index, name in enumerate(names)]
        self.client.save_label(case, str(path), params={"label_info": label_info})

    def finished_training(self) -> dict[str, Any]:
        while (status := self.client.train_status())["status"] in ("SUBMITTED", "RUNNING"):
            time.sleep(0.5)
        return status


class PlainServer(Server):
    """`vessel-tumor serve` with its own defaults. It starts sooner than the launcher."""

    def _command(self, conf: dict[str, str]) -> list[str]:
        options = [word for key, value in conf.items() for word in (f"--{key.replace('_', '-')}", value)]
        return ["vessel-tumor", "serve", str(self.studies), *options]
