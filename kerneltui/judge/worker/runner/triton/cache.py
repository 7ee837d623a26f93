"""The answers to compile requests, a file each, for all branches and sessions. The least recently used go first."""

import hashlib
import importlib.util
import os
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from kerneltui import __version__, paths

MAX_BYTES = 256 << 20


class CompileCache:
    """Many processes may share the folder. A cache only saves time, so whatever goes wrong with it is a miss.

    No sandbox may write there. It may read just the files that its worker has read (see `sandbox.loaded`), which is
    how the profilers' target finds its kernels.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._folder, self._max_bytes = paths.cache_dir() / "triton", max_bytes

    def get(self, request: bytes) -> bytes:
        """Empty for a miss."""
        with suppress(OSError, zlib.error):
            answer = zlib.decompress((path := self._path(request)).read_bytes())
            with suppress(OSError):
                os.utime(path)
            return answer
        return b""

    def put(self, request: bytes, answer: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
                draft.write(zlib.compress(answer, 1))
            Path(draft.name).replace(self._path(request))
            room = self._max_bytes
            for file in sorted(self._folder.iterdir(), key=lambda file: -file.stat().st_mtime_ns):
                if (room := room - file.stat().st_size) < 0:
                    file.unlink()

    def _path(self, request: bytes) -> Path:
        spec = importlib.util.find_spec("triton")
        installed = spec and spec.origin and (spec.origin, Path(spec.origin).stat().st_mtime_ns)
        tools = [os.environ.get(name) for name in ("CC", "TRITON_PTXAS_PATH")]
        identity = repr((__version__, sys.version, installed, tools)).encode()
        return self._folder / hashlib.sha256(identity + request).hexdigest()
