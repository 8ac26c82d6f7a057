"""Starting, watching and stopping training, batch segmentation and scoring."""

from collections.abc import Callable
from typing import Any, Literal

from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.server.auth.access import ANNOTATOR, REVIEWER, guarded_router, needs
from vessel_tumor.server.background.jobs import Job, JobQueue
from vessel_tumor.server.routes import Params, Served
from vessel_tumor.server.service import Service

router = guarded_router()


def _reported(job: Job, run_sync: bool) -> dict[str, Any]:
    if run_sync:
        job.finished.wait()
    return job.record()


@router.post("/train/{model}")
@needs(REVIEWER, did="started training")
def train(service: Served, model: str, params: Params, run_sync: bool = False, enqueue: bool = False) -> dict[str, Any]:
    trainer = service.trainers[service.workspace.tasks.named(model).name]
    service.catch_up()
    job = trainer.job(params)
    with service.auto_training.by_hand():
        service.training.submit(job, enqueue=enqueue)
    return _reported(job, run_sync)


@router.post("/train/")
@needs(REVIEWER, did="started training")
def train_all(service: Served, params: Params, run_sync: bool = False) -> dict[str, Any]:
    """As OHIF asks, with options nested by trainer. A trainer that has no labels is left out."""
    shared = {key: value for key, value in params.items() if key not in service.trainers}
    jobs, left_out = {}, {}
    service.catch_up()
    for name, trainer in service.trainers.items():
        if not isinstance(own := params.get(name) or {}, dict):
            raise Refusal(f"The options under {name!r} must be a JSON object.")
        try:
            jobs[name] = trainer.job(shared | own)
        except Conflict as conflict:
            left_out[name] = str(conflict)
    if not jobs:
        raise Conflict(" ".join(left_out.values()))
    with service.auto_training.by_hand():
        for job in jobs.values():
            service.training.submit(job, enqueue=True)
    started = {name: {"result": _reported(job, run_sync), "detail": None} for name, job in jobs.items()}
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
    job = service.segmenters[service.workspace.tasks.named(model).name].batch_job(images, params)
    return _reported(service.batches.submit(job), run_sync)


@router.post("/scoring/{method}")
@needs(REVIEWER, did="started scoring")
def score(service: Served, method: str, run_sync: bool = False) -> dict[str, Any]:
    if method != "uncertainty":
        raise NotFound(f"There is no scoring method {method!r}. Choose: uncertainty.")
    return _reported(service.scoring.start(), run_sync)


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
