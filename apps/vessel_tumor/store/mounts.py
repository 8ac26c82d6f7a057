"""Which places lie on a network file system, where SQLite's locks cannot be relied on."""

import os
import re
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mounts")
# A virtual machine's shared folders, as under Docker Desktop, are left out: one machine uses them.
NETWORK_TYPES = re.compile(
    r"(fuse\.)?(nfs\d?|cifs|smb\w*|afs|ceph(-fuse)?|glusterfs|lustre|gpfs|beegfs|panfs|wekafs|orangefs|pvfs2|davfs2?"
    r"|sshfs|rclone|s3fs|gcsfuse|blobfuse2?|juicefs|mfs|curlftpfs|gvfsd-fuse)"
)


def network_type(path: Path) -> str | None:
    """Return the type of the network file system that holds the path, which need not exist. None for a local one."""
    place = path.resolve()
    try:
        lines = MOUNT_TABLE.read_bytes().splitlines()
    except OSError:
        return None
    # Of two mounts at one point, the later hides the earlier.
    types = {_unescaped(point): kind.decode() for _, point, kind, *_ in (line.split(b" ") for line in lines)}
    kind = next((types[folder] for folder in (place, *place.parents) if folder in types), "")
    return kind if NETWORK_TYPES.fullmatch(kind) else None


def _unescaped(point: bytes) -> Path:
    """Return the path that the mount table means. The table writes a space as an octal code."""
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)))
