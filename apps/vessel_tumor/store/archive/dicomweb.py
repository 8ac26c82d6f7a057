"""Talking to a DICOMweb archive. Its own client library has no time limits, and never ends some paged searches."""

import json
import math
import os
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry
from requests_toolbelt import MultipartDecoder
from urllib3.exceptions import InvalidHeader

from vessel_tumor.errors import ArchiveFault, Refusal, TooLarge
from vessel_tumor.store.archive.login import archive_login, login_advice

Service = Literal["qido", "wado", "stow"]
Match = dict[str, Any]
CONNECT_SECONDS, SILENCE_SECONDS = 5, 30
# How long one request waits, in all, for an archive that asks for patience.
BUSY_SECONDS = 10
BUSY = (429, 503)
# The most that Azure allows.
PAGE = 200
# One for each of the server's threads.
CONNECTIONS = 40
MOST_MATCHES = 200_000
LARGEST_SERIES = 2 << 30
SERIES_UID, INSTANCE_UID = "0020000E", "00080018"
STORED, FAILED, OTHER_FAILURES, FAILURE_REASON = "00081199", "00081198", "0008119A", "00081197"
DICOM_JSON = "application/dicom+json"
DICOM_PARTS = 'multipart/related; type="application/dicom"'
SEARCH_FILTER = "MONAI_LABEL_DICOMWEB_SEARCH_FILTER"


def values(match: Any, tag: str) -> list[Any]:
    """Returns an element's values; none if it is absent or malformed."""
    element = match.get(tag) if isinstance(match, dict) else None
    found = element.get("Value") if isinstance(element, dict) else None
    return found if isinstance(found, list) else []


def value(match: Match, tag: str) -> Any:
    return next(iter(values(match, tag)), None)


def whole(match: Match, tag: str) -> int | None:
    """Returns an element's whole number; None if it is absent or no integer string could hold it."""
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (number := int(float(value(match, tag)))) < 1 << 31:
            return number
    return None


def _seconds_to_wait(response: requests.Response) -> float:
    """Returns the pause that a busy archive asks for: at least a second, so that the tries are few."""
    with suppress(InvalidHeader, ValueError, OverflowError):
        return max(Retry().parse_retry_after(response.headers.get("retry-after", "")), 1)
    return math.inf


def _why_not_stored(response: requests.Response, count: int) -> str | None:
    """Returns what a STOW reply says against its instances. 202 may mean failures, or only warnings."""
    report = None
    with suppress(requests.JSONDecodeError):
        report = response.json()
    if isinstance(report, list) and report:
        report = report[0]
    if failures := values(report, FAILED) + values(report, OTHER_FAILURES):
        reason = whole(failures[0], FAILURE_REASON)
        return "did not store the object" + (f" (failure reason {reason:04X}H)" if reason else "")
    if not response.ok:
        return f"answered a STOW request with {response.status_code}"
    if response.status_code == requests.codes.accepted and len(values(report, STORED)) < count:
        return "did not confirm that it stored the object"
    return None


