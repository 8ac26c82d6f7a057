"""People with accounts, who send what Slicer and its Reviewer send."""

import gzip
import json
from typing import Any

import nibabel as nib
import numpy as np
import requests

from harness import Server
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.tasks import Task


def nifti_bytes(volume: Volume) -> bytes:
    return gzip.compress(nib.Nifti1Image(volume.voxels.astype(np.int16), volume.grid.affine).to_bytes(), 1)


def voxels_in(content: bytes) -> np.ndarray:
    return np.asanyarray(nib.Nifti1Image.from_bytes(gzip.decompress(content)).dataobj)


class Member:
    def __init__(self, server: Server, name: str, role: str) -> None:
        self.server, self.name, self._token = server, name, server.add_account(name, role)

    def request(self, method: str, path: str, **arguments: Any) -> requests.Response:
        return self.server.request(method, path, self._token, **arguments)

    def get(self, path: str, **query: str) -> requests.Response:
        response = self.request("GET", path, params=query)
        response.raise_for_status()
        return response

    def submit(self, task: Task, case: str, content: bytes, **info: Any) -> requests.Response:
        params = json.dumps(info | {"label_info": [{"name": name} for name in task.labels]})
        files = {"label": ("label.nii.gz", content)}
        return self.request("PUT", "/datastore/label", params={"image": case}, files=files, data={"params": params})

    def review(self, case: str, info: dict[str, Any]) -> requests.Response:
        query = {"label": case, "tag": "final"}
        return self.request("PUT", "/datastore/updatelabelinfo", params=query, data={"params": json.dumps(info)})

    def draft(self, task: Task, image: str, **options: str) -> requests.Response:
        params = json.dumps(options | {"result_extension": ".nrrd", "result_dtype": "uint8"})
        return self.request("POST", f"/infer/{task.name}", params={"image": image}, data={"params": params})

    def train(self, task: Task, **options: Any) -> requests.Response:
        return self.request("POST", f"/train/{task.name}", json=options)

    def run_of(self, task: Task) -> dict[str, Any]:
        return self.get("/info/").json()["train_stats"][task.name]
