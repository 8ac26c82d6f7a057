"""Install the project as a user would, and run it outside the checkout: not as root, and from read-only files."""

import argparse
import json
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import requests

REPOSITORY = Path(__file__).resolve().parents[1]
PACKAGE = "apps/vessel_tumor"
PAGES = ("/app/", "/ohif/", "/ohif/mode.js")
PATIENCE_SECONDS = 300
FROM_PYTHON = """
import json, sys, vessel_tumor
assert not {"torch", "numpy"} & {*sys.modules}, "Importing the package is not light."
from pathlib import Path
import nibabel, SimpleITK
result = vessel_tumor.segment("studies/glioma3", model="tumor")
result.save("from_python.nii.gz")
paths = {name: next(Path("studies/glioma3").glob(f"*{name}.nii*")) for name in ("t1", "t1c", "t2", "flair")}
for read in (nibabel.load, SimpleITK.ReadImage):
    again = vessel_tumor.segment({name: read(path) for name, path in paths.items()})
    assert again.volumes_ml == result.volumes_ml, f"{read.__module__} gives other volumes."
label = nibabel.load("studies/glioma1/glioma1_seg.nii.gz")
drawn = vessel_tumor.measure("studies/glioma1").volumes_ml["whole_tumor"]
assert abs(drawn - (label.get_fdata() > 0).sum() * 1.5**3 / 1000) < 0.01, "A label has another volume."
changes = vessel_tumor.compare("studies/glioma1", "studies/glioma1", repeats=2)
assert [lesion["status"] for lesion in changes.lesions] == ["stable"], "One scan differs from itself."
changes.save("changes")
print(json.dumps(result.volumes_ml))
"""
# Root may write to anything. In a user namespace of its own it may not, and can still read a Python under /root.
UNPRIVILEGED = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"check_install: {fault}")


def output_of(*command: object, **options: Any) -> str:
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
    require(result.returncode == 0, f"`{' '.join(map(str, command))}` failed.\n{result.stdout}")
    return result.stdout.strip()


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"Waited in vain for {what}.")
        time.sleep(0.3)


