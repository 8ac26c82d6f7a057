"""Asking the archive for new studies and corrections, for as long as the server runs."""

from functools import partial

from vessel_tumor.server.background.scheduler import PeriodicJob
from vessel_tumor.store.workspace import Workspace

SECONDS_BETWEEN_ROUNDS = 15
# A large archive's first listing, and its many corrections, go on while the server answers.
PATIENCE_SECONDS = 20


def watch_archive(workspace: Workspace) -> None:
    """Start asking, and wait a while for the first listing."""
    catch_up = partial(workspace.catch_up, PATIENCE_SECONDS)
    job = PeriodicJob("Listing the archive", catch_up, SECONDS_BETWEEN_ROUNDS, quote=True)
    job.start()
    job.has_run.wait(PATIENCE_SECONDS)
