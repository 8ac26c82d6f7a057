"""Talking to a DICOMweb archive. Its own client library has no time limits, and never ends some paged searches."""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry
from requests.auth import HTTPBasicAuth
from requests_toolbelt import MultipartDecoder

from vessel_tumor.errors import ArchiveFault, Refusal, TooLarge

Service = Literal["qido", "wado", "stow"]
Match = dict[str, Any]
CONNECT_SECONDS, SILENCE_SECONDS = 5, 30
PAGE = 1000
# One for each of the server's threads.
CONNECTIONS = 40
MOST_MATCHES = 200_000
LARGEST_SERIES = 2 << 30
SERIES_UID, INSTANCE_UID = "0020000E", "00080018"
DICOM_JSON = "application/dicom+json"
DICOM_PARTS = 'multipart/related; type="application/dicom"'
SEARCH_FILTER = "MONAI_LABEL_DICOMWEB_SEARCH_FILTER"


def value(match: Match, tag: str) -> Any:
    return (match.get(tag, {}).get("Value") or [None])[0]


def _login() -> HTTPBasicAuth | None:
    for prefix in ("MONAI_LABEL_DICOMWEB", "MONAI_LABEL_DATASTORE"):
        if user := os.environ.get(f"{prefix}_USERNAME"):
            return HTTPBasicAuth(user.encode(), os.environ.get(f"{prefix}_PASSWORD", "").encode())
    return None


def search_filter() -> dict[str, str]:
    """The admin's further search keys. The launcher fills in CT for the modality, so that key is ignored."""
    try:
        return {key: str(text) for key, text in json.loads(os.environ.get(SEARCH_FILTER, "{}")).items()} | {
            "Modality": "MR"
        }
    except (ValueError, AttributeError):
        raise Refusal(f'{SEARCH_FILTER} must be a JSON object, such as {{"StudyDate": "20250101-"}}.') from None


def path_of(study: str, series: str | None = None) -> str:
    return f"studies/{quote(study, '')}/series" + (f"/{quote(series, '')}" if series else "")


class DicomWeb:
    def __init__(self, url: str) -> None:
        self._url, self._host = url, urlsplit(url).netloc
        self._session = requests.Session()
        self._session.auth = _login()
        # An archive may close an idle connection just as it is reused. Storing an object twice does no harm.
        again = Retry(total=1, connect=0, allowed_methods=("GET", "POST"))
        self._session.mount(url, HTTPAdapter(pool_maxsize=CONNECTIONS, max_retries=again))

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except requests.exceptions.SSLError:
            cause = "has a certificate that is not trusted. Name its authority's file in REQUESTS_CA_BUNDLE"
        except requests.Timeout:
            cause = "did not answer in time. Try again later"
        except requests.JSONDecodeError:
            cause = "does not answer in DICOMweb. Check the address, which usually ends in /dicom-web"
        except requests.RequestException:
            cause = "cannot be reached, or cut the transfer. Try again when it is back"
        else:
            return
        raise ArchiveFault(f"The archive at {self._host} {cause}.") from None

    def request(self, service: Service, method: str, path: str, **arguments: Any) -> requests.Response:
        """The whole reply, whatever its status."""
        prefix = os.environ.get(f"MONAI_LABEL_{service.upper()}_PREFIX", "").strip("/")
        url = "/".join(filter(None, (self._url, prefix, path)))
        with self._faults():
            timeout = (CONNECT_SECONDS, SILENCE_SECONDS)
            with self._session.request(method, url, timeout=timeout, stream=True, **arguments) as response:
                if int(response.headers.get("content-length", 0)) > LARGEST_SERIES:
                    raise TooLarge("The series is larger than the limit of 2 GiB.")
                _ = response.content
        if response.status_code in (401, 403):
            raise ArchiveFault(
                f"The archive at {self._host} refused the login. "
                "Set MONAI_LABEL_DICOMWEB_USERNAME and MONAI_LABEL_DICOMWEB_PASSWORD."
            )
        return response

    def _checked(self, service: Service, method: str, path: str, **arguments: Any) -> requests.Response:
        response = self.request(service, method, path, **arguments)
        if not response.ok:
            raise ArchiveFault(
                f"The archive at {self._host} answered a {service.upper()} request with {response.status_code}."
            )
        return response

    def matches(self, service: Service, path: str, keys: Mapping[str, Any] | None = None) -> list[Match]:
        response = self._checked(service, "GET", path, params=keys, headers={"Accept": DICOM_JSON})
        with self._faults():
            response.encoding = "utf-8"
            found = response.json() if response.content else []
        if not isinstance(found, list) or not all(isinstance(match, dict) for match in found):
            raise ArchiveFault(f"The archive at {self._host} does not answer in DICOMweb.")
        return found

    def metadata(self, instances: str, uid: str) -> list[Match]:
        return self.matches("wado", f"{instances}/{quote(uid, '')}/metadata")

    def search(self, path: str, keys: Mapping[str, Any], identifier: str = SERIES_UID) -> list[Match]:
        """Every page. An archive may give fewer matches than asked for and still have more."""
        found: dict[str, Match] = {}
        offset = 0
        while True:
            page, before = self.matches("qido", path, {**keys, "limit": PAGE, "offset": offset}), len(found)
            found |= {value(match, identifier): match for match in page}
            if len(found) == before:
                return list(found.values())
            if len(found) > MOST_MATCHES:
                raise ArchiveFault(f"The archive has over {MOST_MATCHES:,} series. Narrow it with {SEARCH_FILTER}.")
            offset += len(page)

    def download(self, study: str, series: str, count: int, target: Path) -> None:
        """Write at least `count` instances into a zip, as the archive stores them."""
        accept = {"Accept": f"{DICOM_PARTS}; transfer-syntax=*"}
        response = self._checked("wado", "GET", path_of(study, series), headers=accept)
        is_whole = "multipart/" in response.headers.get("content-type", "") and b"--" in response.content[-4:]
        parts = MultipartDecoder.from_response(response).parts if is_whole else ()
        if len(parts) < max(count, 1):
            raise ArchiveFault(f"The archive at {self._host} cut the transfer of a series. Try again.")
        with zipfile.ZipFile(target, "w") as bundle:
            for number, part in enumerate(parts):
                bundle.writestr(f"{number}.dcm", part.content)

    def store(self, instances: list[bytes]) -> requests.Response:
        boundary = os.urandom(16).hex()
        heading = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        body = b"".join(heading + instance + b"\r\n" for instance in instances) + f"--{boundary}--\r\n".encode()
        headers = {"Content-Type": f"{DICOM_PARTS}; boundary={boundary}", "Accept": DICOM_JSON}
        return self._checked("stow", "POST", "studies", data=body, headers=headers)
