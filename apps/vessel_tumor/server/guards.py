"""Who may connect, and how much they may send."""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_UPLOAD = 2 << 30
LARGEST_OTHER_BODY = 1 << 20
TOO_LARGE = "The request is too large. The limits are 2 GiB for an upload and 1 MiB for anything else."
PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip")
ONLY_LOCAL = (
    "This server holds patients' scans and has no accounts, so it answers only programs on its own machine. "
    "Run the viewer there, or connect through an SSH tunnel."
)


def _is_this_machine(address: str, scope: Scope) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback or address == (scope.get("server") or [""])[0]


def _names_this_machine(host: str, scope: Scope) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return name in ("localhost", "0.0.0.0", socket.gethostname().lower()) or _is_this_machine(name, scope)


def objection(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    # nginx forwards as HTTP/1.0, and adds no header unless told to.
    if scope["http_version"] == "1.0" or any(name.startswith(PROXY_HEADERS) for name in headers):
        return f"The request came through a proxy. {ONLY_LOCAL}"
    if not _is_this_machine((scope.get("client") or [""])[0], scope):
        return f"The request came from another machine. {ONLY_LOCAL}"
    # A web page can point its own host name at this machine, or send requests across origins.
    host = headers.get("host", "")
    if not _names_this_machine(host, scope):
        return f"The request names another host; use http://127.0.0.1 with the port. {ONLY_LOCAL}"
    foreign_origin = headers.get("origin", f"//{host}").partition("//")[2] != host
    foreign_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if foreign_origin or (foreign_site and headers.get("sec-fetch-dest") != "document"):
        return f"The request came from another web site. {ONLY_LOCAL}"
    return None


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if reason := objection(scope):
            return await JSONResponse({"detail": reason}, 403)(scope, receive, send)
        headers = Headers(scope=scope)
        is_upload = headers.get("content-type", "").startswith("multipart/") and scope["method"] in ("PUT", "POST")
        is_upload &= any(part in scope["path"] for part in ("/infer/", "/datastore", "/session", "/model/", "/proxy/"))
        allowance = LARGEST_UPLOAD if is_upload else LARGEST_OTHER_BODY
        if int(headers.get("content-length", 0)) > allowance:
            return await JSONResponse({"detail": TOO_LARGE}, 413)(scope, receive, send)

        async def counted() -> Message:
            nonlocal allowance
            message = await receive()
            allowance -= len(message.get("body", b""))
            if allowance < 0:
                raise HTTPException(413, TOO_LARGE)
            return message

        return await self._app(scope, counted, send)
