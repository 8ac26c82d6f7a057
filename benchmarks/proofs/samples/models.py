"""Bad model files, made from a sound one."""

import hashlib
import json
import pickle
import zipfile
from io import BytesIO

import numpy as np
import safetensors.numpy

from proofs.samples.dicom import zipped
from proofs.samples.sample import Sample, deflated_zeros, flipped
from proofs.samples.volumes import CUT

MANIFEST, CARD, WEIGHTS = "manifest.json", "card.json", "weights.safetensors"
NEARLY_1_GIB = 60 << 24


def bad_models(sound: bytes) -> list[Sample]:
    with zipfile.ZipFile(BytesIO(sound)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop(MANIFEST))

    def holding(name: str, content: bytes) -> bytes:
        """With a list of contents that vouches for it."""
        entry = {"sha256": hashlib.sha256(content).hexdigest(), "modified_ns": 0}
        listed = json.dumps(manifest | {"files": manifest["files"] | {name: entry}}).encode()
        return zipped(members | {name: content, MANIFEST: listed})

    def with_zeros(name: str, stated: int) -> bytes:
        stream = BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for member, content in (members | {MANIFEST: json.dumps(manifest), name: deflated_zeros()}).items():
                archive.writestr(member, content)
            archive.getinfo(name).compress_type, archive.getinfo(name).file_size = zipfile.ZIP_DEFLATED, stated
        return stream.getvalue()

    card = json.loads(members[CARD])
    card["recipe"]["network"]["widths"] = [2048] * 8
    tensors = safetensors.numpy.load(members[WEIGHTS])
    nan = {name: np.full_like(one, np.nan) if one.dtype.kind == "f" else one for name, one in tensors.items()}
    too_large = f"{CUT}|unpack|limit|larger than"
    return [
        Sample(f"model {title}", "model.zip", content, cause, "model")
        for title, content, cause in (
            ("cut in half", sound[: len(sound) // 2], CUT),
            ("with changed bytes", flipped(sound), CUT),
            ("with NaN for weights", holding(WEIGHTS, safetensors.numpy.save(nan)), "not finite"),
            ("with a pickle for weights", holding(WEIGHTS, pickle.dumps({})), "not in the safetensors format"),
            ("whose weights state 2^60 bytes", holding(WEIGHTS, (1 << 60).to_bytes(8, "little")), "not in the safe"),
            ("with an empty card", holding(CARD, b""), "card is damaged"),
            ("whose card states a huge network", holding(CARD, json.dumps(card).encode()), "do not fit|cannot be"),
            ("with a ../ path", holding("../escaped", b"text"), "leads out"),
            *((f"with 1 GiB as {name}", with_zeros(name, NEARLY_1_GIB), too_large) for name in (*members, MANIFEST)),
            ("with 2 GiB unstated", with_zeros(MANIFEST, 1000), too_large),
        )
    ]
