"""Starting, watching and stopping training, batch segmentation and scoring."""

from collections.abc import Callable
from typing import Any, Literal

from vessel_tumor.server.auth.access import ANNOTATOR, REVIEWER, guarded_router, needs
from vessel_tumor.server.background.jobs import Job, JobQueue
from vessel_tumor.server.monailabel.training import options_by_model
from vessel_tumor.server.routes import Params, Served
from vessel_tumor.server.service import Service

router = guarded_router()


def _report(job: Job, run_sync: bool) -> dict[str, Any]:
    if run_sync:
        job.finished.wait()
    return job.record()


@router.post("/train/{model}")
@needs(REVIEWER, did="started training")
def train(service: Served, model: str, params: Params, run_sync: bool = False, enqueue: bool = False) -> dict[str, Any]:
    jobs, _ = service.start_training({model: params}, enqueue=enqueue)
    return _report(jobs[model], run_sync)


@router.post("/train/")
@needs(REVIEWER, did="started training")
def train_all(service: Served, params: Params, run_sync: bool = False) -> dict[str, Any]:
    """Train every model that has labels, with options nested by its name, as OHIF asks."""
    jobs, left_out = service.start_training(options_by_model(service.trainers, params), enqueue=True)
    started = {name: {"result": _report(job, run_sync), "detail": None} for name, job in jobs.items()}
    return started | {name: {"result": None, "detail": reason} for name, reason in left_out.items()}


@router.post("/batch/infer/{model}")
@needs(REVIEWER, did="started batch")
def batch_infer(
    service: Served,
    model: str,
    params: Params,
    images: Literal["all", "labeled", "unlabeled"] = "all",
    run_sync: bool = False,
) -> dict[str, Any]:
    return _report(service.start_batch(model, images, params), run_sync)


@router.post("/scoring/{method}")
@needs(REVIEWER, did="started scoring")
def score(service: Served, method: str, run_sync: bool = False) -> dict[str, Any]:
    return _report(service.start_scoring(method), run_sync)


def _add_status_and_stop(path: str, what: str, queue_of: Callable[[Service], JobQueue]) -> None:
    @router.get(path)
    @needs(ANNOTATOR)
    def status(service: Served, all: bool = False, check_if_running: bool = False) -> Any:
        return queue_of(service).status(every=all, only_running=check_if_running)

    @router.delete(path)
    @needs(REVIEWER, did=f"stopped {what}")
    def stop(service: Served) -> dict[str, Any]:
        return queue_of(service).stop()


_add_status_and_stop("/train/", "training", lambda service: service.training)
_add_status_and_stop("/batch/infer", "batch", lambda service: service.batches)
_add_status_and_stop("/scoring/", "scoring", lambda service: service.scoring.queue)
