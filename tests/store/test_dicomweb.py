"""The DICOMweb client against a small server that answers as cloud archives do, and Orthanc does not."""

import json
import threading
import time
from contextlib import ExitStack
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from vessel_tumor.errors import ArchiveFault
from vessel_tumor.store.archive import dicomweb
from vessel_tumor.store.archive.dicomweb import DicomWeb
from vessel_tumor.store.archive.login import TOKEN, TOKEN_FILE


@pytest.fixture
def serve():
    """Starts a server whose `answer(query)` gives a status, headers and JSON. Gives its address and its logins."""

    def start(answer):
        logins = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                logins.append(self.headers.get("Authorization"))
                status, headers, body = answer(dict(parse_qsl(urlsplit(self.path).query)))
                self.send_response(status)
                for name, text in headers.items():
                    self.send_header(name, text)
                self.end_headers()
                self.wfile.write(b"" if body is None else json.dumps(body).encode())

            def do_POST(self):
                self.do_GET()

        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/v2", logins

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(("most", "requests"), [(200, 4), (100, 7)])
def test_a_search_keeps_within_the_archives_page_limit(serve, most, requests):
    series = [{"0020000E": {"vr": "UI", "Value": [f"1.{number}"]}} for number in range(450)]

    def answer(query):
        limit, offset = int(query.get("limit", 100)), int(query["offset"])
        page = series[offset : offset + limit]
        return (400, {}, None) if limit > most else (200, {}, page) if page else (204, {}, None)

    url, logins = serve(answer)
    assert DicomWeb(url).search("series", {}) == series
    assert len(logins) == requests


def test_a_token_file_is_read_for_each_request(serve, monkeypatch, tmp_path):
    url, logins = serve(lambda _: (200, {}, []))
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_USERNAME", "archive")
    monkeypatch.setenv(TOKEN, "fixed")
    DicomWeb(url).matches("qido", "series")
    monkeypatch.setenv(TOKEN_FILE, str(tmp_path / "token"))
    client = DicomWeb(url)
    with pytest.raises(ArchiveFault, match=f"{TOKEN_FILE} cannot be read"):
        client.matches("qido", "series")
    for text in ("first\n", "", "Bearer second\r\n"):
        (tmp_path / "token").write_text(text)
        client.matches("qido", "series")
    client.store([b""])
    assert logins == [f"Bearer {token}" for token in ("fixed", "first", "first", "second", "second")]


@pytest.mark.parametrize(("token", "cause"), [("secret", "may have expired"), ("secret\nmore", "one token")])
def test_a_bad_token_is_named_but_not_shown(serve, monkeypatch, caplog, token, cause):
    caplog.set_level("DEBUG")
    monkeypatch.setenv(TOKEN, token)
    with pytest.raises(ArchiveFault, match=cause) as fault:
        DicomWeb(serve(lambda _: (401, {}, None))[0]).matches("qido", "series")
    assert TOKEN in str(fault.value) and "secret" not in f"{fault.value} {caplog.text}"


def test_a_token_follows_a_redirect_only_within_the_archive(serve, monkeypatch):
    monkeypatch.setenv(TOKEN, "secret")
    other, others_logins = serve(lambda _: (200, {}, []))
    url, logins = serve(lambda query: (307, {"Location": other if query else "/v2/series?moved=1"}, None))
    DicomWeb(url).matches("qido", "series")
    assert (logins, others_logins) == (["Bearer secret"] * 2, [None])


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("wait", "pauses"),
    [("4", [4, 4]), ("3600", []), (formatdate(time.time() + 86400, usegmt=True), []), ("soon", [])],
    ids=["brief", "long", "date", "malformed"],
)
def test_a_busy_archive_is_waited_for_only_briefly(serve, monkeypatch, status, wait, pauses):
    slept = []
    monkeypatch.setattr(dicomweb.time, "sleep", slept.append)
    url, logins = serve(lambda _: (status, {"Retry-After": wait}, None))
    with pytest.raises(ArchiveFault, match="is busy"):
        DicomWeb(url).matches("qido", "series")
    assert slept == pauses and len(logins) == len(pauses) + 1


def test_a_request_succeeds_after_a_brief_wait(serve):
    replies = iter([(429, {"Retry-After": "1"}, None), (200, {}, [{}])])
    assert DicomWeb(serve(lambda _: next(replies))[0]).matches("qido", "series") == [{}]


FAILED = {"00081198": {"vr": "SQ", "Value": [{"00081197": {"vr": "US", "Value": [0xA700]}}]}}
WARNED = {"00081198": {"vr": "SQ"}, "00081199": {"vr": "SQ", "Value": [{"00081196": {"vr": "US", "Value": [1]}}]}}


@pytest.mark.parametrize(
    ("status", "report", "cause"),
    [
        (202, FAILED, "did not store.*A700H"),
        (200, [FAILED], "did not store"),
        (409, FAILED, "did not store"),
        (202, None, "did not confirm"),
        (500, None, "with 500"),
        (202, WARNED, None),
        (200, None, None),
    ],
)
def test_an_object_is_stored_only_if_the_reply_says_so(serve, status, report, cause):
    client = DicomWeb(serve(lambda _: (status, {}, report))[0])
    if cause:
        with pytest.raises(ArchiveFault, match=cause):
            client.store([b"object"])
    else:
        assert client.store([b"object"]).status_code == status
