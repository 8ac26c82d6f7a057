"""Signing in: as Slicer's dialog asks, and in a browser, where people also look after their own account."""

import re
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Form, Query, Request, Response
from fastapi.responses import RedirectResponse

from vessel_tumor.errors import Busy, Conflict, NotSignedIn, Refusal
from vessel_tumor.server.auth.access import CLINICIAN, PUBLIC, Who, guarded_router, needs
from vessel_tumor.server.auth.account_pages import Outcome, account_page, login_page
from vessel_tumor.server.auth.callers import Caller, cookie_name
from vessel_tumor.server.routes import Served
from vessel_tumor.server.service import Service
from vessel_tumor.store.accounts.store import LOGIN_SECONDS, PERSONAL_DAYS, Account, Token

router = guarded_router(prefix="/auth")
Field = Annotated[str, Form()]
HOME, ACCOUNT = "/app/", "/auth/account"
ACCOUNT_FORMS = ("/auth/logout", "/auth/password", "/auth/address", "/auth/revoke")
ENDED = "Your login had ended, so that was not done. Sign in, and try again."
# OHIF keeps unsaved work in the browser, and none of it may outlast a sign-out.
CLEAR_STORAGE = {"Clear-Site-Data": '"storage"'}
# Browsers take two slashes, or a backslash, for another site.
OWN_ADDRESS = re.compile(r"/(?!/)[!-\[\]-~]*")


