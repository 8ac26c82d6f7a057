"""Who may do what: every route, the limits on logins, and the accounts' commands."""

import io
import json
import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from argon2 import PasswordHasher
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient

from harness import PASSWORD
from support import save_vessels
from vessel_tumor.errors import Busy, NotSignedIn, Refusal
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.auth import logins
from vessel_tumor.server.auth.access import guarded_router
from vessel_tumor.server.service import Service
from vessel_tumor.store.accounts import store
from vessel_tumor.store.accounts.roles import Role

# The least role for each route. It is written out here so that opening one takes two edits.
ROUTES = {
    None: """
        GET /health, GET /auth/, POST /auth/token, GET /auth/login, POST /auth/login""",
    Role.CLINICIAN: """
        GET /, GET /info, GET /info/, GET /openapi.json, GET /auth/me, GET /auth/token/valid, GET /auth/account,
        POST /auth/logout, POST /auth/password, POST /auth/address, POST /auth/revoke,
        POST /infer/{model}, PUT /datastore/, PUT /datastore/image,
        PUT /session/, GET /session/{session_id}, DELETE /session/{session_id},
        GET /datastore/image, HEAD /datastore/image, GET /datastore/image/info, GET /proxy/dicom/{address:path},
        GET /app/, GET /app/files/{name}, GET /app/setting, POST /app/cases, POST /app/uploads,
        POST /app/uploads/{upload}, POST /app/results, POST /app/comparisons, GET /app/results/{result}/layers/{name},
        GET /app/results/{result}/files/{name}, POST /app/results/{result}/send,
        GET /ohif, GET /ohif/tasks.json, GET /ohif/usual-series.json, GET /ohif/{address:path},
        GET /ohif/series.json, GET /ohif/grid.json, GET /ohif/registered.json, GET /ohif/dicomweb/studies,
        GET /ohif/dicomweb/studies/{study}/series, GET /ohif/dicomweb/studies/{study}/metadata,
        GET /ohif/dicomweb/studies/{study}/series/{series}/instances/{instance}/frames/1""",
    Role.ANNOTATOR: """
        GET /datastore/, POST /reload, PUT /datastore/image/info,
        GET /datastore/label, HEAD /datastore/label, PUT /datastore/label, GET /datastore/label/info,
        POST /datastore/label/convert,
        POST /activelearning, POST /activelearning/, POST /activelearning/{strategy}, DELETE /team/reservation,
        GET /train/, GET /batch/infer, GET /scoring/, POST /proxy/dicom/{address:path},
        GET /ohif/reservation.json, GET /ohif/checked-slices.json""",
    Role.REVIEWER: """
        DELETE /datastore/label, PUT /datastore/label/info, PUT /datastore/updatelabelinfo, GET /team/,
        POST /train/, POST /train/{model}, DELETE /train/, POST /batch/infer/{model}, DELETE /batch/infer,
        POST /scoring/{method}, DELETE /scoring/, GET /model/info/{model}, GET /app/team, GET /app/training""",
    Role.ADMIN: """
        POST /app/models/{model}/promote, POST /app/models/{model}/roll-back,
        DELETE /datastore/, DELETE /datastore/image, GET /datastore/dataset, GET /logs/, GET /audit/,
        GET /model/{model}, PUT /model/{model}, DELETE /model/{model}, GET /model/file/{model},
        GET /patient, DELETE /patient""",
}
LEAST = {tuple(route.split()): role for role, routes in ROUTES.items() for route in routes.split(",")}
ELSEWHERE = "192.0.2.7"


@pytest.fixture(autouse=True)
def quick_hashes(monkeypatch):
    monkeypatch.setattr(store, "_hasher", PasswordHasher(1, 8, 1))


@pytest.fixture
def api(workspace):
    return create_api(Service(workspace, ServerOptions()), dict)


@pytest.fixture
def tokens(workspace):
    store = workspace.accounts
    return {role: store.new_token(store.add(f"{role}1", role, PASSWORD), "personal") for role in Role}


