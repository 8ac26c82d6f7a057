"""Whole requests to the real server with the shipped starters, against peers timed in the same run. CPU only."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.networks.nets import SegResNet

import peer
import pools
import shifts
from bench import Bench
from figures import Result, figure
from harness import Server
from loop import Patient, add_scans
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.training import Trainer
from vessel_tumor.store.workspace import visiting
from vessel_tumor.tasks import TUMOR, VESSEL, Task
from vessel_tumor.training.examples import Example, labelled_cases, read_example

CLINICAL_SHAPE = (560, 560, 200)
TIMED_STEPS = 60
TIMES_NNUNET = 80


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _request(server: Server, model: str, case: str) -> float:
    return _seconds(lambda: server.client.infer(model, case, {"device": "cpu"}))


def _examples(bench: Bench, task: Task, patients: list[Patient]) -> list[Example]:
    with visiting(bench.studies("speed-read", patients)) as workspace:
        return [read_example(workspace, task, case) for case in labelled_cases(workspace, task)]


def _save(path: Path, volume: Volume) -> Path:
    nib.save(nib.Nifti1Image(volume.voxels, volume.grid.affine), path)
    return path


@torch.inference_mode()
def _segresnet_seconds() -> float:
    """The network of MONAI's BraTS bundle, on a volume padded to a multiple of 8. The faster of two passes."""
    network = SegResNet(blocks_down=(1, 2, 2, 4), blocks_up=(1, 1, 1), init_filters=16, in_channels=4, out_channels=3)
    volume = torch.randn(1, 4, 240, 240, 160)
    return min(_seconds(lambda: network.eval()(volume)) for _ in range(2))


def _requests(bench: Bench, model: str, first: Patient, timed: list[Patient]) -> list[float]:
    """The seconds for each patient, once, after a request for the `first` has loaded all that is needed."""
    folder = bench.fresh("speed")
    add_scans(folder, [first, *timed])
    with Server(folder, bench.fresh("client")) as server:
        _request(server, model, first.id)
        return [_request(server, model, patient.id) for patient in timed]


def _cold_starts(bench: Bench, first: Patient, timed: list[Patient]) -> list[float]:
    """The seconds of a whole `segment` command for each patient. The `first` leaves bytecode, as installing does."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(bench.fresh("bytecode")), "PYTHONDONTWRITEBYTECODE": ""}

    def seconds(patient: Patient) -> float:
        folder, mask = bench.fresh("speed"), bench.fresh("speed-mask") / "mask.nii.gz"
        add_scans(folder, [patient])
        command = [Path(sys.executable).with_name("vessel-tumor"), "segment", folder, "--output", mask]
        command += ["--model", "tumor", "--device", "cpu"]
        return _seconds(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))

    seconds(first)
    return [seconds(patient) for patient in timed]


def speed_ratios(bench: Bench) -> Result:
    """The mean over the test patients for four kinds of work, against one forward pass of SegResNet."""
    gliomas = bench.gliomas("pool")[0], bench.gliomas("test")
    low_grade = pools.low_grade(bench.data, "pool")[0], pools.low_grade(bench.data, "test")
    trained_on, unseen = bench.angiograms()
    # The seconds for each patient, and the target.
    work = {
        "a prepared glioma": (_requests(bench, "tumor", *gliomas), 20),
        "a raw low-grade study": (_requests(bench, "tumor", *low_grade), 9),
        "a 320x320x247 angiogram": (_requests(bench, "vessel", trained_on, [unseen]), 6),
        "a cold `segment` of a glioma": (_cold_starts(bench, *gliomas), 9),
    }
    segresnet = _segresnet_seconds()
    figures = [figure("seconds for SegResNet", segresnet)]
    for name, (each, target) in work.items():
        figures.append(figure(f"seconds for {name}", statistics.mean(each)))
        figures.append(figure(f"times faster than SegResNet: {name}", segresnet / statistics.mean(each), least=target))
    return {"figures": figures, "each": {name: each for name, (each, _) in work.items()}}


def tumor_speed(bench: Bench) -> Result:
    """The test patients' requests, against nnU-Net on the first of them."""
    pool, test = bench.gliomas("pool"), bench.gliomas("test")
    ours = statistics.mean(_requests(bench, "tumor", pool[0], test))
    nnunet = peer.run_job("time_whole", "tumor", pool[:4], **peer.files_of(test[:1], bench.fresh("nnunet-speed")))
    figures = [
        figure("seconds a request", ours),
        figure("times faster than nnU-Net", nnunet["seconds"] / ours, least=TIMES_NNUNET),
    ]
    return {"figures": figures, "nnunet": nnunet}


