"""Who may connect, and how much they may send."""

import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vessel_tumor.options import PlainHttp
from vessel_tumor.server.auth.callers import Callers

LARGEST_UPLOAD = 2 << 30
LARGEST_OTHER_BODY = 1 << 20
TOO_LARGE = "The request is too large. The limits are 2 GiB for an upload and 1 MiB for anything else."
PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip")
ONLY_LOCAL = (
    "This server holds patients' scans and has no accounts, so it answers only programs on its own machine. "
    "To work from other machines, make an account with `vessel-tumor users add`."
)
NEEDS_TLS = (
    "This server takes no password or token from another machine over plain HTTP, where others could read it. "
    "Use its https:// address. If it has none, its admin can give it a certificate, or put it behind a proxy that "
    "sends X-Forwarded-Proto and is named in FORWARDED_ALLOW_IPS, or accept the risk with `--plain-http on` "
    "(`--conf plain_http on` for the launcher)."
)
UPLOAD_PATHS = ("/infer/", "/datastore", "/session", "/model/", "/proxy/", "/app/")
ALWAYS_SENT = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}


def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _is_this_machine(address: str, scope: Scope) -> bool:
    if not (parsed := _ip_address(address)):
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback or address == (scope.get("server") or [""])[0]


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _names_this_machine(host: str, scope: Scope) -> bool:
    name = _host_name(host)
    return name in ("localhost", "0.0.0.0", socket.gethostname().lower()) or _is_this_machine(name, scope)


def _why_not_local(scope: Scope, headers: Headers) -> str | None:
    # nginx forwards as HTTP/1.0, and adds no header unless told to.
    if scope["http_version"] == "1.0" or any(name.startswith(PROXY_HEADERS) for name in headers):
        return "The request came through a proxy."
    if not _is_this_machine((scope.get("client") or [""])[0], scope):
        return "The request came from another machine."
    # A web page can point its own host name at this machine.
    if not _names_this_machine(headers.get("host", ""), scope):
        return "The request names another host; use http://127.0.0.1 with the port."
    return None


def _lacks_tls(scope: Scope, headers: Headers, plain_http: PlainHttp) -> bool:
    """Return whether the request crossed a network in the clear, against the admin's wish."""
    if scope["scheme"] == "https" or plain_http is True:
        return False
    # From a trusted proxy, uvicorn has put these two headers into the scope.
    peer = (scope.get("client") or [""])[0]
    if "x-forwarded-for" in headers:
        return not _is_this_machine(peer, scope)
    if headers.get("x-forwarded-proto") == "http":
        return True
    # A peer without an IP address, as on a Unix socket, is on this machine.
    if not _ip_address(peer) or _is_this_machine(peer, scope):
        return False
    # Docker forwards a port of the host's loopback from the address of its bridge.
    return not (plain_http == "localhost" and _host_name(headers.get("host", "")) in ("localhost", "127.0.0.1", "::1"))


def objection(scope: Scope, *, accounts: bool, plain_http: PlainHttp = False) -> str | None:
    """Return why the request is not answered, or None if it is."""
    headers = Headers(scope=scope)
    if not accounts and (reason := _why_not_local(scope, headers)):
        return f"{reason} {ONLY_LOCAL}"
    # The login page is refused too, so that nobody is asked for a password.
    if accounts and scope["path"] != "/health" and _lacks_tls(scope, headers, plain_http):
        return NEEDS_TLS
    host = headers.get("host", "")
    foreign_origin = headers.get("origin", f"//{host}").partition("//")[2] != host
    foreign_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if foreign_origin or (foreign_site and headers.get("sec-fetch-dest") != "document"):
        return "The request came from another web site, or through a proxy that changed its Host header."
    return None


class _Body:
    """A request's body, up to its limit."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        headers, self._receive = Headers(scope=scope), receive
        has_body = scope["method"] in ("PUT", "POST")
        is_upload = has_body and headers.get("content-type", "").startswith("multipart/")
        is_upload &= any(part in scope["path"] for part in UPLOAD_PATHS)
        self._allowance = LARGEST_UPLOAD if is_upload else LARGEST_OTHER_BODY
        # Once it has a token, the stock client repeats its last body's length on requests that have none.
        self.too_large = has_body and int(headers.get("content-length", 0)) > self._allowance
        self._coming = has_body and "expect" not in headers

    async def __call__(self) -> Message:
        message = await self._receive()
        self._coming = message.get("more_body", False)
        self._allowance -= len(message.get("body", b""))
        if self._allowance < 0:
            raise HTTPException(413, TOO_LARGE)
        return message

    async def discard(self) -> None:
        """Read the rest, or the sender gets a broken connection in place of the reason for a refusal."""
        with suppress(HTTPException):
            while self._coming and self._allowance >= 0:
                await self()


class Guard:
    def __init__(self, app: ASGIApp, callers: Callers, plain_http: PlainHttp = False) -> None:
        self._app, self._callers, self._plain_http = app, callers, plain_http

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        caller = self._callers.identify(scope)
        scope.setdefault("state", {})["caller"] = caller
        accounts = not caller or caller.way != "local"
        if reason := objection(scope, accounts=accounts, plain_http=self._plain_http):
            return await JSONResponse({"detail": reason}, 403)(scope, receive, send)
        if (body := _Body(scope, receive)).too_large:
            return await JSONResponse({"detail": TOO_LARGE}, 413)(scope, receive, send)

        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(ALWAYS_SENT)
                if message["status"] == 307:
                    # The router's redirect for a missing slash knows neither a personal address nor a proxy's TLS.
                    prefix = f"/u/{caller.secret}" if caller and caller.way == "address" else ""
                    headers["Location"] = prefix + urlsplit(headers["Location"])._replace(scheme="", netloc="").geturl()
                if message["status"] in (401, 403):
                    await body.discard()
            await send(message)

        return await self._app(scope, body, answer)
