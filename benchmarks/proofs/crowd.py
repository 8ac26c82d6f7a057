"""Many annotators at once, on gliomas of a clinical size, while the server trains with its default settings."""

import itertools
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import requests

from figures import Result, figure
from harness import PlainServer
from proofs.gliomas import clinical_glioma
from proofs.ledger import Ledger
from proofs.members import Member
from proofs.moments import awaited
from proofs.trial import Trial
from vessel_tumor.tasks import TUMOR

THINKING_SECONDS = (20, 60)
# As Slicer does during training.
POLLING_SECONDS = 5
REVIEWERS, REVIEWING_SECONDS = 2, 3
# They come labelled, so they are trained on, and never handed out.
SHARED_CASES = 5
# In one round of this many, an annotator reopens a shared case, and submits it at the same instant as others.
CONTENDING_EVERY, INSTANT_EVERY_SECONDS = 4, 30
MOST_GIGABYTES = 4
IDLE_DRAFTS = 3
MEDIANS_SHOWN = ("next sample", "submit", "draft", "idle draft")


class Crowd:
    def __init__(self, trial: Trial) -> None:
        self._trial, studies = trial, trial.folder / "studies"
        seeds = range(SHARED_CASES * trial.seed, SHARED_CASES * (trial.seed + 1))
        gliomas = [clinical_glioma(trial.folder / f"glioma{seed}", seed) for seed in seeds]
        unlabelled = trial.annotators * (1 + trial.crowd_seconds // THINKING_SECONDS[0])
        names = [*(f"shared{one}" for one in range(SHARED_CASES)), *(f"case{one}" for one in range(unlabelled))]
        self._gliomas = dict(zip(names, itertools.cycle(gliomas)))
        for name, glioma in self._gliomas.items():
            glioma.add_to(studies, name, labelled=name.startswith("shared"))
        self.server = PlainServer(studies, trial.folder)
        self._annotators = [Member(self.server, f"annotator{one + 1}", "annotator") for one in range(trial.annotators)]
        self._reviewers = [Member(self.server, f"reviewer{one + 1}", "reviewer") for one in range(REVIEWERS)]
        self.lead, self._over = self._reviewers[0], threading.Event()
        self.ledger = Ledger(TUMOR, self.lead)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.errors: list[str] = []
        self.handed_out: list[str] = []
        self.gigabytes: list[float] = []
        # When /info was asked, and how many cases it said were completed.
        self._counts: list[tuple[float, int]] = []

    def _timed(self, kind: str, send: Callable[[], requests.Response]) -> requests.Response:
        started = time.monotonic()
        response = send()
        self.seconds[kind].append(time.monotonic() - started)
        if not response.ok:
            raise requests.HTTPError(f"{kind}: {response.status_code} {response.text}")
        return response

    def draft_while_idle(self) -> None:
        """Time whole drafts of the same scans on another server, with nothing else going on and nothing made ahead."""
        folder = self._trial.folder / "idle"
        names = list(self._gliomas)[: 1 + IDLE_DRAFTS]
        for name in names:
            self._gliomas[name].add_to(folder / "studies", name)
        server = PlainServer(folder / "studies", folder, draft_ahead="off")
        annotator = Member(server, "annotator", "annotator")
        with server:
            # The first loads the model.
            annotator.draft(TUMOR, names[0]).raise_for_status()
            for name in names[1:]:
                self._timed("idle draft", partial(annotator.draft, TUMOR, name))

    def _label_one(self, annotator: Member, shared: str, thinking: float) -> None:
        options = {"case": shared, "right_handed": True, "download_ticket": True}
        sample = self._timed("next sample", partial(annotator.request, "POST", "/activelearning/auto", json=options))
        image = sample.json()["id"]
        case = image.partition("@")[0]
        if not shared:
            self.handed_out.append(case)
        self._timed("download", partial(self.server.request, "GET", "/datastore/image", params={"image": image}))
        self._timed("listing", partial(annotator.request, "GET", "/datastore/?output=all"))
        # A shared case is drafted once, and then only opened again.
        self._timed("shared draft" if shared else "draft", partial(annotator.draft, TUMOR, image))
        self._over.wait(-time.monotonic() % INSTANT_EVERY_SECONDS if shared else thinking)
        self._timed("submit", partial(self.ledger.submit, annotator, case, self._gliomas[case].label))

    def _annotate(self, number: int) -> Callable[[], None]:
        rounds, chance = itertools.count(), random.Random(f"{self._trial.seed} {number}")

        def next_round() -> None:
            contends = (number + (count := next(rounds))) % CONTENDING_EVERY == 0
            shared = f"shared{count % SHARED_CASES}" * contends
            self._label_one(self._annotators[number], shared, chance.uniform(*THINKING_SECONDS))

        return next_round

    def _poll(self, member: Member) -> None:
        self._timed("training status", partial(member.request, "GET", "/train/"))
        asked, info = time.monotonic(), self._timed("/info", partial(member.request, "GET", "/info/"))
        self._counts.append((asked, info.json()["datastore"]["completed"]))

    def _review(self, reviewer: Member) -> None:
        """The case that was last begun to be saved, if it has a label: most likely, that is being replaced."""
        sent = list(self.ledger.submissions.values())
        labelled = {one.case for one in sent if one.acknowledged}
        if case := next((one.case for one in reversed(sent) if one.case in labelled), None):
            self._timed("review", partial(self.ledger.review, reviewer, case))

    def _weigh(self) -> None:
        self.gigabytes.append(psutil.Process(self.server.process.pid).memory_info().rss / 1e9)

    def _repeat(self, step: Callable[[], None], pause: float) -> None:
        wait = random.uniform(0, pause)
        while not self._over.wait(wait):
            try:
                step()
                wait = pause
            except requests.RequestException as error:
                self.errors.append(str(error))
                wait = 1

    def work(self) -> None:
        """All begin at once. When the time is up, all submit at once."""
        loops = [
            *((self._annotate(number), 0) for number in range(len(self._annotators))),
            *((partial(self._poll, member), POLLING_SECONDS) for member in self._annotators),
            *((partial(self._review, member), REVIEWING_SECONDS) for member in self._reviewers),
            (self._weigh, 1),
        ]
        with ThreadPoolExecutor(len(loops)) as threads:
            running = [threads.submit(self._repeat, *loop) for loop in loops]
            time.sleep(self._trial.crowd_seconds)
            self._over.set()
        for loop in running:
            loop.result()

    def count_lag(self) -> float:
        """The longest that an acknowledged label was missing from /info's count."""
        sent = self.ledger.submissions.values()
        saved = sorted(one.ended for one in sent if one.acknowledged and one.case in self.handed_out)
        uncounted = ((asked, saved[count - SHARED_CASES :]) for asked, count in self._counts)
        return max([0.0, *(asked - rest[0] for asked, rest in uncounted if rest)])


def run(trial: Trial) -> Result:
    crowd = Crowd(trial)
    crowd.draft_while_idle()
    with crowd.server:
        crowd.lead.train(TUMOR, minutes=5 + trial.crowd_seconds / 60).raise_for_status()
        before = awaited(lambda: crowd.lead.run_of(TUMOR).get("steps", 0))
        crowd.work()
        after, faults = crowd.lead.run_of(TUMOR), list(crowd.ledger.faults())
        peak = crowd.server.peak_gigabytes()
    twice = [case for case, count in Counter(crowd.handed_out).items() if count > 1]
    _, middle, last = map(np.median, np.array_split(crowd.gigabytes, 3))
    percentiles = {
        kind: np.percentile(seconds, [50, 95, 100]).round(3).tolist() for kind, seconds in crowd.seconds.items()
    }
    figures = [
        figure("requests", sum(map(len, crowd.seconds.values()))),
        figure(
            "labels acknowledged",
            sum(one.acknowledged for one in crowd.ledger.submissions.values()),
            least=trial.annotators,
        ),
        figure("reviewers' updates acknowledged", len(crowd.ledger.notes), least=1),
        figure("training steps meanwhile", (after["steps"] - before) * (after["status"] == "RUNNING"), least=1),
        figure("requests that failed or were refused", len(crowd.errors), most=0),
        figure("labels or updates lost or mixed", len(faults), most=0),
        figure("cases handed out twice", len(twice), most=0),
        figure("server's peak memory, GB", peak, most=MOST_GIGABYTES),
        figure("its memory in the last third, over that in the second", last / middle, most=1.2),
        figure("/info at the 95th percentile, ms", 1000 * percentiles["/info"][1], most=200),
        figure("seconds by which its count lagged, at most", crowd.count_lag(), most=10),
        *(figure(f"{kind}, median seconds", percentiles[kind][0]) for kind in MEDIANS_SHOWN),
        figure("draft at the 95th percentile, seconds", percentiles["draft"][1]),
        figure("slowest draft, seconds", percentiles["draft"][2]),
        figure("median draft, over an idle server's", percentiles["draft"][0] / percentiles["idle draft"][0], most=3),
    ]
    texts = [*crowd.errors, *(text for _, text in faults), *(f"{case} was handed out twice" for case in twice)]
    return {"figures": figures, "faults": texts, "median_p95_most": percentiles, "gigabytes": crowd.gigabytes[::10]}