def vessel_speed(bench: Bench) -> Result:
    """A 12-bit angiogram of a clinical size, made from a public one; and that one stacked ten times."""
    folder, (usual, _) = bench.fresh("vessel-speed"), bench.angiograms()
    (example,) = _examples(bench, VESSEL, [usual])
    pixel = example.scan.grid.spacing[0] * example.scan.grid.shape[0] / CLINICAL_SHAPE[0]
    slab = shifts.cut(shifts.unclipped(example), np.s_[:, :, 30 : 30 + CLINICAL_SHAPE[2]])
    large = shifts.voxels_of_size(pixel, pixel, None)(slab)
    assert large.scan.grid.shape == CLINICAL_SHAPE
    scan = _save(folder / "clinical.nii.gz", Volume(large.scan.channels[0].astype(np.int16), large.scan.grid))
    label = _save(bench.fresh("vessel-speed-label") / "clinical.nii.gz", large.label)
    _save(folder / "tenfold.nii.gz", Volume(np.tile(example.scan.channels[0], 10), example.scan.grid))
    add_scans(folder, [usual])
    with Server(folder, bench.fresh("client")) as server:
        # The first request also loads the model.
        ours, gigabytes = _request(server, "vessel", "clinical"), server.peak_gigabytes()
        once, tenfold = _request(server, "vessel", usual.id), _request(server, "vessel", "tenfold")
    nnunet = peer.run_job("time_patches", "vessel", [Patient("clinical", [scan], label)], shape=CLINICAL_SHAPE[::-1])
    figures = [
        figure("seconds for 560x560x200", ours),
        figure("times faster than nnU-Net", nnunet["seconds"] / ours, least=TIMES_NNUNET),
        figure("server's peak memory in GB", gigabytes, most=2.5),
        figure("seconds for 320x320x247", once),
        figure("times that for ten times the voxels", tenfold / once, most=12),
    ]
    return {"figures": figures, "nnunet": nnunet}


def _loading_share(bench: Bench, task: Task, patients: list[Patient]) -> float:
    recipe = task.recipes["default"]
    bank = PatchBank(bench.fresh("loading"), recipe, seed=0)
    for example in _examples(bench, task, patients):
        bank.add(prepare(example.scan, recipe.preparation), example.regions(task))
    trainer, loading = Trainer(Model(task, recipe, torch.device("cpu"), None), bank, seed=0), []
    trainer.step(0.5)
    draw = trainer.next_batch

    def timed_draw():
        started, batch = time.perf_counter(), draw()
        loading.append(time.perf_counter() - started)
        return batch

    trainer.next_batch = timed_draw
    stepping = sum(_seconds(lambda: trainer.step(0.5)) for _ in range(TIMED_STEPS))
    return sum(loading) / stepping


def loading(bench: Bench) -> Result:
    """The share of a training step that goes to drawing and augmenting patches."""
    pool = bench.gliomas("pool")
    work = {"4 gliomas": (TUMOR, pool[:4]), "20 gliomas": (TUMOR, pool), "2 angiograms": (VESSEL, bench.angiograms())}
    return {"figures": [figure(name, _loading_share(bench, *job), most=0.15) for name, job in work.items()]}
