"""The server's repeated work."""

import queue
import threading

from vessel_tumor.errors import Refusal
from vessel_tumor.server.background.scheduler import PeriodicJob

# Longer than any test, so that a round comes only when the job is woken.
PAUSE_SECONDS = 1e6


def test_a_job_outlives_its_faults_reports_each_once_and_waits_for_no_other(caplog):
    outcomes, rounds = [Refusal("secret"), Refusal("secret"), None, None], queue.Queue()

    def work():
        fault = outcomes.pop(0)
        rounds.put(fault)
        if fault:
            raise fault

    stuck = PeriodicJob("Waiting", threading.Event().wait, PAUSE_SECONDS)
    job = PeriodicJob("Sweeping", work, PAUSE_SECONDS)
    stuck.start()
    job.start()
    for _ in range(3):
        rounds.get(timeout=30)
        job.wake()
    rounds.get(timeout=30)
    assert not stuck.has_run.is_set()
    said = [message for message in caplog.messages if "Sweeping" in message or "secret" in message]
    assert said == ["Sweeping failed with Refusal, and will be tried again.", "Sweeping works again."]
