"""One bad file, with what its refusal must say."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

HUGE = 2 << 30
_BLOCK = 1 << 24


@dataclass(frozen=True)
class Sample:
    title: str
    name: str
    content: bytes = field(repr=False)
    # A regular expression.
    cause: str
    # A `scan` is also tried as a label. An `unfit scan` is a sound file, which may be stored but not segmented.
    # A `blank` is no scan and no finished label, but clicks may start from it.
    role: Literal["scan", "unfit scan", "blank", "label", "seg", "model"] = "scan"
    model: str = "vessel"
    # Sound files that go with it.
    beside: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def files(self) -> dict[str, bytes]:
        return {self.name: self.content, **self.beside}

    def written_to(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        return folder / self.name


def gzipped_zeros(start: bytes = b"") -> bytes:
    """It has no checksum: a reader must refuse it long before its end."""
    return b"\x1f\x8b\x08" + bytes(7) + deflated_zeros(start)


@cache
def deflated_zeros(start: bytes = b"", size: int = HUGE) -> bytes:
    """A bare deflate stream. One block is packed, and repeated."""
    packer = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    first, block = (packer.compress(part) + packer.flush(zlib.Z_FULL_FLUSH) for part in (start, bytes(_BLOCK)))
    return first + block * (size // _BLOCK) + packer.flush()


def flipped(content: bytes) -> bytes:
    """With a few bytes changed, two thirds of the way in."""
    at = 2 * len(content) // 3
    return content[:at] + bytes(byte ^ 0x55 for byte in content[at : at + 8]) + content[at + 8 :]
