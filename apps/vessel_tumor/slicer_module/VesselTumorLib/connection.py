"""Requests to the server."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import requests

CONNECT_SECONDS, ANSWER_SECONDS = 10, 600


class Problem(Exception):
    """Something that the annotator can mend. The message says how."""


class Connection:
    def __init__(self, address: str, name: str, password: str) -> None:
        """Sign in if the server has accounts. Otherwise work is filed under the name."""
        self._address, self._name, self._password = address.strip().rstrip("/"), name.strip(), password
        # Without a personal address's token, which is as good as a password.
        self.server = self._address.partition("/u/")[0]
        self._session = requests.Session()
        if self.ask("GET", "/auth/").json()["enabled"]:
            self._sign_in()

    def _sign_in(self) -> None:
        answer = self._send("POST", "/auth/token", data={"username": self._name, "password": self._password})
        self._session.headers["Authorization"] = f"Bearer {_require_success(answer).json()['access_token']}"

    def _send(self, method: str, path: str, **arguments: Any) -> requests.Response:
        try:
            timeout = CONNECT_SECONDS, ANSWER_SECONDS
            return self._session.request(method, self._address + path, timeout=timeout, **arguments)
        except requests.RequestException as error:
            # Its text would show a personal address.
            raise Problem(f"The server does not answer ({type(error).__name__}). Your work is still here.") from None

    def ask(self, method: str, path: str, **arguments: Any) -> requests.Response:
        answer = self._send(method, path, **arguments)
        if answer.status_code == 401 and "Authorization" in self._session.headers:
            # The login has expired.
            self._sign_in()
            answer = self._send(method, path, **arguments)
        return _require_success(answer)

    def signed(self, options: dict[str, Any]) -> dict[str, Any]:
        return {**options, "client_id": self._name}

    def send_form(
        self, method: str, path: str, image: str, options: dict[str, Any], label: Path | None
    ) -> requests.Response:
        files = {"label": (label.name, label.read_bytes())} if label else None
        form = {"params": json.dumps(self.signed(options))}
        return self.ask(method, path, params={"image": image}, data=form, files=files)

    def infer(self, model: str, image: str, options: dict[str, Any], label: Path | None) -> tuple[bytes, Any]:
        """Return a model's mask as a .seg.nrrd, and its result."""
        answer = self.send_form("POST", f"/infer/{model}", image, {**options, "result_extension": ".seg.nrrd"}, label)
        boundary = answer.headers["Content-Type"].partition("boundary=")[2]
        parts = (b"\r\n" + answer.content).split(f"\r\n--{boundary}".encode())[1:-1]
        result, mask = (part.partition(b"\r\n\r\n")[2] for part in parts)
        return mask, json.loads(result)


def _require_success(answer: requests.Response) -> requests.Response:
    if answer.ok:
        return answer
    is_json = answer.headers.get("Content-Type") == "application/json"
    raise Problem(answer.json()["detail"] if is_json else f"The server answered {answer.status_code}.")
