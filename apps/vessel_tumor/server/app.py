"""The MONAI Label app."""

from typing import Any

from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp

from vessel_tumor import __version__
from vessel_tumor.errors import Refusal
from vessel_tumor.server.api import create_api
from vessel_tumor.server.datastore import StudiesDatastore
from vessel_tumor.server.service import DESCRIPTION, NAME, started_service


class VesselTumorApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        if settings.MONAI_LABEL_AUTH_ENABLE:
            raise Refusal("Unset MONAI_LABEL_AUTH_ENABLE. This app has accounts of its own: see `vessel-tumor users`.")
        self.service = started_service(studies, conf)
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
