"""Requests that wait for the cores, on a real socket: those whose client has gone leave, and no others."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
import uvicorn

from support import save_vessels, wait_for
from vessel_tumor.inference import turns
from vessel_tumor.learning.model import Model
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.api import create_api
from vessel_tumor.server.service import Service
from vessel_tumor.store.workspace import Workspace

CASES = 4


@pytest.fixture
def service(studies, monkeypatch):
    monkeypatch.setattr(turns, "MOST_WAITING", CASES)
    for number in range(CASES):
        save_vessels(studies, f"p{number}", number, labelled=False)
    return Service(Workspace(studies), ServerOptions())


@pytest.fixture
def send(service):
    def post(path, **params):
        connection = HTTPConnection(*listener.getsockname(), timeout=120)
        body = urlencode({"params": json.dumps(params)})
        connection.request("POST", path, body, {"Content-Type": "application/x-www-form-urlencoded"})
        return connection

    server = uvicorn.Server(uvicorn.Config(create_api(service, service.info), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: server.started)
        yield post
        server.should_exit = True
        thread.join()


@pytest.fixture
def predictions(monkeypatch):
    calls, real = [], Model.segment
    monkeypatch.setattr(Model, "segment", lambda *given, **named: calls.append(1) or real(*given, **named))
    return calls


def status_of(connection):
    with connection.getresponse() as response:
        connection.close()
        return response.status


@pytest.mark.parametrize("path", ["/infer/vessel?image=", "/app/results?case="])
def test_requests_whose_clients_have_gone_make_room_and_never_run(service, send, predictions, path, caplog):
    with turns.segmentation_slot():
        gone = [send(f"{path}p{number}") for number in (1, 2, 3, 3)]
        wait_for(lambda: len(turns._queue) == CASES and service.drafter._requests == len(gone))
        assert status_of(send("/infer/vessel?image=p0")) == 429
        for connection in gone:
            connection.close()
        staying = send("/infer/vessel?image=p0")
        wait_for(lambda: service.drafter._requests == 1 and len(turns._queue) == 2)
    assert status_of(staying) == 200 and len(predictions) == 1
    assert not service.drafter._awaited and not turns._under_way and "failed" not in caplog.text


def test_a_draft_that_is_to_be_stored_is_made_though_its_client_has_gone(service, send):
    with turns.segmentation_slot():
        storing, other = send("/infer/vessel?image=p0", save_label=True), send("/infer/vessel?image=p1")
        wait_for(lambda: len(turns._queue) == 3)
        storing.close()
        other.close()
        wait_for(lambda: len(turns._queue) < 3)
    wait_for(lambda: not service.drafter.in_demand())
    assert service.datastore.get_labeled_images("original") == ["p0"]


def test_whoever_shared_a_draft_with_a_client_that_has_gone_still_gets_it(service, send):
    with turns.segmentation_slot():
        first = send("/infer/vessel?image=p0")
        wait_for(lambda: len(turns._queue) == 2)
        second = send("/infer/vessel?image=p0")
        wait_for(lambda: service.drafter._awaited)
        first.close()
        wait_for(lambda: service.drafter._requests == 1)
    assert status_of(second) == 200


def test_turns_come_in_order_of_arrival():
    served = []

    def take_turn(number):
        with turns.segmentation_slot():
            served.append(number)

    with ThreadPoolExecutor(8) as callers, turns.segmentation_slot():
        for number in range(8):
            callers.submit(take_turn, number)
            wait_for(lambda count=number + 2: len(turns._queue) == count)
    assert served == list(range(8))
