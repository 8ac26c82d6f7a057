"""How long Next Sample takes in a large folder, while the server lists, ranks and drafts in the background."""

import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from bench import Bench
from figures import Result, figure
from harness import PlainServer
from vessel_tumor.active_learning.strategies import STRATEGIES
from vessel_tumor.store.workspace import Workspace

CASES, LABELLED = 5000, 1000
# For each strategy: how many picks, and the pause before each. A case that is new has to be read between picks.
NEW_FOLDER, ALL_SCORED = (4, 1.5), (200, 0.05)
SETTLING_SECONDS = 12
MOST_MILLISECONDS = 200


def _large_folder(bench: Bench) -> Path:
    studies, pool = bench.fresh("next-sample"), bench.gliomas("pool")
    (studies / "labels/final").mkdir(parents=True)
    for number in range(CASES):
        patient, folder = pool[number % len(pool)], studies / f"p{number}"
        folder.mkdir()
        for scan in patient.scans:
            (folder / scan.name.replace(patient.id, folder.name)).symlink_to(scan)
        if number < LABELLED:
            (studies / f"labels/final/p{number}.nii.gz").symlink_to(patient.label)
    return studies


def _as_if_all_were_assessed(studies: Path) -> None:
    """Scoring them all would take hours. The time of a pick does not depend on the scores' values."""
    workspace, random = Workspace(studies), np.random.default_rng(0)
    cases = workspace.studies.at_hand.cases
    real = [one for one in workspace.assessments.of_all(cases).values() if one.features and one.version]
    rows = []
    for case in cases.values():
        one = real[random.integers(len(real))]
        features = np.frombuffer(one.features, np.float32)
        features = features + random.normal(0, 0.1, features.size).astype(np.float32)
        made_up = one._replace(features=features.tobytes(), uncertainty=random.uniform(0.05, 0.5))
        rows.append((case.id, case.stamp, *made_up))
    with workspace.database.writing() as connection:
        connection.executemany("REPLACE INTO assessments VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def _picks(server: PlainServer, state: str, count: int, pause: float) -> list[Result]:
    """The strategies take turns, so that each meets all that the server does in the background."""
    milliseconds = defaultdict(list)
    for strategy in count * [*STRATEGIES]:
        time.sleep(pause)
        started = time.monotonic()
        sample = server.client.next_sample(strategy, {})
        milliseconds[strategy].append(1000 * (time.monotonic() - started))
        if "id" not in sample:
            raise RuntimeError(f"{strategy} gave no case: {sample}")
    figures = []
    for strategy, each in milliseconds.items():
        figures.append(figure(f"{strategy}, {state}: median ms", np.median(each)))
        figures.append(figure(f"{strategy}, {state}: slowest of {count}, ms", max(each), most=MOST_MILLISECONDS))
    return figures


def next_sample(bench: Bench) -> Result:
    """5,000 gliomas, a fifth of them labelled. They are links to the pool's files."""
    studies = _large_folder(bench)
    with PlainServer(studies, bench.fresh("client")) as server:
        time.sleep(SETTLING_SECONDS)
        figures = _picks(server, "a new folder", *NEW_FOLDER)
        _as_if_all_were_assessed(studies)
        time.sleep(SETTLING_SECONDS)
        figures += _picks(server, "all scored", *ALL_SCORED)
    return {"figures": figures}