def client_of(api, token="", address="127.0.0.1", url="http://localhost"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return TestClient(api, url, headers=headers, client=(address, 1), follow_redirects=False)


def registered(api):
    return {(method, route.path) for route in iter_route_contexts(api.routes) for method in route.methods}


def filled(path):
    return re.sub(r"\{.*?\}", "x", path)


def sign_in(client, name="annotator1", password=PASSWORD, **fields):
    return client.post("/auth/login", data={"username": name, "password": password, **fields})


def test_every_route_asks_for_its_role_and_no_other(api, tokens):
    assert registered(api) == set(LEAST)
    clients = {None: client_of(api)} | {role: client_of(api, token) for role, token in tokens.items()}
    for (method, path), least in LEAST.items():
        for role, client in clients.items():
            reply = client.request(method, filled(path))
            if least and not role:
                assert reply.status_code == 401, (method, path)
            elif least and role < least:
                assert reply.status_code == 403, (method, path, role)
            else:
                assert reply.status_code < 500, (method, path)
                assert "needs the role" not in reply.text and "not signed in" not in reply.text, (method, path, role)
                assert method != "HEAD" or reply.status_code not in (401, 403)


def test_without_accounts_no_route_answers_another_machine(api):
    stranger = client_of(api, address=ELSEWHERE)
    assert {stranger.request(method, filled(path)).status_code for method, path in registered(api)} == {403}
    assert "users add" in stranger.get("/info/").json()["detail"]
    assert client_of(api).get("/auth/").json() == {"enabled": False}


def test_a_route_that_states_no_role_cannot_be_registered():
    with pytest.raises(AttributeError, match="rule"):
        guarded_router().get("/open")(lambda: None)


def test_with_accounts_other_machines_and_proxies_are_answered_but_not_other_sites(api, tokens):
    client = client_of(api, tokens[Role.CLINICIAN], ELSEWHERE, "https://scans.invalid")
    assert client.get("/auth/me", headers={"X-Forwarded-For": "192.0.2.8"}).json()["name"] == "clinician1"
    assert client.get("/auth/me", headers={"Origin": "http://scans.invalid:81"}).status_code == 403


def test_no_route_but_health_answers_another_machine_over_plain_http_unless_the_admin_asked(api, workspace, tokens):
    client = client_of(api, tokens[Role.ADMIN], ELSEWHERE, "http://scans.invalid")
    answered = {path for method, path in registered(api) if client.request(method, filled(path)).status_code != 403}
    assert answered == {"/health"}
    assert "--plain-http on" in sign_in(client).json()["detail"]
    asked = create_api(Service(workspace, ServerOptions.parse({"plain_http": "on"})), dict)
    assert sign_in(client_of(asked, "", ELSEWHERE, "http://scans.invalid")).status_code == 303


def test_the_server_stays_shut_when_the_last_account_or_their_file_goes(api, workspace, tokens):
    client = client_of(api, tokens[Role.ADMIN])
    for account in workspace.accounts.all():
        workspace.accounts.remove(account)
    restarted = store.Accounts(workspace.folder / "accounts.sqlite")
    restarted.catch_up()
    assert restarted.in_use
    assert client.get("/info/").status_code == 401
    (workspace.folder / "accounts.sqlite").unlink()
    assert client_of(api).get("/info/").status_code == 401


def test_a_token_expires_and_a_personal_address_carries_neither_admin_nor_a_login(api, workspace, tokens, monkeypatch):
    client, admin = client_of(api), f"/u/{tokens[Role.ADMIN]}"
    assert client.get(f"{admin}/team/").status_code == 200
    assert "personal address" in client.get(f"{admin}/audit/").json()["detail"]
    assert client.get(f"{admin}/team").headers["location"] == f"{admin}/team/"
    lifted = workspace.accounts.new_token(workspace.accounts.get("admin1"), "address")
    assert [client_of(api, lifted).get(path).status_code for path in ("/team/", "/audit/")] == [200, 403]
    login = workspace.accounts.new_token(workspace.accounts.get("admin1"), "login")
    assert client.get(f"/u/{login}/info/").status_code == 401
    assert client_of(api, login).get("/audit/").status_code == 200
    later = time.time() + store.LOGIN_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert client_of(api, login).get("/info/").status_code == 401
    assert client.get(f"{admin}/info/").status_code == 200


@pytest.mark.parametrize(
    ("wanted", "landing"),
    [
        ("/ohif/label?a=1", "/ohif/label?a=1"),
        *((far, "/app/") for far in ("//x.invalid", "/\\x.invalid", "/\t/x", "x")),
    ],
)
def test_a_browser_signs_in_and_goes_on_within_this_site(api, tokens, wanted, landing):
    browser = client_of(api, url="https://localhost")
    sent_to = browser.get("/ohif/label?a=1", headers={"Accept": "text/html"}).headers["location"]
    assert 'value="/ohif/label?a=1"' in browser.get(sent_to).text
    assert "<b>" not in sign_in(browser, "<b>", next='"><b>').text
    reply = sign_in(browser, " ANNOTATOR1", next=wanted)
    assert reply.headers["location"] == landing
    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(reply.headers["set-cookie"].split("; "))
    assert browser.get("/auth/me").json() == {"name": "annotator1", "role": "annotator"}
    (secret,) = browser.cookies.values()
    browser.post("/auth/logout")
    assert client_of(api, secret).get("/auth/me").status_code == 401


def test_a_new_password_needs_the_old_and_revokes_every_other_token(api, tokens):
    browser, program, new = client_of(api), client_of(api, tokens[Role.ANNOTATOR]), PASSWORD[::-1]
    sign_in(browser)
    assert browser.post("/auth/password", data={"password": new, "new": new}).status_code == 401
    assert browser.post("/auth/address", data={"password": new}).status_code == 401
    assert browser.post("/auth/password", data={"password": PASSWORD, "new": "short"}).status_code == 422
    assert program.get("/auth/me").status_code == 200
    assert browser.post("/auth/password", data={"password": PASSWORD, "new": new}).status_code == 200
    assert [one.get("/auth/me").status_code for one in (browser, program)] == [200, 401]
    assert [sign_in(browser, password=one).status_code for one in (PASSWORD, new)] == [401, 303]


def test_nobody_revokes_anothers_token(api, workspace, tokens):
    for token in workspace.accounts.tokens():
        client_of(api, tokens[Role.ADMIN]).post("/auth/revoke", data={"number": token.id})
    assert [token.account.role for token in workspace.accounts.tokens()] == list(Role)[:-1]


def test_wrong_passwords_are_limited_by_name_and_by_address(workspace, tokens):
    clock = [0.0]
    limited = logins.Logins(workspace, lambda: clock[0])

    def outcome(name, password, address):
        try:
            return limited.verify(name, password, address).name
        except Refusal as refusal:
            return type(refusal)

    assert {outcome("admin1", PASSWORD, "a") for _ in range(60)} == {"admin1"}
    with ThreadPoolExecutor(12) as pool:
        at_once = list(pool.map(lambda _: outcome("Admin1", "wrong", "a"), range(12)))
    assert (at_once.count(NotSignedIn), at_once.count(Busy)) == (5, 7)
    assert [outcome("admin1", PASSWORD, address) for address in "ab"] == [Busy, "admin1"]
    assert [outcome("admin1", "wrong", str(number)) for number in range(21)] == [NotSignedIn] * 20 + [Busy]
    assert [outcome(f"typed{number}", "wrong", "c") for number in range(51)] == [NotSignedIn] * 50 + [Busy]
    clock[0] += logins.WINDOW_SECONDS
    assert outcome("admin1", PASSWORD, "a") == "admin1"
    assert {entry.who for entry in workspace.audit.latest(-1)} == {"admin1", "unknown:"}


def test_nothing_is_shown_or_changed_while_the_audit_trail_cannot_be_written(api, workspace, tokens, monkeypatch):
    def full(*_):
        error = sqlite3.OperationalError()
        error.sqlite_errorcode = sqlite3.SQLITE_FULL
        raise error

    save_vessels(workspace.root, "angio1", 1, shape=(16, 16, 16))
    headers = {"Authorization": f"Bearer {tokens[Role.ADMIN]}"}
    client = TestClient(api, "http://localhost", headers=headers)
    monkeypatch.setattr(workspace.audit, "record", full)
    assert client.get("/datastore/image?image=angio1").status_code == 507
    assert client.put("/datastore/image/info?image=angio1", data={"info": '{"a": 1}'}).status_code == 507
    assert workspace.studies.all_info() == {}


def test_the_commands_manage_accounts_for_a_running_server(api, run, workspace, studies, monkeypatch):
    def users(action, *words, typed="", status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return run("users", action, studies, *words, status=status)

    composed, decomposed, add = "Équipe 1", "E\N{COMBINING ACUTE ACCENT}quipe  1", ("--role", "annotator")
    assert "12 to" in users("add", composed, *add, typed="short\n", status=1)
    for name in ("user-xyz", "shell:root", " ", "a\x1b"):
        assert "A name" in users("add", name, *add, typed=PASSWORD, status=1)
    assert client_of(api).get("/info/").status_code == 200
    users("add", composed, *add, typed=f"\N{BYTE ORDER MARK}{PASSWORD}\r\n")
    assert "exists" in users("add", decomposed.upper(), *add, typed=PASSWORD, status=1)
    assert sign_in(browser := client_of(api), decomposed).status_code == 303

    address = users("token", composed, "--url", "http://localhost/").strip()
    program = client_of(api, secret := users("token", composed).strip())
    users("role", composed, "--role", "reviewer")
    assert client_of(api).get(f"{address}/auth/me").json() == {"name": composed, "role": "reviewer"}
    users("revoke", composed, "--id", re.search(r"(\d+) \(until", users("list"))[1])
    assert [client_of(api).get(address).status_code, program.get("/").status_code] == [401, 200]
    users("password", composed, typed=PASSWORD[::-1])
    assert [one.get("/").status_code for one in (browser, program)] == [401, 401]
    users("remove", composed)
    assert sign_in(browser, composed, PASSWORD[::-1]).status_code == 401
    assert composed not in users("list")
    assert "no account" in users("token", composed, status=1)

    stored = workspace.folder / "accounts.sqlite"
    assert stored.stat().st_mode & 0o077 == 0
    assert not any(
        text.encode() in file.read_bytes() for text in (PASSWORD, secret) for file in stored.parent.glob("*.*")
    )
    actions = [entry["action"] for entry in json.loads(run("audit", studies, "--subject", composed, "--json"))]
    assert [actions[0], actions[-1]] == ["added account", "removed account"]
