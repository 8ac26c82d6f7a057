"""Who a request comes from, as shown by a token in its address, its header or its cookie."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlencode

from cachetools import TTLCache
from starlette.requests import Request
from starlette.types import Scope

from vessel_tumor.errors import Forbidden
from vessel_tumor.store.accounts.roles import Role
from vessel_tumor.store.accounts.store import Accounts, Token

PERSONAL_PREFIX = re.compile(r"/+u/+([^/]*)/*")
TICKET = re.compile(r"@t-([0-9a-f]{32})$")
TICKET_SECONDS = 600
MOST_TICKETS = 2000
# A personal address ends up in Slicer's settings and log, and no viewer needs more.
MOST_BY_ADDRESS = Role.REVIEWER

Way = Literal["local", "address", "header", "cookie", "ticket"]


@dataclass
class Caller:
    """Who sent one request. Its route may set its audit entry's `subject`, `detail` and `refused`."""

    role: Role
    way: Way
    # None on a server without accounts.
    token: Token | None = None
    secret: str = ""
    subject: str = ""
    # Further cases that it concerns, each of which gets an entry too.
    other_subjects: list[str] = field(default_factory=list)
    detail: str = ""
    # For a refusal that is answered with a redirect.
    refused: bool = False

    def __repr__(self) -> str:
        return f"Caller({self.name!r})"

    @property
    def name(self) -> str:
        return self.token.account.name if self.token else ""

    @property
    def audited_as(self) -> str:
        return self.name or "local:"

    def require(self, role: Role, what: str = "This") -> None:
        if self.role >= role:
            return
        if self.token and self.token.account.role >= role:
            raise Forbidden(f"{what} needs the role {role}, which a personal address does not carry. Sign in.")
        raise Forbidden(f"{what} needs the role {role}, and {self.name} has the role {self.role}.")

    def signed(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters with the account's name as `client_id`, so that nobody works under another's."""
        return params | {"client_id": self.name} if self.token else params


def cookie_name(request: Request) -> str:
    """Return the login cookie's name. It holds the port, since a browser shares cookies between a host's ports."""
    return "vessel_tumor" + re.sub(r"\D", "", request.headers.get("host", "").rpartition(":")[2])


class Callers:
    """Identifies callers and issues download tickets. For use on the event loop only."""

    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        # By ticket: the secret that asked for it, and the image that it opens.
        self._tickets = TTLCache[str, tuple[str, str]](MOST_TICKETS, TICKET_SECONDS)

    def need_accounts(self) -> bool:
        self._accounts.catch_up()
        return self._accounts.in_use

    def identify(self, scope: Scope) -> Caller | None:
        """Return the caller, or None if not signed in.

        Strips any secret from the scope's address, which may be logged.
        """
        in_address, ticket = _take_personal_prefix(scope), _take_ticket(scope)
        if not self.need_accounts():
            return Caller(Role.ADMIN, "local")
        request = Request(scope)
        scheme, _, in_header = request.headers.get("authorization", "").partition(" ")
        # Slicer falls back on its login dialog once a personal address is revoked.
        offered: list[tuple[Way, str]] = [
            ("header", in_header.strip() if scheme.lower() == "bearer" else ""),
            ("address", in_address),
            ("ticket", self._secret_behind(ticket, request)),
            ("cookie", request.cookies.get(cookie_name(request), "")),
        ]
        for way, secret in offered:
            if secret and (token := self._accounts.token(secret)) and (way, token.kind) != ("address", "login"):
                most = MOST_BY_ADDRESS if "address" in (way, token.kind) else Role.ADMIN
                return Caller(min(token.account.role, most), way, token, secret)
        return None

    def with_ticket(self, caller: Caller, image: str) -> str:
        """Return an id that opens this one scan for a few minutes: Slicer downloads by id, and leaves its token out."""
        ticket = secrets.token_hex(16)
        self._tickets[ticket] = caller.secret, image
        return f"{image}@t-{ticket}"

    def ticketed(self, caller: Caller) -> dict[str, str]:
        """Return each id with a ticket that the caller was given, and its plain id."""
        return {
            f"{image}@t-{ticket}": image for ticket, (secret, image) in self._tickets.items() if secret == caller.secret
        }

    def _secret_behind(self, ticket: str, request: Request) -> str:
        secret, image = self._tickets.get(ticket, ("", ""))
        asked = request.method, request.scope["path"], request.query_params.multi_items()
        return secret if asked == ("GET", "/datastore/image", [("image", image)]) else ""


def _take_personal_prefix(scope: Scope) -> str:
    if not (prefix := PERSONAL_PREFIX.match(scope["path"])):
        return ""
    scope["path"] = "/" + scope["path"][prefix.end() :]
    scope["raw_path"] = scope["path"].encode(errors="replace")
    return prefix[1]


def _take_ticket(scope: Scope) -> str:
    if b"t-" not in scope["query_string"]:
        return ""
    query = Request(scope).query_params.multi_items()
    if not (tickets := [found[1] for _, value in query if (found := TICKET.search(value))]):
        return ""
    scope["query_string"] = urlencode([(key, TICKET.sub("", value)) for key, value in query]).encode()
    return tickets[0]
