"""The login and account pages. They hold no script and fetch nothing, so no other route need be open."""

import threading
from typing import Any, NamedTuple

from cachetools import TTLCache
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader

from vessel_tumor.store.accounts.store import SHORTEST_PASSWORD, Account, Token

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
OUTCOME_SECONDS, MOST_OUTCOMES = 60, 1000
_templates = Environment(loader=PackageLoader("vessel_tumor.server.auth"), autoescape=True)


class Outcome(NamedTuple):
    """What came of one of the account page's forms."""

    message: str = ""
    status: int = 200
    address: str = ""


class Outcomes:
    """Keeps each login's last outcome for the one page that its browser asks for next."""

    def __init__(self) -> None:
        self._lock, self._kept = threading.Lock(), TTLCache[str, Outcome](MOST_OUTCOMES, OUTCOME_SECONDS)

    def keep(self, secret: str, outcome: Outcome) -> None:
        with self._lock:
            self._kept[secret] = outcome

    def take(self, secret: str) -> Outcome:
        with self._lock:
            return self._kept.pop(secret, Outcome())


def _page(template: str, status: int, **values: Any) -> HTMLResponse:
    text = _templates.get_template(template).render(values, fault=status >= 400)
    return HTMLResponse(text.encode(errors="replace"), status, HEADERS)


def login_page(wanted: str, name: str = "", message: str = "", status: int = 200) -> HTMLResponse:
    return _page("login.html", status, wanted=wanted, name=name, message=message)


def account_page(account: Account, tokens: list[Token], outcome: Outcome) -> HTMLResponse:
    until = {token.id: token.last_day for token in tokens}
    return _page("account.html", account=account, until=until, least=SHORTEST_PASSWORD, **outcome._asdict())
