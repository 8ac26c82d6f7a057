"""Every route states the role that it needs, which is checked before the body is read, and what it is audited as."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from vessel_tumor.errors import Forbidden, NotSignedIn, Refusal
from vessel_tumor.server.auth.callers import Caller
from vessel_tumor.server.service import Service
from vessel_tumor.store.accounts.audit import BEGUN, DONE, FAILED, REFUSED
from vessel_tumor.store.accounts.roles import Role

CLINICIAN, ANNOTATOR, REVIEWER, ADMIN = Role
PUBLIC = None
SIGN_IN = (
    "You are not signed in, or your login or personal address has expired or was revoked. "
    "Sign in at /auth/login; in a browser, use another tab, so that this one keeps your work."
)
CASE_PARAMETERS = ("image", "label", "id", "case")

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


@dataclass(frozen=True)
class Rule:
    role: Role | None
    saw: str
    did: str


def needs(role: Role | None, *, saw: str = "", did: str = "") -> Callable[[Endpoint], Endpoint]:
    """State a route's role, under its decorator. It is audited as "saw …" for a look, or `did` for a change."""

    def mark(endpoint: Endpoint) -> Endpoint:
        endpoint.rule = Rule(role, saw, did)  # type: ignore[attr-defined]
        return endpoint

    return mark


class GuardedRoute(APIRoute):
    @property
    def rule(self) -> Rule:
        """What `needs` stated. A route without it fails here, as it is registered."""
        return self.endpoint.rule  # type: ignore[attr-defined]

    def get_route_handler(self) -> Handler:
        handler, rule = super().get_route_handler(), self.rule

        async def guarded(request: Request) -> Response:
            if rule.role is PUBLIC:
                return await handler(request)
            if not (caller := request.state.caller):
                raise NotSignedIn(SIGN_IN)
            return await _AuditedRequest(request, caller, rule, self.path).answer(handler)

        return guarded


def guarded_router(**options: Any) -> APIRouter:
    return APIRouter(route_class=GuardedRoute, **options)


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Who = Annotated[Caller, Depends(_caller)]


class _AuditedRequest:
    """Checks one request's role and audits it. If the trail cannot be written, nothing is shown or changed."""

    def __init__(self, request: Request, caller: Caller, rule: Rule, route: str) -> None:
        self._request, self._caller, self._rule, self._route = request, caller, rule, route
        self._service: Service = request.app.state.service
        self._audit = self._service.workspace.audit

    async def answer(self, handler: Handler) -> Response:
        rule, caller = self._rule, self._caller
        assert rule.role
        try:
            caller.require(rule.role)
        except Forbidden:
            await self._record_once(rule.did or f"{self._request.method} {self._route}", REFUSED)
            raise
        if rule.did:
            return await self._change(handler)
        response = await handler(self._request)
        if rule.saw:
            response.headers.setdefault("Cache-Control", "no-store")
            if caller.token and response.status_code < 400:
                await self._record_once(f"saw {rule.saw}", DONE)
        return response

    async def _change(self, handler: Handler) -> Response:
        subject, outcome = self._subject(), FAILED
        entry = await run_in_threadpool(self._record, self._rule.did, subject, BEGUN)
        try:
            response = await handler(self._request)
            outcome = REFUSED if response.status_code >= 400 or self._caller.refused else DONE
            return response
        except (Refusal, HTTPException, RequestValidationError):
            outcome = REFUSED
            raise
        finally:
            # The change stands, so its answer must too.
            with suppress(Exception):
                subject, detail = self._subject() or subject, self._caller.detail
                await run_in_threadpool(self._audit.settle, entry, subject, detail, outcome)
                for other in self._caller.other_subjects:
                    await run_in_threadpool(self._record, self._rule.did, other, outcome)

    async def _record_once(self, action: str, outcome: str) -> None:
        """Record an entry unless the same one is recent: a viewer asks for one scan hundreds of times."""
        recent = self._service.recently_audited
        for subject in (self._subject(), *self._caller.other_subjects):
            if (key := (self._caller.name, self._address(), action, subject, self._caller.detail)) not in recent:
                await run_in_threadpool(self._record, action, subject, outcome)
                recent[key] = True

    def _record(self, action: str, subject: str, outcome: str) -> int:
        caller = self._caller
        return self._audit.record(caller.audited_as, action, subject, caller.detail, outcome, self._address())

    def _address(self) -> str:
        return self._request.client.host if self._request.client else ""

    def _subject(self) -> str:
        if self._caller.subject:
            return self._caller.subject
        given: dict[str, str] = {**self._request.query_params, **self._request.path_params}
        # A name that is no case's may be an uploaded file's, and so a patient's.
        for name in (given[key] for key in CASE_PARAMETERS if given.get(key)):
            with suppress(Refusal):
                return self._service.workspace.studies.at_hand.view(name).case.id
        return given["model"] if given.get("model") in self._service.models else ""
