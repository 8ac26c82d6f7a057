"""Running without MONAI Label's launcher, whose app class takes seconds to import."""

import ssl
from pathlib import Path

import uvicorn

from vessel_tumor.errors import Refusal
from vessel_tumor.server.api import create_api
from vessel_tumor.server.faults import GRACE_SECONDS
from vessel_tumor.server.service import started_service
from vessel_tumor.store.locations import Location


def serve(
    studies: Location, conf: dict[str, str], host: str, port: int, certificate: Path | None, key: Path | None
) -> None:
    if key and not certificate:
        raise Refusal("--tls-key needs --tls-cert.")
    if certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
        except OSError as error:
            raise Refusal(f"The certificate {certificate} and its key cannot be used: {error}") from None
    service = started_service(str(studies), conf)
    api = create_api(service, service.info)
    uvicorn.run(
        api,
        host=host,
        port=port,
        access_log=False,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
