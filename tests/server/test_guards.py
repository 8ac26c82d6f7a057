"""The guard's decisions, on requests made up in memory."""

import pytest
from fastapi import FastAPI, Request
from fastapi.testclient import TestClient

from vessel_tumor.server.auth.callers import Callers
from vessel_tumor.server.auth.guards import LARGEST_OTHER_BODY, Guard, objection


def scope(client="127.0.0.1", server="127.0.0.1", http_version="1.1", scheme="http", **headers):
    headers = {"host": "localhost:8000"} | headers
    encoded = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return {
        "client": (client, 1),
        "server": (server, 8000),
        "http_version": http_version,
        "headers": encoded,
        "scheme": scheme,
        "path": "/auth/token",
    }


@pytest.mark.parametrize(
    "request_",
    [
        scope(),
        scope(client="::1", host="[::1]:8000"),
        scope(client="::ffff:127.0.0.1", host="0.0.0.0:8000"),
        scope(client="192.0.2.1", server="192.0.2.1", host="192.0.2.1:8000"),
        scope(origin="http://localhost:8000", sec_fetch_site="same-origin"),
    ],
)
def test_programs_on_this_machine_are_answered(request_):
    assert objection(request_, accounts=False) is None


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (scope(client="192.0.2.7", server="192.0.2.1"), "another machine"),
        (scope(x_forwarded_proto="https"), "proxy"),
        (scope(x_real_ip="192.0.2.7"), "proxy"),
        (scope(via="1.1 gateway"), "proxy"),
        (scope(http_version="1.0"), "proxy"),
        (scope(host="localhost.site.invalid"), "another host"),
        (scope(host="["), "another host"),
        (scope(origin="null"), "another web site"),
        (scope(origin="http://localhost:3000"), "another web site"),
        (scope(sec_fetch_site="cross-site", sec_fetch_dest="image"), "another web site"),
    ],
)
def test_others_are_told_why_not(request_, cause):
    assert cause in objection(request_, accounts=False)


BRIDGE = {"client": "172.17.0.1", "server": "172.17.0.2"}


@pytest.mark.parametrize(
    ("request_", "plain_http", "answered"),
    [
        (scope(), False, True),
        (scope(client="192.0.2.7", scheme="https"), False, True),
        (scope(client="192.0.2.7"), False, False),
        (scope(client="192.0.2.7"), True, True),
        (scope(client="192.0.2.7", x_forwarded_proto="https"), False, False),
        (scope(client="unknown", x_forwarded_for="unknown"), False, False),
        (scope(x_forwarded_proto="http"), False, False),
        (scope(**BRIDGE, host="127.0.0.1:8000"), "localhost", True),
        (scope(**BRIDGE, host="scans.invalid:8000"), "localhost", False),
        (scope(**BRIDGE, host="127.0.0.1:8000", x_forwarded_for="192.0.2.7"), "localhost", False),
    ],
)
def test_passwords_cross_a_network_only_under_tls(request_, plain_http, answered):
    assert (objection(request_, accounts=True, plain_http=plain_http) is None) == answered


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_past_the_limit_is_refused(declared, workspace):
    api = FastAPI()

    @api.post("/train/")
    async def length(request: Request):
        return len(await request.body())

    client = TestClient(Guard(api, Callers(workspace.accounts)), base_url="http://localhost", client=("127.0.0.1", 1))
    for size, status in ((LARGEST_OTHER_BODY, 200), (LARGEST_OTHER_BODY + 1, 413)):
        assert client.post("/train/", content=bytes(size) if declared else iter([bytes(size)])).status_code == status
