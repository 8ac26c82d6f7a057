"""What an annotator waits for, through the real server: against a full request, and for ten times the voxels."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from time import perf_counter, process_time

import nibabel as nib
import nrrd
import numpy as np
import psutil
import requests
from nibabel.affines import rescale_affine

import vessel_tumor
from bench import Bench
from figures import Result, figure
from harness import PlainServer, voxels_of
from loop import CLASSES, Patient, add_scans
from proofs.members import Member, nifti_bytes
from vessel_tumor.annotation.scribbles import ADDING
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.tasks import TUMOR, VESSEL, Task

PATIENTS = 8
CLOCKS = ("seconds", "processor seconds")
# Ten of this slab of an angiogram have the voxels of a clinical one, of 560x560x200.
SLAB = np.s_[:, :, 90:151]
STROKE_VOXELS = 5
Change = Callable[[nib.Nifti1Image], nib.Nifti1Image]


class Annotator:
    """Sends what Slicer does, and times each request from sending it to the end of its answer."""

    def __init__(self, studies: Path, scratch: Path, task: Task) -> None:
        self.server = PlainServer(studies, scratch, draft_ahead="off", auto_train="off")
        self._member, self._task = Member(self.server, "annotator", "annotator"), task
        # By kind of request and case: a time by each of the clocks.
        self.times: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)

    def _timed(self, kind: str, case: str, send: Callable[[], requests.Response]) -> requests.Response:
        process = psutil.Process(self.server.process.pid)
        used, started = sum(process.cpu_times()[:2]), perf_counter()
        response = send()
        self.times[kind][case] = perf_counter() - started, sum(process.cpu_times()[:2]) - used
        if not response.ok:
            raise RuntimeError(f"{kind} of {case}: {response.text}")
        return response

    def _infer(self, kind: str, case: str, suffix: str, params: dict, label: bytes | None = None) -> np.ndarray:
        arguments = {
            "params": {"image": case, "output": "image"},
            "data": {"params": json.dumps(params | {"result_extension": ".nrrd", "result_dtype": "uint8"})},
            "files": label and {"label": ("label.nii.gz", label)},
        }
        path = f"/infer/{self._task.name}{suffix}"
        stream = BytesIO(self._timed(kind, case, lambda: self._member.request("POST", path, **arguments)).content)
        return nrrd.read_data(nrrd.read_header(stream), stream)

    def _truth(self, patient: Patient) -> Volume:
        given, values = voxels_of(patient.label), np.zeros(256, np.uint8)
        for name, value in CLASSES[self._task.name].items():
            values[value] = self._task.labels[name]
        return Volume(values[given.astype(np.uint8)], Grid(given.shape, nib.load(patient.label).affine))

    def draft(self, patient: Patient, kind: str = "a draft") -> np.ndarray:
        return self._infer(kind, patient.id, "", {})

    def correct(self, patient: Patient, draft: np.ndarray) -> None:
        """Click on a voxel that the draft misses, and then scribble there."""
        task, truth = self._task, self._truth(patient)
        missed = np.argwhere((truth.voxels > 0) & (draft == 0))
        x, y, z = missed[len(missed) // 2].tolist()
        name = {value: name for name, value in task.labels.items()}[truth.voxels[x, y, z]]
        self._infer("a click", patient.id, "_clicks", {name: [[x, y, z]]})
        names, scribbled = [*task.names, ADDING], draft.copy("K")
        scribbled[x : x + STROKE_VOXELS, y, z] = len(names)
        params = {
            "selected_label_name": name,
            "label_info": [{"name": one, "id": value} for value, one in enumerate(names, 1)],
            "overlapping": len(task.labels) > 1,
        }
        self._infer("a scribble", patient.id, "_scribbles", params, nifti_bytes(Volume(scribbled, truth.grid)))

    def submit(self, patient: Patient) -> None:
        content = nifti_bytes(self._truth(patient))
        self._timed("a submission", patient.id, lambda: self._member.submit(self._task, patient.id, content))

    def open_page(self, patient: Patient) -> None:
        """Ask for the web page's result, of a case that has been drafted."""
        ask = partial(self._member.request, "POST", "/app/results", params={"case": patient.id})
        self._timed("the page's result", patient.id, ask)

    def mean(self, kind: str, patients: list[Patient]) -> np.ndarray:
        return np.mean([self.times[kind][patient.id] for patient in patients], axis=0)


