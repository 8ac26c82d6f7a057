"""The MONAI Label app."""

import logging
import ssl
from pathlib import Path
from typing import Any

import uvicorn
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp

from vessel_tumor import __version__
from vessel_tumor.errors import Refusal
from vessel_tumor.server.api import create_api
from vessel_tumor.server.archive_watch import watch_archive
from vessel_tumor.server.datastore import StudiesDatastore
from vessel_tumor.server.service import Service
from vessel_tumor.workflows.options import ServerOptions
from vessel_tumor.workspace.locations import Location, location_of
from vessel_tumor.workspace.versions import starters_named
from vessel_tumor.workspace.workspace import Workspace

logger = logging.getLogger(__name__)


class VesselTumorApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        if settings.MONAI_LABEL_AUTH_ENABLE:
            raise Refusal("Unset MONAI_LABEL_AUTH_ENABLE. This app has accounts of its own: see `vessel-tumor users`.")
        options = ServerOptions.parse(conf)
        folder = Path(options.workspace) if options.workspace else None
        self.service = Service(Workspace(location_of(studies), folder, starters_named(options.starters)), options)
        description = "Brain vessels and glioma. Research software, not a medical device."
        super().__init__(app_dir, studies, conf, "vessel-tumor", description, __version__, self.service.label_names())
        if self.service.workspace.archive:
            logger.info("The workspace is %s", self.service.workspace.folder)
            watch_archive(self.service.workspace)
        if not self.service.callers.need_accounts():
            logger.info("There are no accounts, so only this machine is answered. `vessel-tumor users add` makes one.")
        self.service.start_background_work()
        catalog = self.service.workspace.studies.catalog
        logger.info(
            "%d cases; %d files skipped (`vessel-tumor check` says why)", len(catalog.cases), len(catalog.skipped)
        )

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
        info: dict[str, Any] = super().info()
        # Clients show only the first entry, so the latest run leads.
        stats = info["train_stats"]
        order = [name for name in (*self.service.workspace.runs.latest(), *stats) if name in stats]
        return info | {"labels": self.service.label_names(), "train_stats": {name: stats[name] for name in order}}

    def on_init_complete(self) -> None:
        """Answer every request with this app's own routes.

        The stock ones block each other, drop error messages and reach outside the studies. The launcher has
        no hook for replacing them, but its application hands each request to this one attribute.
        """
        from monailabel.app import app as stock

        stock.middleware_stack = create_api(self.service, self.info)


def serve(
    studies: Location, conf: dict[str, str], host: str, port: int, certificate: Path | None, key: Path | None
) -> None:
    """Run without the launcher."""
    if key and not certificate:
        raise Refusal("--tls-key needs --tls-cert.")
    if certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
        except OSError as error:
            raise Refusal(f"The certificate {certificate} and its key cannot be used: {error}") from None
    app = VesselTumorApp(str(Path(__file__).parents[1]), str(studies), conf)
    api = create_api(app.service, app.info)
    uvicorn.run(api, host=host, port=port, access_log=False, ssl_certfile=certificate, ssl_keyfile=key)
