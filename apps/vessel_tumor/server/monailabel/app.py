"""The MONAI Label app."""

import logging
import signal
from typing import Any

import uvicorn
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp

from vessel_tumor import __version__
from vessel_tumor.errors import Refusal, SystemFault
from vessel_tumor.failures import admin_message
from vessel_tumor.server.api import create_api
from vessel_tumor.server.faults import GRACE_SECONDS
from vessel_tumor.server.monailabel.datastore import StudiesDatastore
from vessel_tumor.server.service import DESCRIPTION, NAME, started_service

logger = logging.getLogger(__name__)


def _limit_shutdown() -> None:
    """Have SIGTERM wait only so long for requests. The launcher has no such option, and keeps its server to itself."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(server, uvicorn.Server):
        server.config.timeout_graceful_shutdown = GRACE_SECONDS


class VesselTumorApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        try:
            if settings.MONAI_LABEL_AUTH_ENABLE:
                raise Refusal("Unset MONAI_LABEL_AUTH_ENABLE. This app has its own accounts: see `vessel-tumor users`.")
            self.service = started_service(studies, conf)
        except (Refusal, SystemFault) as error:
            logger.error("The server cannot start. %s", admin_message(error))
            # uvicorn would bury that under a traceback.
            logging.getLogger("uvicorn.error").addFilter(lambda record: "Traceback" not in record.getMessage())
            raise
        super().__init__(app_dir, studies, conf, NAME, DESCRIPTION, __version__, self.service.label_names())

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
        """The stock sessions would keep patients' scans in the home folder."""

    def info(self) -> dict[str, Any]:
        return self.service.info()

    def on_init_complete(self) -> None:
        """Answer every request with this app's own routes.

        The stock ones block each other, drop error messages and reach outside the studies. The launcher has
        no hook for replacing them, but its application hands each request to this one attribute.
        """
        from monailabel.app import app as stock

        stock.middleware_stack = create_api(self.service, self.info)
        _limit_shutdown()
