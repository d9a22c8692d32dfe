"""Atomic writes, file digests and the cache directory.

These writes replace any file, so they are for caches and internal state. A file at a path that the
user chose goes through `OutputWriter`.
"""

import hashlib
import os
import platform
import re
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from fineseg.errors import UserError

StrPath = str | os.PathLike[str]

_HOST_ID = f"{zlib.crc32(platform.node().encode()):08x}"
_STALE_AFTER_SECONDS = 24 * 3600  # for a temporary file whose process cannot be checked


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception."""
    if Path(path).exists() and not Path(path).is_file():
        raise UserError(f"{path} is a directory, pipe or device. Pass the path of a regular file.")
    path = Path(path).resolve()  # replace a symlink's target, not the symlink
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hidden, so that listings skip it. It keeps the suffix, by which writers select a format.
    temporary_path = path.with_name(
        f".{_HOST_ID}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial{path.suffix}"
    )
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        # Report `path`: ENOSPC has no filename, and the temporary name would confuse the user.
        if error.errno and error.filename in (None, str(temporary_path)) and not error.filename2:
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):  # on a read-only file system, this would mask the first error
            temporary_path.unlink()


def remove_stale_temporary_files(directory: Path) -> None:
    """Delete the `atomic_path` files that killed processes left in `directory`."""
    for path in directory.glob(".*.partial*"):
        if match := re.match(r"\.([0-9a-f]{8})-(\d+)-[0-9a-f]{8}\.partial", path.name):
            with suppress(OSError):
                is_stale = time.time() - path.stat().st_mtime > _STALE_AFTER_SECONDS
                if is_stale or (match[1] == _HOST_ID and _has_process_exited(int(match[2]))):
                    path.unlink()


def _has_process_exited(pid: int) -> bool:
    if os.name != "posix":  # on Windows, `os.kill` would terminate the process
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def compute_file_digest(path: StrPath) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def write_bytes(path: StrPath, content: bytes) -> None:
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: StrPath, text: str) -> None:
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def get_cache_dir() -> Path:
    return Path(os.environ.get("FINESEG_CACHE") or user_cache_path("fineseg"))
