"""Unpacking data so that memory follows what a file holds, not what it claims."""

import zipfile
import zlib
from io import BufferedIOBase
from typing import IO, Any, BinaryIO

import numpy as np

from vessel_tumor.errors import Refusal, TooLarge

# Noise keeps a scan from packing much tighter than 40 to 1, even with all but the brain blanked.
MOST_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 1 << 27
ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
LONGEST_HEADER = 1 << 24
# Room for 200,000 files with long paths.
LONGEST_DIRECTORY = 48_000_000
_SHORT_ENTRY = 100
# This much stays in a core's cache while it is checked and copied.
_CHUNK = 1 << 18


def require_credible(unpacked: int, packed: int) -> None:
    """Raise if `packed` bytes are too few to unpack to a real scan of `unpacked` bytes."""
    if unpacked > max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed):
        raise TooLarge(
            f"its {packed:,} bytes would unpack to {unpacked:,}, so it is cut short or nearly all blank; "
            f"the limit is {MOST_EXPANSION} times its size"
        )


def require_short_header(size: int) -> None:
    if size > LONGEST_HEADER:
        raise TooLarge(f"its header is longer than the limit of {LONGEST_HEADER:,} bytes")


def require_short_directory(stream: IO[bytes], most: int = LONGEST_DIRECTORY) -> None:
    """Raise if a zip's list of members is too long.

    zipfile lists every member on opening, and has no public way to ask first how long that list is.
    """
    internals: Any = zipfile
    if not (end := internals._EndRecData(stream)):
        raise Refusal("it is damaged or cut short, or no zip")
    if max(end[internals._ECD_SIZE], end[internals._ECD_ENTRIES_TOTAL] * _SHORT_ENTRY) > most:
        raise TooLarge(f"it holds too many files; the limit for their list is {most:,} bytes")


def inflate(file: BinaryIO, size: int) -> bytearray:
    """Decompress zlib or gzip data that must come to `size` bytes."""
    inflater, content = zlib.decompressobj(ZLIB_OR_GZIP), bytearray()
    while not inflater.eof and len(content) <= size and (chunk := file.read(1 << 14)):
        content += inflater.decompress(chunk, size + 1 - len(content))
    if len(content) != size or not inflater.eof:
        raise Refusal(f"it is cut short or damaged: it does not unpack to the {size:,} bytes that its header states")
    return content


def read_exactly(stream: BufferedIOBase, size: int, *, padding: int = 0) -> np.ndarray:
    """Read the rest of a stream, which must be `size` bytes and at most `padding` more.

    It reads to the end, since only there does a decompressor compare its checksum.
    """
    # NumPy asks for huge pages, which fill several times faster than a bytearray's.
    content, filled = np.empty(min(size, ALWAYS_ALLOWED_BYTES), np.uint8), 0
    while filled < size and (count := stream.readinto(content[filled : filled + _CHUNK].data)):
        filled += count
        if filled == len(content):
            content.resize(min(size, filled + ALWAYS_ALLOWED_BYTES), refcheck=False)
    if filled < size:
        raise Refusal(f"it is cut short: its header states {size:,} bytes of voxels, and it holds {filled:,}")
    if len(stream.read(padding + 1)) > padding:
        raise Refusal(f"it is damaged: it holds more than the {size:,} bytes of voxels that its header states")
    return content
