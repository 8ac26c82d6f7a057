"""A real Orthanc with its DICOMweb plugin.

Debian's Orthanc cannot bind to one address, so it runs in a network namespace of its own. A relay on loopback
reaches it through a Unix socket, and can also play an archive that is down or cuts transfers.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import requests

PROGRAM = shutil.which("Orthanc", path=f"{os.environ['PATH']}:/usr/sbin")
PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
INNER_PORT = 8042


def _pump(source, target, allowance=lambda: None):
    passed = 0
    with suppress(OSError):
        while chunk := source.recv(1 << 16):
            passed += len(chunk)
            if allowance() is not None and passed > allowance():
                break
            target.sendall(chunk)
    for end in (source, target):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    source.close()


def _relay(listener, connect, allowance=lambda: None):
    with suppress(OSError):
        while True:
            client, _ = listener.accept()
            try:
                server = connect()
            except OSError:
                client.close()
                continue
            for end in (client, server):
                if end.family == socket.AF_INET:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=(client, server), daemon=True).start()
            threading.Thread(target=_pump, args=(server, client, allowance), daemon=True).start()


class Orthanc:
    """Set `cut_after` to end each connection after that many bytes of replies: 0 is an archive that is down."""

    def __init__(self, folder, login=None, **settings):
        self.folder, self.login, self.settings, self.cut_after = folder, login, settings, None

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"{self.address}/dicom-web"
        settings = {
            "StorageDirectory": str(self.folder / "storage"),
            "HttpPort": INNER_PORT,
            "DicomServerEnabled": False,
            "SyncStorageArea": False,
            "HttpCompressionEnabled": False,
            "AuthenticationEnabled": bool(self.login),
            "RegisteredUsers": dict([self.login] if self.login else []),
            "Plugins": [str(PLUGIN)],
            "DicomWeb": {"Enable": True},
        }
        (self.folder / "orthanc.json").write_text(json.dumps(settings | self.settings))
        # A Unix socket's path may be only about 100 bytes long.
        self._door = Path(tempfile.mkdtemp(), "orthanc")
        command = ["unshare", "--map-root-user", "--net", sys.executable, __file__, self.folder, self._door]
        with (self.folder / "orthanc.log").open("wb") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        threading.Thread(
            target=_relay, args=(self._listener, self._connect, lambda: self.cut_after), daemon=True
        ).start()
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.RequestException):
                self.request("GET", "/system")
                return self
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError(f"Orthanc did not start:\n{(self.folder / 'orthanc.log').read_text()}")

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._process.stdin.close()
        self._process.wait()
        shutil.rmtree(self._door.parent)

    def _connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self._door))
        return connection

    def request(self, method, path, **arguments):
        with requests.Session() as session:
            session.trust_env = False
            response = session.request(method, self.address + path, auth=self.login, timeout=120, **arguments)
        response.raise_for_status()
        return response

    def store(self, *paths):
        """Files, or every file under folders."""
        for path in paths:
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                if file.is_file():
                    self.request("POST", "/instances", data=file.read_bytes())

    def segs(self):
        """Orthanc's ids of the segmentation objects."""
        return self.request("POST", "/tools/find", json={"Level": "Instance", "Query": {"Modality": "SEG"}}).json()


def _run_in_namespace(folder, door):
    subprocess.run([shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin"), "link", "set", "lo", "up"], check=True)
    listener = socket.create_server(door, family=socket.AF_UNIX)
    inward = (listener, lambda: socket.create_connection(("127.0.0.1", INNER_PORT)))
    threading.Thread(target=_relay, args=inward, daemon=True).start()
    with subprocess.Popen([PROGRAM, f"{folder}/orthanc.json"]) as process:
        # Ends with the tests, even if they are killed.
        sys.stdin.read()
        process.kill()


if __name__ == "__main__":
    _run_in_namespace(*sys.argv[1:])
