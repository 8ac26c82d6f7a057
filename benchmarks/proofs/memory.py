"""The server's memory over many requests, each round on a case that it has not seen, of a clinical size."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from figures import Result, figure
from harness import PlainServer
from proofs.gliomas import Glioma, clinical_glioma
from proofs.members import Member
from proofs.trial import Trial
from vessel_tumor.tasks import TUMOR

ANNOTATORS = 4
# Each has a brain of another size, and so gives the networks other shapes.
GLIOMAS = 10
REQUESTS_A_ROUND = 4
MOST_GIGABYTES = 2.5


def _one_round(annotator: Member, case: str, glioma: Glioma) -> list[float]:
    """Draft, click, submit and open the result on the web page. Gives the server's gigabytes after each."""
    process, gigabytes = psutil.Process(annotator.server.process.pid), []
    click = json.dumps({"background": [np.argwhere(glioma.label.voxels)[0].tolist()]})
    requests = (
        lambda: annotator.draft(TUMOR, case),
        lambda: annotator.request("POST", "/infer/tumor_clicks", params={"image": case}, data={"params": click}),
        lambda: annotator.submit(TUMOR, case, glioma.files["seg"].read_bytes()),
        lambda: annotator.request("POST", "/app/results", params={"case": case}),
    )
    for send in requests:
        send().raise_for_status()
        gigabytes.append(process.memory_info().rss / 1e9)
    return gigabytes


def run(trial: Trial) -> Result:
    studies, rounds = trial.folder / "studies", trial.requests // REQUESTS_A_ROUND
    gliomas = [clinical_glioma(trial.folder / f"glioma{one}", trial.seed + one, smaller=one) for one in range(GLIOMAS)]
    cases = dict(zip((f"case{one}" for one in range(rounds)), itertools.cycle(gliomas)))
    for case, glioma in cases.items():
        glioma.add_to(studies, case)
    server = PlainServer(studies, trial.folder, auto_train="off")
    annotators = [Member(server, f"annotator{one + 1}", "annotator") for one in range(ANNOTATORS)]
    with server, ThreadPoolExecutor(ANNOTATORS) as threads:
        gigabytes = np.concatenate([*threads.map(_one_round, itertools.cycle(annotators), cases, cases.values())])
        peak = server.peak_gigabytes()
    fifths = [float(np.median(fifth)) for fifth in np.array_split(gigabytes, 5)]
    figures = [
        figure("requests", len(gigabytes)),
        *(figure(f"server's median memory in fifth {number}, GB", one) for number, one in enumerate(fifths, 1)),
        figure("that in the last fifth, over that in the third", fifths[4] / fifths[2], most=1.05),
        figure("its peak, GB", peak, most=MOST_GIGABYTES),
    ]
    return {"figures": figures, "gigabytes": gigabytes.round(2).tolist()}
