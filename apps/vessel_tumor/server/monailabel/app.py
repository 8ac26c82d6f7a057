"""The MONAI Label app: what the launcher serves, and what Python callers send stock requests to."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.exception import MONAILabelError, MONAILabelException

from vessel_tumor import __version__
from vessel_tumor.errors import Refusal, SystemFault
from vessel_tumor.failures import admin_message
from vessel_tumor.server.api import create_api
from vessel_tumor.server.faults import GRACE_SECONDS
from vessel_tumor.server.monailabel.datastore import StudiesDatastore
from vessel_tumor.server.monailabel.inference import ResultOptions
from vessel_tumor.server.monailabel.training import options_by_model
from vessel_tumor.server.service import DESCRIPTION, NAME, started_service

logger = logging.getLogger(__name__)


def _limit_shutdown() -> None:
    """Have SIGTERM wait only so long for requests. The launcher has no such option, and hides its server."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(server, uvicorn.Server):
        server.config.timeout_graceful_shutdown = GRACE_SECONDS


@contextmanager
def _stock_errors() -> Iterator[None]:
    """Raise a refusal as the exception that callers of a MONAI Label app catch."""
    try:
        yield
    except Refusal as refusal:
        raise MONAILabelException(MONAILabelError.INVALID_INPUT, str(refusal)) from refusal


class VesselTumorApp(MONAILabelApp):
    """The stock methods would run jobs in a second app, or call the server over HTTP, so these use the service."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        try:
            if settings.MONAI_LABEL_AUTH_ENABLE:
                raise Refusal("Unset MONAI_LABEL_AUTH_ENABLE. This app has its own accounts: see `vessel-tumor users`.")
            self.service = started_service(studies, conf, serving=False)
        except (Refusal, SystemFault) as error:
            logger.error("The server cannot start. %s", admin_message(error))
            # uvicorn would bury that under a traceback.
            logging.getLogger("uvicorn.error").addFilter(lambda record: "Traceback" not in record.getMessage())
            raise
        super().__init__(app_dir, studies, conf, NAME, DESCRIPTION, __version__, self.service.label_names())
        # The service scores in the background by itself.
        self._auto_update_scoring = False

    def init_datastore(self) -> StudiesDatastore:
        return self.service.datastore

    def init_infers(self) -> dict[str, Any]:
        return self.service.models

    def init_trainers(self) -> dict[str, Any]:
        return self.service.trainers

    def init_strategies(self) -> dict[str, Any]:
        return self.service.strategies

    def init_scoring_methods(self) -> dict[str, Any]:
        return {"uncertainty": self.service.scoring}

    def _load_sessions(self, load: bool = False) -> None:
        """Load none: the stock sessions would keep patients' scans in the home folder."""

    def info(self) -> dict[str, Any]:
        return self.service.info()

    @_stock_errors()
    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Return the mask's `file` and its `params`. `label` is that file, or the id that it was saved under."""
        options = ResultOptions.parse(request | (request.get("params") or {}))
        file, params = self.service.model_named(request.get("model", ""))(request)
        label = self.service.workspace.studies.view(request["image"]).case.id if options.save_label else file
        return {"label": label, "tag": options.label_tag, "file": file, "params": params}

    @_stock_errors()
    def batch_infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Store drafts, and return each case's `label`, `tag` and `params`. A case that failed has an empty entry."""
        params = dict(request)
        images = params.pop("images", "all")
        result = self.service.start_batch(request.get("model", ""), images, params).result()
        tag = ResultOptions.parse(params).draft_tag()
        answers: dict[str, Any] = {case_id: {} for case_id in result["skipped"]}
        for case_id in result["segmented"]:
            stored = self.service.datastore.get_label_info(case_id, tag)
            answers[case_id] = {"label": case_id, "tag": tag, "file": None, "params": stored["params"]}
        return answers

    @_stock_errors()
    def train(self, request: dict[str, Any]) -> dict[str, Any]:
        """Train, and return the finished run's figures."""
        model = request.get("model", "")
        jobs, _ = self.service.start_training({model: request}, enqueue=False)
        return jobs[model].result()

    @_stock_errors()
    def next_sample(self, request: dict[str, Any]) -> dict[str, Any]:
        return dict(super().next_sample(request))

    @_stock_errors()
    def scoring(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        return self.service.start_scoring(request.get("method", "")).result()

    @_stock_errors()
    def async_training(self, model: Any, params: Any = None, enqueue: bool = False) -> dict[str, Any]:
        """Start one model's run, or queue those of several or of all. Returns the job's record, or each one's."""
        models = [model] if model and isinstance(model, str) else model or [*self.service.trainers]
        jobs, _ = self.service.start_training(
            options_by_model(models, params or {}), enqueue=enqueue or len(models) > 1
        )
        records = {name: job.record() for name, job in jobs.items()}
        return records[models[0]] if len(models) == 1 else records

    @_stock_errors()
    def async_batch_infer(self, model: str, images: str, params: Any = None) -> dict[str, Any]:
        return self.service.start_batch(model, images, params or {}).record()

    @_stock_errors()
    def async_scoring(self, method: str | None, params: Any = None) -> dict[str, Any]:
        record = self.service.start_scoring(method or "uncertainty").record()
        return record if method else {"uncertainty": record}

    def on_init_complete(self) -> None:
        """Start the background work, and answer every request with this app's own routes.

        The stock ones block each other, drop error messages and reach outside the studies. The launcher has
        no hook for replacing them, but its application hands each request to this one attribute.
        """
        from monailabel.app import app as stock

        self.service.start()
        stock.middleware_stack = create_api(self.service, self.info)
        _limit_shutdown()
