"""Damaged, wrongly named and explosive files, by every way in, on a server whose memory is capped."""

import gzip
import re
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil

from dicom_writer import write_study
from figures import Result, figure
from harness import PlainServer, Server
from proofs.samples.dicom import bad_dicom, bad_segs, harmless_dicom
from proofs.samples.models import bad_models
from proofs.samples.sample import Sample
from proofs.samples.volumes import AFFINE, LABEL, SCAN, bad_volumes, harmless_volumes, nifti
from proofs.trial import Trial
from proofs.ways_in import WaysIn
from vessel_tumor.store.files import sha256

# Beyond what the server holds once it has segmented a scan. Most bombs unpack to four times this.
ALLOWANCE = 512 << 20
COMMAND_MEMORY = 1536 << 20
# Of the server's processor time, and by the clock, which other programs slow.
MOST_WORK_SECONDS, SLOWEST_SECONDS = 3, 20
# What any request may change: databases, logs, drafts, removed uploads, and the page's uploads, which expire.
EXPECTED = re.compile(r"\.sqlite|\.lock$|\.log$|\.vessel_tumor/(drafts|trash|page)/")
FOR_COMMANDS = ("NIfTI of 2 GiB of zeros", ".mha with changed bytes", "zip with ../ paths", "a head of 1.2 m")


def _files(folder: Path) -> dict[str, str]:
    return {str(path): sha256(path) for path in folder.rglob("*") if not EXPECTED.search(str(path)) and path.is_file()}


def _mask(server: Server, name: str, content: bytes) -> np.ndarray | None:
    """Along the world's axes."""
    options = {"params": '{"result_extension": ".nii.gz"}'}
    response = server.request("POST", "/infer/vessel?output=image", data=options, files={"file": (name, content)})
    if not response.ok:
        return None
    return np.asanyarray(
        nib.as_closest_canonical(nib.Nifti1Image.from_bytes(gzip.decompress(response.content))).dataobj
    )


def _peak_megabytes(pid: int) -> float:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) / 1024


def _command(*words: object) -> tuple[int, str]:
    command = ["prlimit", f"--data={COMMAND_MEMORY}", sys.executable, "-m", "vessel_tumor.cli", *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    return done.returncode, done.stdout


def _command_faults(folder: Path, samples: list[Sample]) -> list[str]:
    """`segment` on a few, and `check` on a folder of all that are wrong in themselves."""
    faults = []
    for title in FOR_COMMANDS:
        (sample,) = (sample for sample in samples if sample.title == title)
        path, mask = sample.written_to(folder / title.replace("/", "")), folder / "mask.nii.gz"
        status, said = _command("segment", path, "--model", sample.model, "--output", mask)
        if status != 1 or "Traceback" in said or not re.search(sample.cause, said) or mask.exists():
            faults.append(f"segment, {title}: exit {status}, {said[-300:]}")
    scans = {f"p{number:03}x": sample for number, sample in enumerate(samples) if sample.role in ("scan", "blank")}
    for name, sample in scans.items():
        sample.written_to(folder / "all" / name)
    status, said = _command("check", folder / "all")
    if status != 1 or "Traceback" in said:
        faults.append(f"check: exit {status}, {said[-300:]}")
    lines = said.splitlines()
    # A DICOM case is listed by its UID.
    by_uid = [line for line in lines if line[:1].isdigit()]
    for name, sample in scans.items():
        if not any(re.search(sample.cause, line) for line in [line for line in lines if name in line] or by_uid):
            faults.append(f"check, {sample.title}: it does not say {sample.cause!r}")
    return faults


def run(trial: Trial) -> Result:
    studies, outside = trial.folder / "studies", trial.folder / "outside"
    outside.mkdir()
    study, _ = write_study(studies / "dicom", {"tof": (SCAN, AFFINE)})
    for name in ("labelled", "unlabelled"):
        (studies / f"{name}.nii").write_bytes(nifti())
    samples = [*bad_volumes(outside), *bad_dicom(outside), *bad_segs(studies / "dicom")]
    harmless = harmless_volumes() | harmless_dicom(outside)

    with PlainServer(studies, trial.folder / "client", auto_train="off", draft_ahead="off") as server:
        ways = WaysIn(server, "labelled", "unlabelled", f"{study}_tof")
        label = {"label": ("label.nii", nifti(LABEL))}
        server.request("PUT", "/datastore/label?image=labelled", files=label).raise_for_status()
        samples += bad_models(server.request("GET", "/model/file/vessel").content)
        clean = _mask(server, "scan.nii", nifti())
        assert clean is not None and clean.any()
        process, before = psutil.Process(server.process.pid), _files(trial.folder)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + ALLOWANCE,) * 2)
        usual_megabytes = _peak_megabytes(process.pid)

        unrefused, times, work = [], {}, {}
        for sample in samples:
            for way, cause in ways.for_sample(sample):
                attempt = f"{way.__name__}, {sample.title}"
                started, worked = time.monotonic(), sum(process.cpu_times())
                if not (answer := way(sample)).refuses(cause):
                    unrefused.append(f"{attempt}: {answer.status} {answer.reason[:300]}")
                times[attempt], work[attempt] = time.monotonic() - started, sum(process.cpu_times()) - worked
        added_megabytes = _peak_megabytes(process.pid) - usual_megabytes
        sound = harmless | {"clean afterwards.nii": nifti()}
        unlike = [name for name, content in sound.items() if not np.array_equal(_mask(server, name, content), clean)]
        changed = sorted({path for path, _ in before.items() ^ _files(trial.folder).items()})
    commands = _command_faults(trial.folder / "commands", samples)
    slow = [f"{attempt}: {seconds:.1f} s" for attempt, seconds in work.items() if seconds > MOST_WORK_SECONDS]
    return {
        "figures": [
            figure("Bad files", len(samples)),
            figure("Attempts, over every way in", len(times)),
            figure("Not refused with their cause", len(unrefused), most=0),
            figure("Median refusal, ms", 1000 * np.median(list(times.values()))),
            figure("Slowest refusal, s", max(times.values()), most=SLOWEST_SECONDS),
            figure("Most processor time for a refusal, s", max(work.values()), most=MOST_WORK_SECONDS),
            figure("Peak memory added, MiB", added_megabytes, most=ALLOWANCE >> 20),
            figure("Files changed, left behind or written outside", len(changed), most=0),
            figure("Tracebacks in the log", server.log.read_text().count("Traceback"), most=0),
            figure(f"Of {len(sound)} odd or clean scans afterwards, with another mask", len(unlike), most=0),
            figure("Faults of `segment` and `check`", len(commands), most=0),
        ],
        "faults": [*unrefused, *slow, *changed, *(f"{name} gives another mask" for name in unlike), *commands],
        "slowest": dict(sorted(work.items(), key=lambda entry: -entry[1])[:10]),
    }
