"""The login and account pages. They hold no script and fetch nothing, so no other route need be open."""

from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader

from vessel_tumor.store.accounts.store import SHORTEST_PASSWORD, Account, Token

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_templates = Environment(loader=PackageLoader("vessel_tumor.server.auth"), autoescape=True)


def _page(template: str, status: int, **values: Any) -> HTMLResponse:
    text = _templates.get_template(template).render(values, fault=status >= 400)
    return HTMLResponse(text.encode(errors="replace"), status, HEADERS)


def login_page(wanted: str, name: str = "", message: str = "", status: int = 200) -> HTMLResponse:
    return _page("login.html", status, wanted=wanted, name=name, message=message)


def account_page(
    account: Account, tokens: list[Token], message: str = "", status: int = 200, address: str = ""
) -> HTMLResponse:
    until = {token.id: token.last_day for token in tokens}
    return _page(
        "account.html", status, account=account, until=until, message=message, address=address, least=SHORTEST_PASSWORD
    )
