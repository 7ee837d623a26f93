"""Whether a file system that several hosts share also shares its locks."""

import re
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
_LOCAL_OPTIONS = {"nolock", "local_lock=all", "local_lock=flock", "local_lock=posix", "localflock", "nobrl"}
_LOCAL_KINDS = {"fuse.sshfs", "fuse.s3fs", "fuse.gcsfuse", "fuse.rclone"}


def locks_are_local(path: Path) -> bool:
    """True for NFS with `nolock`, Lustre with `localflock`, sshfs and the like."""
    real, depth, local = path.resolve(), 0, False
    try:
        lines = MOUNTS.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return False
    for _, place, kind, options, *_ in (line.split(" ") for line in lines):
        folder = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place))
        if real.is_relative_to(folder) and len(folder.parts) >= depth:  # a later mount covers an earlier one
            depth = len(folder.parts)
            local = kind in _LOCAL_KINDS or not _LOCAL_OPTIONS.isdisjoint(options.split(","))
    return local
