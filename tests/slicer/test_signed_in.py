"""Both Slicer modules on a server with accounts, up to a training run's verdict."""

import time

import numpy as np
import pytest

from harness import PASSWORD, PlainServer
from slicer_core import Refused
from vessel_tumor.store.workspace import Workspace

from .conftest import Studies


@pytest.fixture(scope="module")
def department(core, tmp_path_factory):
    folder = tmp_path_factory.mktemp("department")
    (folder / "studies").mkdir()
    with PlainServer(folder / "studies", folder / "client", auto_train="off", draft_ahead="off") as server:
        server.tokens = {f"{role}1": server.add_account(f"{role}1", role) for role in ("annotator", "reviewer")}
        yield Studies(server)


def end_logins(server):
    accounts = Workspace(server.studies).accounts
    accounts.revoke([token for token in accounts.tokens() if token.kind == "login"])


def test_the_stock_module_signs_in_labels_and_trains(core, department):
    server, scan = department.server, department.add("vessel")
    with pytest.raises(Refused, match="401"):
        core.with_stock_module(server.url, login=("annotator1", "wrong"))
    slicer = core.with_stock_module(server.url, login=("annotator1", PASSWORD), clientId="someone else")
    assert "@t-" in slicer.next_sample()["id"]
    slicer.paint("vessel", scan.as_in(slicer) > 0)
    end_logins(server)
    slicer.submit()
    assert np.array_equal(department.stored(slicer, scan), scan.as_in(slicer))
    assert department.record(scan, token=server.tokens["reviewer1"])["annotator"] == "annotator1"
    slicer.next_sample(case=scan.id)
    assert np.array_equal(slicer.segment("vessel"), scan.as_in(slicer))
    with pytest.raises(Refused, match="needs the role reviewer"):
        slicer.train("vessel")

    slicer = core.with_stock_module(f"{server.url}/u/{server.tokens['reviewer1']}")
    slicer.train("vessel", minutes=0.1)
    shares = []
    while (bars := slicer.watch_training())[0]:
        shares.append(bars[1])
        time.sleep(0.3)
    run = server.request("GET", "/train/", server.tokens["reviewer1"]).json()
    assert run["status"] == "DONE", run["details"]
    assert 1 < max(shares) <= bars[1] == 100

    slicer = core.with_own_module(server.url, login=("annotator1", PASSWORD))
    ((_, verdicts, _),) = slicer.press("Training verdict")
    assert f"vessel: {run['result']['message']}" in verdicts and "served" in verdicts


def test_the_own_module_signs_in_again_and_keeps_no_secret(core, department):
    server, scan = department.server, department.add("tumor")
    with pytest.raises(Refused, match="password is wrong"):
        core.with_own_module(server.url, login=("annotator1", "wrong"))
    slicer = core.with_own_module(server.url, login=("annotator1", PASSWORD))
    slicer.open_case(scan.id)
    end_logins(server)
    slicer.press("Submit whole scan")
    assert department.record(scan, token=server.tokens["reviewer1"])["annotator"] == "annotator1"
    assert sorted(slicer.state().settings.values()) == ["annotator1", server.url]
    slicer = core.with_own_module(f"{server.url}/u/{server.tokens['annotator1']}")
    slicer.open_case(scan.id)
    assert sorted(slicer.state().settings.values()) == ["", server.url]