def search_filter() -> dict[str, str]:
    """Return the admin's further search keys. The launcher fills in CT for the modality, so that key is ignored."""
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
        self._session.auth = archive_login()
        self._paging = {"limit": PAGE}
        # An archive may close an idle connection just as it is reused. Storing an object twice does no harm.
        again = Retry(total=1, connect=0, allowed_methods=("GET", "POST"), respect_retry_after_header=False)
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
        """Send a request, and return the whole reply, whatever its status."""
        prefix = os.environ.get(f"MONAI_LABEL_{service.upper()}_PREFIX", "").strip("/")
        url = "/".join(filter(None, (self._url, prefix, path)))
        response = self._send(method, url, **arguments)
        patience: float = BUSY_SECONDS
        while response.status_code in BUSY and (pause := _seconds_to_wait(response)) <= patience:
            time.sleep(pause)
            patience -= pause + response.elapsed.total_seconds()
            response = self._send(method, url, **arguments)
        if response.status_code in (401, 403):
            raise ArchiveFault(f"The archive at {self._host} refused the login. {login_advice()}")
        if response.status_code in BUSY:
            raise ArchiveFault(f"The archive at {self._host} is busy ({response.status_code}). Try again later.")
        return response

    def _send(self, method: str, url: str, **arguments: Any) -> requests.Response:
        timeout = (CONNECT_SECONDS, SILENCE_SECONDS)
        with self._faults(), self._session.request(method, url, timeout=timeout, stream=True, **arguments) as response:
            if int(response.headers.get("content-length", 0)) > LARGEST_SERIES:
                raise TooLarge("The series is larger than the limit of 2 GiB.")
            _ = response.content
        return response

    def _require_ok(self, service: Service, response: requests.Response) -> None:
        if not response.ok:
            raise ArchiveFault(
                f"The archive at {self._host} answered a {service.upper()} request with {response.status_code}."
            )

    def matches(self, service: Service, path: str, keys: Mapping[str, Any] | None = None) -> list[Match]:
        response = self.request(service, "GET", path, params=keys, headers={"Accept": DICOM_JSON})
        if response.status_code in (400, 413) and keys and keys.get("limit") == PAGE:
            # An archive that allows fewer chooses the page's size itself.
            page = self.matches(service, path, {key: keys[key] for key in keys if key != "limit"})
            self._paging = {}
            return page
        self._require_ok(service, response)
        with self._faults():
            response.encoding = "utf-8"
            found = response.json() if response.content else []
        if not isinstance(found, list) or not all(isinstance(match, dict) for match in found):
            raise ArchiveFault(f"The archive at {self._host} does not answer in DICOMweb.")
        return found

    def metadata(self, study: str, series: str, instance: str | None = None) -> list[Match]:
        """Returns the header of one instance, or of each in the series."""
        path = path_of(study, series) + (f"/instances/{quote(instance, '')}" if instance else "")
        return self.matches("wado", f"{path}/metadata")

    def search(self, path: str, keys: Mapping[str, Any], identifier: str = SERIES_UID) -> list[Match]:
        """Return the matches of every page. An archive may give fewer than asked for and still have more."""
        found: dict[str, Match] = {}
        offset = 0
        while True:
            page, before = self.matches("qido", path, {**keys, **self._paging, "offset": offset}), len(found)
            found |= {value(match, identifier): match for match in page}
            if len(found) == before:
                return list(found.values())
            if len(found) > MOST_MATCHES:
                raise ArchiveFault(f"The archive has over {MOST_MATCHES:,} series. Narrow it with {SEARCH_FILTER}.")
            offset += len(page)

    def download(self, study: str, series: str, count: int, target: Path) -> None:
        """Write at least `count` instances into a zip, as the archive stores them."""
        accept = {"Accept": f"{DICOM_PARTS}; transfer-syntax=*"}
        response = self.request("wado", "GET", path_of(study, series), headers=accept)
        self._require_ok("wado", response)
        is_whole = "multipart/" in response.headers.get("content-type", "") and b"--" in response.content[-4:]
        parts = MultipartDecoder.from_response(response).parts if is_whole else ()
        if len(parts) < max(count, 1):
            raise ArchiveFault(f"The archive at {self._host} cut the transfer of a series. Try again.")
        with zipfile.ZipFile(target, "w") as bundle:
            for number, part in enumerate(parts):
                bundle.writestr(f"{number}.dcm", part.content)

    def store(self, instances: list[bytes]) -> requests.Response:
        """Returns the reply if the archive stored every instance, and raises otherwise."""
        boundary = os.urandom(16).hex()
        heading = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        body = b"".join(heading + instance + b"\r\n" for instance in instances) + f"--{boundary}--\r\n".encode()
        headers = {"Content-Type": f"{DICOM_PARTS}; boundary={boundary}", "Accept": DICOM_JSON}
        response = self.request("stow", "POST", "studies", data=body, headers=headers)
        if cause := _why_not_stored(response, len(instances)):
            raise ArchiveFault(f"The archive at {self._host} {cause}.")
        return response