def _wants_html(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def opens_a_page(request: Request) -> bool:
    """Return whether a browser will show the answer as a page."""
    return _wants_html(request) and (request.method == "GET" or request.scope["path"] in ACCOUNT_FORMS)


def to_login(request: Request) -> Response:
    """Send a browser that is not signed in to the login page, and from there back to where it was."""
    if request.scope["path"] == "/auth/logout":
        return RedirectResponse("/auth/login", 303, CLEAR_STORAGE)
    if request.method != "GET":
        return RedirectResponse(f"/auth/login?{urlencode({'next': ACCOUNT, 'ended': 'true'})}", 303)
    query = request.scope["query_string"].decode("latin-1")
    wanted = request.scope["path"] + (f"?{query}" if query else "")
    return RedirectResponse(f"/auth/login?{urlencode({'next': wanted}, errors='replace')}", 303)


def _address(request: Request) -> str:
    return request.client.host if request.client else ""


def _is_secure(request: Request) -> bool:
    return "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))


def _sign_in(service: Service, request: Request, name: str, password: str) -> str:
    if not service.workspace.accounts.in_use:
        raise Conflict("This server has no accounts, and needs no login.")
    account = service.logins.verify(name, password, _address(request))
    service.workspace.audit.record(account.name, "signed in", address=_address(request))
    return service.workspace.accounts.new_token(account, "login")


def _with_cookie(response: Response, request: Request, secret: str) -> Response:
    response.set_cookie(cookie_name(request), secret, LOGIN_SECONDS, secure=_is_secure(request), httponly=True)
    return response


def _token_of(who: Caller) -> Token:
    if not who.token:
        raise Conflict("This server has no accounts.")
    return who.token


def _own_account(who: Caller) -> Account:
    """Return the caller's account, which becomes the subject of the audit entry."""
    who.subject = who.name
    return _token_of(who).account


def _personal_tokens(service: Service, account: Account) -> list[Token]:
    return [one for one in service.workspace.accounts.tokens() if one.account == account and one.kind != "login"]


def _status(refusal: Refusal) -> int:
    return 429 if isinstance(refusal, Busy) else 401 if isinstance(refusal, NotSignedIn) else 422


def _show_outcome(service: Service, who: Caller, request: Request, outcome: Outcome) -> Response:
    """Answer a form. A browser is sent on to the account page, so that a reload does not send the form again."""
    who.refused, own = outcome.status >= 400, _token_of(who).account
    if who.way != "cookie" or not _wants_html(request):
        return account_page(own, _personal_tokens(service, own), outcome)
    service.logins.outcomes.keep(who.secret, outcome)
    return RedirectResponse(ACCOUNT, 303)


@router.get("/")
@needs(PUBLIC)
async def needs_a_login(who: Who) -> dict[str, bool]:
    """Whether the caller must sign in. Slicer then shows its login dialog."""
    return {"enabled": not who or who.way not in ("local", "address")}


@router.post("/token")
@needs(PUBLIC)
def token(service: Served, request: Request, response: Response, username: Field, password: Field) -> dict[str, Any]:
    response.headers["Cache-Control"] = "no-store"
    secret = _sign_in(service, request, username, password)
    return {"access_token": secret, "token_type": "Bearer", "expires_in": LOGIN_SECONDS}


@router.get("/token/valid")
@router.get("/me")
@needs(CLINICIAN)
async def me(who: Who) -> dict[str, str]:
    """The caller's name and role. The name is empty on a server without accounts."""
    return {"name": who.name, "role": str(who.role)}


@router.get("/login", include_in_schema=False)
@needs(PUBLIC)
async def login_form(who: Who, wanted: Annotated[str, Query(alias="next")] = HOME, ended: bool = False) -> Response:
    return RedirectResponse(HOME, 303) if who and not who.token else login_page(wanted, message=ENDED if ended else "")


@router.post("/login", include_in_schema=False)
@needs(PUBLIC)
def login(
    service: Served,
    request: Request,
    username: Field = "",
    password: Field = "",
    wanted: Annotated[str, Form(alias="next")] = HOME,
) -> Response:
    try:
        secret = _sign_in(service, request, username, password)
    except Refusal as refusal:
        return login_page(wanted, username, str(refusal), _status(refusal))
    return _with_cookie(RedirectResponse(wanted if OWN_ADDRESS.fullmatch(wanted) else HOME, 303), request, secret)


@router.post("/logout", include_in_schema=False)
@needs(CLINICIAN, did="signed out")
def logout(service: Served, who: Who, request: Request) -> Response:
    if (own := _token_of(who)).kind == "login":
        service.workspace.accounts.revoke([own])
    response = RedirectResponse("/auth/login", 303, CLEAR_STORAGE)
    response.delete_cookie(cookie_name(request))
    return response


@router.get("/account", include_in_schema=False)
@needs(CLINICIAN)
def account(service: Served, who: Who) -> Response:
    own = _token_of(who).account
    return account_page(own, _personal_tokens(service, own), service.logins.outcomes.take(who.secret))


@router.post("/password", include_in_schema=False)
@needs(CLINICIAN, did="changed password")
def change_password(service: Served, who: Who, request: Request, password: Field = "", new: Field = "") -> Response:
    accounts, own = service.workspace.accounts, _own_account(who)
    try:
        accounts.set_password(service.logins.verify(own.name, password, _address(request)), new)
    except Refusal as refusal:
        return _show_outcome(service, who, request, Outcome(str(refusal), _status(refusal)))
    who.secret = accounts.new_token(own, "login")
    said = "Your password is changed. Your other logins and personal addresses are revoked."
    return _with_cookie(_show_outcome(service, who, request, Outcome(said)), request, who.secret)


@router.post("/address", include_in_schema=False)
@needs(CLINICIAN, did="made token")
def new_address(service: Served, who: Who, request: Request, password: Field = "") -> Response:
    """Make a personal address. It outlasts the login, so it takes the password again."""
    own = _own_account(who)
    try:
        service.logins.verify(own.name, password, _address(request))
    except Refusal as refusal:
        return _show_outcome(service, who, request, Outcome(str(refusal), _status(refusal)))
    secret = service.workspace.accounts.new_token(own, "address")
    address = f"{'https' if _is_secure(request) else 'http'}://{request.headers.get('host')}/u/{secret}"
    said = f"This address is shown once, and lasts {PERSONAL_DAYS} days. Keep it as you would a password."
    return _show_outcome(service, who, request, Outcome(said, address=address))


@router.post("/revoke", include_in_schema=False)
@needs(CLINICIAN, did="revoked tokens")
def revoke(service: Served, who: Who, number: Annotated[int, Form()]) -> Response:
    own = _own_account(who)
    service.workspace.accounts.revoke([one for one in _personal_tokens(service, own) if one.id == number])
    return RedirectResponse(ACCOUNT, 303)
