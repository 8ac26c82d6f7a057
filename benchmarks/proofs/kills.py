"""Kill the server in the middle of saves, training and promotion, restart it, and look at what it holds."""

import itertools
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from figures import Result, figure
from proofs.department import WEAK, Department
from proofs.forked import ForkedServer
from proofs.moments import MOMENTS, Moment, awaited
from proofs.trial import Trial
from vessel_tumor.tasks import VESSEL

LANES = 2
# Of every ten kills.
PHASES = ("save", "training", "save", "promotion", "save", "verdict", "save", "training", "save", "promotion")
TRAINER_SECONDS = 5


def _schedule(trial: Trial) -> list[tuple[Moment, bool]]:
    """Each moment, and whether the trainer is killed with the server, as when a container is."""
    turns = {
        phase: itertools.cycle([(one, both) for both in (False, True) for one in MOMENTS if one.phase == phase])
        for phase in PHASES
    }
    schedule = [next(turns[phase]) for phase in itertools.islice(itertools.cycle(PHASES), trial.kills)]
    random.Random(trial.seed).shuffle(schedule)
    return schedule


def _kill(department: Department, moment: Moment, both: bool) -> Result:
    answer = department.interrupt(moment, signal.SIGKILL, server=True, trainer=both)
    landed = answer and awaited(department.server.process.poll, 10) == -signal.SIGKILL
    if not landed:
        department.note("missed", f"no kill when {moment.name}", moment.phase)
    department.server.__exit__()
    killed = time.monotonic()
    if not awaited(lambda: not department.live_trainers(), TRAINER_SECONDS):
        for process in department.live_trainers():
            department.note("trainer", f"trainer {process.pid} outlived its server", moment.name)
            process.kill()
    gone = time.monotonic()
    department.restart()
    seconds = {"trainer": gone - killed, "restart": time.monotonic() - gone}
    department.inspect(f"after a kill when {moment.name}")
    return {"phase": moment.phase, "moment": moment.name, "landed": bool(landed), **seconds} | {
        "outcome": _outcome(department, moment)
    }


def _outcome(department: Department, moment: Moment) -> str:
    if moment.phase == "save":
        mark, sent = max(department.ledger.submissions.items(), key=lambda entry: entry[0])
        return "the new label" if department.ledger.stored(sent.case).get("mark") == mark else "the old label"
    if moment.phase == "promotion":
        return "the old version" if department.admin.run_of(VESSEL)["served_version"] == WEAK else "the new version"
    return ""


def run(trial: Trial) -> Result:
    # Waiting for the queue, not for a share of it, keeps both cores at work to the end.
    schedule, kills = iter(_schedule(trial)), []

    def lane(number: int) -> Department:
        folder = trial.folder / f"lane{number}"
        department = Department(folder / "studies", folder, LANES * trial.seed + number, ForkedServer)
        with department.at_work():
            for moment, both in schedule:
                kills.append(_kill(department, moment, both))
        return department

    with ThreadPoolExecutor(LANES) as lanes:
        departments = list(lanes.map(lane, range(LANES)))
    faults = sum((department.fault_counts() for department in departments), Counter())
    landed = Counter(kill["phase"] for kill in kills if kill["landed"])
    submissions = [one for department in departments for one in department.ledger.submissions.values()]
    figures = [
        figure("kills at their moment, each followed by a restart", landed.total(), least=trial.kills),
        *(
            figure(f"of those, during a {phase}".replace("a training", "training"), landed[phase])
            for phase in dict.fromkeys(PHASES)
        ),
        figure("labels acknowledged", sum(one.acknowledged for one in submissions)),
        figure("labels or verdicts lost", faults["lost"], most=0),
        figure("labels with another's metadata", faults["mixed"], most=0),
        figure("failed restarts or requests", faults["failed"], most=0),
        figure("unusable or unrecorded versions, and stuck runs", faults["model"], most=0),
        figure("trainers left behind", faults["trainer"], most=0),
        figure("files left behind", faults["debris"], most=0),
        figure(
            "seconds that a trainer outlived its server, at most", max((kill["trainer"] for kill in kills), default=0)
        ),
        figure("seconds for a restart, less imports, at most", max((kill["restart"] for kill in kills), default=0)),
    ]
    outcomes = Counter(f"{kill['moment']}: {kill['outcome']}".removesuffix(": ") for kill in kills)
    texts = [text for department in departments for text in department.fault_texts()]
    return {"figures": figures, "faults": texts, "outcomes": dict(sorted(outcomes.items()))}