def install(environment: Path, scratch: Path, clean_python: str | None, from_git: bool) -> Path:
    """Gives the installed package's folder."""
    source = f"git+{REPOSITORY.as_uri()}"
    if not from_git:
        output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, REPOSITORY)
        source = str(next(scratch.glob("*.whl")))
    python = environment / "bin" / "python"
    if clean_python:
        output_of(clean_python, "-m", "venv", environment)
        output_of(python, "-m", "pip", "install", source)
        output_of(python, "-m", "pip", "check")
    else:
        output_of(sys.executable, "-m", "venv", "--without-pip", environment)
        output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    package = next(environment.glob("lib/*/site-packages")) / "vessel_tumor"
    if not clean_python:
        (package.parent / "borrowed.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    imported = output_of(python, "-I", "-c", "import vessel_tumor; print(vessel_tumor.__path__[0])")
    require(Path(imported) == package, f"The package is imported from {imported}.")
    return package


def content_faults(package: Path, source: Path) -> list[str]:
    """How what pip installed differs from the files that git tracks under `source`."""
    tracked = set(filter(None, output_of("git", "-C", source, "ls-files", "-z").split("\0")))
    files = (path for path in package.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
    installed = {path.relative_to(package).as_posix() for path in files}
    changed = {name for name in tracked & installed if (package / name).read_bytes() != (source / name).read_bytes()}
    faults = {"is missing": tracked - installed, "is not tracked": installed - tracked, "differs": changed}
    return [f"{name} {fault}" for fault, names in faults.items() for name in sorted(names)]


@contextmanager
def read_only(folder: Path) -> Iterator[None]:
    output_of("chmod", "-R", "a-w", folder)
    try:
        may_write = subprocess.run([*UNPRIVILEGED, "test", "-w", folder]).returncode == 0
        require(not may_write, f"{folder} is still writable.")
        yield
    finally:
        output_of("chmod", "-R", "u+w", folder)


class Installed:
    """The command, with a home of its own and without its environment on PATH."""

    def __init__(self, environment: Path, home: Path) -> None:
        self._command = [*UNPRIVILEGED, str(environment / "bin" / "vessel-tumor")]
        self._python = [*UNPRIVILEGED, str(environment / "bin" / "python"), "-I"]
        variables = {"HOME": str(home), "USER": "user", "PATH": os.defpath, "OMP_NUM_THREADS": "1"}
        self._options: dict[str, Any] = {"cwd": home, "env": variables}
        self._session = requests.Session()
        self._session.trust_env = False
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]

    def run(self, words: str, typed: str = "") -> str:
        return output_of(*self._command, *words.split(), input=typed, **self._options)

    def run_python(self, code: str) -> str:
        return output_of(*self._python, "-c", code, **self._options)

    @contextmanager
    def serving(self, studies: str) -> Iterator[psutil.Process]:
        words = ["serve", studies, "--port", str(self._port), "--draft-ahead", "off", "--auto-train", "off"]
        with subprocess.Popen([*self._command, *words], **self._options) as server:
            try:
                wait_for(lambda: self._is_up(server), "the server")
                yield psutil.Process(server.pid)
            finally:
                server.kill()

    def _is_up(self, server: subprocess.Popen[bytes]) -> bool:
        require(server.poll() is None, "The server ended.")
        with suppress(requests.ConnectionError):
            return self.ask("GET", "/health").ok
        return False

    def ask(self, method: str, path: str, **arguments: Any) -> requests.Response:
        url = f"http://127.0.0.1:{self._port}{path}"
        response = self._session.request(method, url, timeout=PATIENCE_SECONDS, **arguments)
        require(response.ok, f"{method} {path} gave {response.status_code}: {response.text}")
        return response


def is_training(app: Installed) -> bool:
    job = app.ask("GET", "/train/").json()
    require(job["status"] == "RUNNING", f"Training ended: {job}")
    return any("training Dice" in line for line in job["details"])


def has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def use(app: Installed) -> None:
    app.run("demo studies")
    app.run("slicer-module slicer")
    app.run_python("import pathlib; assert pathlib.Path('slicer/VesselTumorLib/scene.py').exists()")
    report = json.loads(app.run("segment studies/glioma3 --model tumor --output mask.nii.gz"))
    require(any(report["volumes_ml"].values()), f"`segment` found no tumour: {report}")
    volumes = json.loads(app.run_python(FROM_PYTHON))
    require(volumes == report["volumes_ml"], f"Python and the command disagree: {volumes}, {report}")
    with app.serving("studies") as server:
        app.ask("POST", "/train/vessel", json={"minutes": 10})
        clicks = {"params": json.dumps({"edema": [[32, 36, 28]]})}
        for model, case, form in (("vessel", "angio3_tof", {}), ("tumor_clicks", "glioma3", clicks)):
            result = app.ask("POST", f"/infer/{model}", params={"image": case, "output": "json"}, data=form).json()
            require(any(result["volumes_ml"].values()), f"{model} found nothing: {result}")
        for page in PAGES:
            app.ask("GET", page)
        wait_for(lambda: is_training(app), "training to take a step")
        app.run("users add studies admin1 --role admin", secrets.token_hex())
        app.ask("GET", "/auth/login")
        processes = [server, *server.children(recursive=True)]
        server.terminate()
        wait_for(lambda: all(map(has_ended, processes)), "SIGTERM to end the server and its trainer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clean", metavar="PYTHON", help="install the dependencies too, in place of borrowing ours")
    parser.add_argument("--git", action="store_true", help="install the last commit by git+file://, not a wheel")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the environment here, and leave it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        environment = (args.keep or scratch / "environment").resolve()
        package = install(environment, scratch, args.clean, args.git)
        faults = content_faults(package, REPOSITORY / PACKAGE)
        require(not faults, f"The installed package is not the checkout's: {'; '.join(faults)}.")
        with read_only(environment):
            use(Installed(environment, scratch))
    print("The installed package holds the tracked files, segments, serves, trains and stops.")


if __name__ == "__main__":
    main()