def _ratios(name: str, ratios: np.ndarray, most: float | None) -> list[Result]:
    return [figure(name, ratios[0], most=most), figure(f"{name}, by processor time", ratios[1])]


def quick_requests(bench: Bench) -> Result:
    """Means over test gliomas. The server is restarted before the waiting drafts, so they come from the disk."""
    studies, timed = bench.fresh("quick-requests"), bench.gliomas("test")[:PATIENTS]
    # The first loads all that is needed.
    patients = [bench.gliomas("pool")[0], *timed]
    add_scans(studies, patients)
    annotator = Annotator(studies, bench.fresh("client"), TUMOR)
    with annotator.server:
        for patient in patients:
            annotator.correct(patient, annotator.draft(patient))
    with annotator.server:
        for patient in patients:
            annotator.draft(patient, "a waiting draft")
            annotator.submit(patient)
    full = annotator.mean("a draft", timed)
    figures = [figure(f"{clock} for a full request", one) for clock, one in zip(CLOCKS, full, strict=True)]
    for kind, most in {"a waiting draft": 0.2, "a click": 0.2, "a submission": 0.2, "a scribble": None}.items():
        figures += _ratios(f"{kind}, as a share of that", annotator.mean(kind, timed) / full, most)
    return {"figures": figures, "times": annotator.times}


def _changed(patient: Patient, name: str, folder: Path, change: Change) -> Patient:
    *scans, label = (folder / path.name.replace(patient.id, name) for path in (*patient.scans, patient.label))
    label = label.with_name(f"label-{label.name}")
    for source, target in zip((*patient.scans, patient.label), (*scans, label), strict=True):
        nib.save(change(nib.load(source)), target)
    return Patient(name, scans, label)


def _finer(image: nib.Nifti1Image) -> nib.Nifti1Image:
    """Return the same head in ten times the voxels."""
    voxels, shape = np.asanyarray(image.dataobj), np.rint(np.multiply(image.shape, 10 ** (1 / 3))).astype(int)
    for axis, size in enumerate(shape):
        voxels = voxels.take(np.arange(size) * image.shape[axis] // size, axis)
    spacing = np.multiply(image.header.get_zooms(), image.shape) / shape
    return nib.Nifti1Image(voxels, rescale_affine(image.affine, image.shape, spacing, shape))


def _slabs(count: int) -> Change:
    return lambda image: nib.Nifti1Image(np.tile(np.asanyarray(image.dataobj)[SLAB], count), image.affine)


def _measurements(case: Path, task: Task) -> dict[str, Callable[[], object]]:
    """The Python functions on a labelled case. Only lesions are compared between visits."""
    comparing = {"a comparison": partial(vessel_tumor.compare, case, case)} if task is TUMOR else {}
    return {"measuring a label": partial(vessel_tumor.measure, case, task.name)} | comparing


def _times(work: Callable[[], object]) -> tuple[float, float]:
    started, used = perf_counter(), process_time()
    work()
    return perf_counter() - started, process_time() - used


def tenfold(bench: Bench) -> Result:
    """A glioma in finer voxels, and a slab of an angiogram stacked ten times."""
    folder, gliomas, angiograms = bench.fresh("tenfold-scans"), bench.gliomas("pool"), bench.angiograms()
    slabs = [_changed(patient, f"slab{number}", folder, _slabs(1)) for number, patient in enumerate(angiograms)]
    # For each, one that loads all that is needed, the small one and the large one.
    sizes = {
        TUMOR: (*gliomas[:2], _changed(gliomas[1], "finer", folder, _finer)),
        VESSEL: (*slabs, _changed(angiograms[1], "stacked", folder, _slabs(10))),
    }
    figures, times = [], {}
    for task, patients in sizes.items():
        add_scans(studies := bench.fresh("tenfold"), patients)
        annotator = Annotator(studies, bench.fresh("client"), task)
        with annotator.server:
            for patient in patients:
                annotator.correct(patient, annotator.draft(patient))
                annotator.open_page(patient)
                annotator.submit(patient)
        for patient in patients:
            for kind, work in _measurements(bench.studies("tenfold-case", [patient]), task).items():
                annotator.times[kind][patient.id] = _times(work)
        times[task.name], (_, small, large) = annotator.times, patients
        for kind in annotator.times:
            ratios = annotator.mean(kind, [large]) / annotator.mean(kind, [small])
            figures += _ratios(f"{task.name}: {kind} of ten times the voxels, over one", ratios, 12)
    return {"figures": figures, "times": times}
