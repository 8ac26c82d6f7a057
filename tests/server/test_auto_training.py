"""When a run starts by itself. The runs here only wait to be ended; test_loop.py has a real one."""

import threading

import pytest

from support import save_tumor, save_vessels, wait_for
from vessel_tumor.errors import Conflict
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.background import auto_training
from vessel_tumor.server.background.auto_training import AutoTraining
from vessel_tumor.server.background.jobs import Job, JobQueue
from vessel_tumor.server.background.scheduler import PeriodicJob
from vessel_tumor.tasks import BUILT_IN
from vessel_tumor.training.examples import labelled_cases


class Scheduler:
    """On a clock that the test turns."""

    def __init__(self, workspace, monkeypatch):
        self.workspace, self.now, self.started, self.ending = workspace, 0.0, [], threading.Event()
        self.queue = JobQueue("Training")
        monkeypatch.setattr(auto_training, "time", self)
        monkeypatch.setattr(PeriodicJob, "start", lambda _: None)
        self.restart()

    def restart(self):
        trainers = {name: Waiting(self, name) for name in BUILT_IN}
        self.auto = AutoTraining(self.workspace, lambda: trainers, self.queue, ServerOptions())
        self.auto.start()

    def monotonic(self):
        return self.now

    def after(self, minutes):
        self.workspace.studies.refresh()
        for step in (0, 60 * minutes):
            self.now += step
            self.auto.tick()
        return self.started

    def finish(self):
        job = self.queue.current
        self.ending.set()
        job.finished.wait()
        self.ending.clear()


class Waiting:
    def __init__(self, scheduler, name):
        self.scheduler, self.name = scheduler, name

    def job(self, params, automatic=False):
        if not labelled_cases(self.scheduler.workspace, BUILT_IN[self.name]):
            raise Conflict("no label")

        def work(job):
            while not (job.stopping.wait(0.01) or self.scheduler.ending.is_set()):
                pass
            return {}

        self.scheduler.started += [self.name] * automatic
        return Job({}, work)


@pytest.fixture
def scheduler(workspace, studies, monkeypatch):
    save_tumor(studies, "p1", 1)
    scheduler = Scheduler(workspace, monkeypatch)
    yield scheduler
    scheduler.queue.stop()


def test_new_labels_start_one_run_at_a_time_after_five_quiet_minutes(scheduler, studies):
    assert scheduler.after(60) == []
    save_tumor(studies, "p2", 2)
    assert scheduler.after(4) == []
    save_tumor(studies, "p3", 3)
    assert scheduler.after(4.9) == []
    save_vessels(studies, "a1", 1)
    assert scheduler.after(0.2) == scheduler.after(60) == ["tumor"]
    scheduler.finish()
    assert scheduler.after(0.1) == ["tumor", "vessel"]
    scheduler.queue.stop()
    assert scheduler.after(60) == ["tumor", "vessel"]


def test_a_verdict_is_new_and_a_restart_forgets_nothing(scheduler, workspace, studies):
    save_tumor(studies, "p2", 2)
    scheduler.restart()
    assert scheduler.after(5.1) == ["tumor"]
    scheduler.finish()
    scheduler.after(1)
    scheduler.restart()
    assert scheduler.after(60) == ["tumor"]
    workspace.labels.update_info(
        workspace.studies.view("p2").case, "final", {"segmentationMeta": {"status": "flagged"}}
    )
    assert scheduler.after(5.1) == ["tumor"] * 2


def test_a_run_by_hand_takes_its_place_and_the_labels_are_not_forgotten(scheduler, workspace, studies):
    save_vessels(studies, "a1", 1)
    scheduler.after(5.1)
    automatic = scheduler.queue.current
    with scheduler.auto.by_hand():
        scheduler.queue.submit(Waiting(scheduler, "tumor").job({}))
    assert automatic.record()["status"] == "STOPPED"
    assert scheduler.after(60) == ["vessel"]
    scheduler.finish()
    assert scheduler.after(4) == ["vessel"]
    assert scheduler.after(1.1) == ["vessel"] * 2
    workspace.runs.displace_automatic()
    scheduler.after(0)
    wait_for(lambda: not scheduler.queue.current)


def test_a_run_waits_until_a_broken_task_file_is_mended(workspace, studies, monkeypatch):
    scheduler, broken = Scheduler(workspace, monkeypatch), workspace.tasks.path_of("other")
    broken.parent.mkdir()
    broken.write_text("description =")
    save_vessels(studies, "angio1", 1)
    assert not scheduler.after(6)
    broken.unlink()
    assert wait_for(lambda: scheduler.after(6))
    scheduler.finish()
