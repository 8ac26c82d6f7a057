"""Unpacking data so that memory follows what a file holds, not what it claims."""

from io import BufferedIOBase

from vessel_tumor.errors import Refusal, TooLarge

# Noise keeps a scan from packing much tighter than 40 to 1, even with all but the brain blanked.
MOST_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 1 << 27
LONGEST_HEADER = 1 << 24
_CHUNK = 1 << 20


def require_credible(unpacked: int, packed: int) -> None:
    if unpacked > max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed):
        raise TooLarge(
            f"its {packed:,} bytes would unpack to {unpacked:,}, so it is cut short or nearly all blank; "
            f"the limit is {MOST_EXPANSION} times its size"
        )


def require_short_header(size: int) -> None:
    if size > LONGEST_HEADER:
        raise TooLarge(f"its header is longer than the limit of {LONGEST_HEADER:,} bytes")


def exactly(stream: BufferedIOBase, size: int, *, padding: int = 0) -> bytearray:
    """The rest of a stream. It reads to the end, since only there does a decompressor compare its checksum."""
    content = bytearray()
    while len(content) < size and (chunk := stream.read(min(_CHUNK, size - len(content)))):
        content += chunk
    if len(content) < size:
        raise Refusal(f"it is cut short: its header states {size:,} bytes of voxels, and it holds {len(content):,}")
    if len(stream.read(padding + 1)) > padding:
        raise Refusal(f"it is damaged: it holds more than the {size:,} bytes of voxels that its header states")
    return content
