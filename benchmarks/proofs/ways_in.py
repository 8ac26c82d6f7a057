"""Every way in which a file reaches the server. Each gives the answer that ends it, and takes back what it stored."""

import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import requests

from harness import Server
from proofs.samples.sample import Sample
from vessel_tumor.imaging.formats import split_name

# A file that is tried as what it is not may be refused for that first.
NO_VOLUME = "not named as a volume"
NO_LABEL = "belongs to another scan|did not come as DICOM"
NO_MODEL = "model file cannot be used"
LYING_FOLDER = "incoming"


@dataclass(frozen=True)
class Answer:
    status: int
    reason: str

    @classmethod
    def of(cls, response: requests.Response) -> "Answer":
        is_json = response.headers.get("content-type") == "application/json"
        return cls(response.status_code, response.json().get("detail", "") if is_json else "")

    def refuses(self, cause: str) -> bool:
        return 400 <= self.status < 500 and bool(re.search(cause, self.reason))


@dataclass(frozen=True)
class WaysIn:
    server: Server
    # Stored angiograms on the samples' grid. The last two have no label.
    labelled: str
    unlabelled: str
    dicom: str

    def for_sample(self, sample: Sample) -> Iterator[tuple[Callable[[Sample], Answer], str]]:
        """Each way that suits it, with what the refusal there must say."""
        cause, is_volume = sample.cause, bool(split_name(sample.name)[1])
        if sample.role == "model":
            yield self.as_model, cause
        elif sample.role == "seg":
            yield self.as_label, cause
        elif sample.role == "label":
            yield from ((way, cause) for way in (self.as_label, self.with_clicks, self.lying_as_label))
        else:
            yield from ((way, cause) for way in (self.to_infer, self.in_session, self.on_page, self.lying_in_studies))
            yield self.as_scan, cause if is_volume else NO_VOLUME
            yield self.as_model, NO_MODEL
            yield self.as_label, f"{cause}|{NO_LABEL}"
            if is_volume and sample.role != "blank":
                yield from ((way, f"{cause}|{NO_LABEL}") for way in (self.with_clicks, self.lying_as_label))

    def _send(self, method: str, path: str, field: str, files: dict[str, bytes], **query: str) -> requests.Response:
        return self.server.request(method, path, params=query, files=[(field, file) for file in files.items()])

    def _segmented(self, sample: Sample, **query: str) -> Answer:
        return Answer.of(self.server.request("POST", f"/infer/{sample.model}", params=query))

    def to_infer(self, sample: Sample) -> Answer:
        return Answer.of(self._send("POST", f"/infer/{sample.model}", "file", sample.files))

    def in_session(self, sample: Sample) -> Answer:
        if not (created := self._send("PUT", "/session/", "files", sample.files)).ok:
            return Answer.of(created)
        session = created.json()["session_id"]
        answer = self._segmented(sample, session_id=session)
        self.server.request("DELETE", f"/session/{session}").raise_for_status()
        return answer

    def on_page(self, sample: Sample) -> Answer:
        upload = self.server.request("POST", "/app/uploads").json()["id"]
        if not (sent := self._send("POST", f"/app/uploads/{upload}", "files", sample.files)).ok:
            return Answer.of(sent)
        return Answer.of(self.server.request("POST", "/app/results", params={"upload": upload}))

    def as_scan(self, sample: Sample) -> Answer:
        stored = self._send("PUT", "/datastore/image", "file", {sample.name: sample.content})
        if not stored.ok:
            return Answer.of(stored)
        image = stored.json()["image"]
        answer = self._segmented(sample, image=image) if sample.role == "unfit scan" else Answer.of(stored)
        self.server.request("DELETE", "/datastore/image", params={"id": image}).raise_for_status()
        return answer

    def as_label(self, sample: Sample) -> Answer:
        case = self.dicom if sample.role == "seg" else self.labelled
        return Answer.of(self._send("PUT", "/datastore/label", "label", {sample.name: sample.content}, image=case))

    def with_clicks(self, sample: Sample) -> Answer:
        return Answer.of(self._send("POST", "/infer/vessel_clicks", "label", sample.files, image=self.labelled))

    def as_model(self, sample: Sample) -> Answer:
        return Answer.of(self._send("PUT", "/model/vessel", "file", {sample.name: sample.content}))

    def lying_in_studies(self, sample: Sample) -> Answer:
        """It must be skipped with its reason or, where only reading all of it shows the fault, refused when used."""
        folder = self.server.studies / LYING_FOLDER
        sample.written_to(folder)
        try:
            if not (listed := self.server.request("GET", "/datastore/", params={"output": "all"})).ok:
                return Answer.of(listed)
            if new := listed.json()["objects"].keys() - {self.labelled, self.unlabelled, self.dicom}:
                return self._segmented(sample, image=new.pop())
            skipped = listed.json()["skipped"].items()
            return Answer(422, " ".join(reason for name, reason in skipped if name.startswith(LYING_FOLDER)))
        finally:
            shutil.rmtree(folder)

    def lying_as_label(self, sample: Sample) -> Answer:
        path = Path(self.server.studies, "labels", "final", self.unlabelled + split_name(sample.name)[1])
        path.write_bytes(sample.content)
        try:
            if not (counted := self.server.request("GET", "/datastore/")).ok:
                return Answer.of(counted)
            return Answer.of(self.server.request("GET", "/datastore/label", params={"label": self.unlabelled}))
        finally:
            path.unlink()
