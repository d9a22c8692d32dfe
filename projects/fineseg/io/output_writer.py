"""`OutputWriter`, which decides whether a file may be replaced and writes it atomically."""

import hashlib
import json
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fineseg.errors import UserError, format_bullets
from fineseg.io.files import (
    StrPath,
    atomic_path,
    compute_file_digest,
    get_cache_dir,
    remove_stale_temporary_files,
)

if TYPE_CHECKING:
    import numpy as np

    from fineseg.io.mask import Palette

PROVENANCE_XATTR = "user.fineseg"
MAX_LISTED_PATHS = 8


class OutputWriter:
    """Writes output files atomically and protects existing ones. Thread-safe.

    An input is never replaced. Any other file is replaced if fineseg wrote it and it has not been
    edited since, or with `overwrite`.

    A file's provenance record is its name, digest and cache key. It is stored in an extended
    attribute or, if those are unsupported, in a log in the cache directory, so the output directory
    contains only outputs. It is written before the file appears, so a killed process leaves no
    output without a record.

    Args:
        overwrite: Also replace files that fineseg did not write, and treat all outputs as stale.
        inputs: The files to protect. None entries are skipped.
        input_directories: Directories in which `check` allows no output.
    """

    def __init__(
        self,
        overwrite: bool = False,
        inputs: Iterable[StrPath | None] = (),
        input_directories: Iterable[StrPath] = (),
    ) -> None:
        self.overwrite = overwrite
        self._inputs = list(filter(None, inputs))
        self._input_directories = {Path(path).resolve() for path in input_directories}
        self._provenance_logs: dict[Path, defaultdict[str, set[tuple[str, str]]]] = {}
        self._lock = threading.Lock()

    def check(self, paths: Iterable[StrPath | None]) -> None:
        """Raise `UserError` unless all `paths` can be written. Call it before long work.

        None entries, which stand for outputs that were not requested, are skipped.
        """
        outputs: dict[Path, Path] = {}
        for path in map(Path, filter(None, paths)):
            if (resolved := path.resolve()) in outputs:
                raise UserError(f"{path} is used for two outputs. Choose another path.")
            if directories := self._input_directories & {resolved, *resolved.parents}:
                raise UserError(
                    f"{path} is in the input directory {directories.pop()}. Choose another path."
                )
            if path.exists() and not path.is_file():
                raise UserError(f"{path} is not a regular file. Choose another path.")
            require_writable_directory(resolved.parent)
            outputs[resolved] = path
        self.check_replaceable(outputs.values())

    def check_replaceable(self, paths: Iterable[StrPath], inputs: Iterable[StrPath] = ()) -> None:
        """Raise `UserError` if one of `paths` is an existing file that must be kept.

        Args:
            inputs: More files to protect in this call, for a caller that streams its inputs.
        """
        existing = [path for path in paths if Path(path).is_file()]
        input_keys = set(map(get_path_key, inputs)) if existing else ()
        for path in existing:
            if self.is_input(path) or get_path_key(path) in input_keys:
                raise UserError(f"{path} is an input and cannot be replaced. Choose another path.")
        if foreign := [path for path in existing if not self.can_overwrite(path)]:
            names = foreign[:MAX_LISTED_PATHS]
            if len(foreign) > MAX_LISTED_PATHS:
                names.append(f"and {len(foreign) - MAX_LISTED_PATHS} more")
            raise UserError(
                "These files would be overwritten, but fineseg did not write them, or they were "
                "edited since. Choose another path, or pass --overwrite:" + format_bullets(names)
            )

    def is_input(self, path: StrPath) -> bool:
        return get_path_key(path) in self._input_keys

    def can_overwrite(self, path: StrPath) -> bool:
        """Return True if `path` is absent, fineseg wrote it, or `overwrite` is set."""
        return self.overwrite or not Path(path).is_file() or bool(self.get_cache_keys(path))

    def is_up_to_date(self, path: StrPath, cache_key: str) -> bool:
        """Return True if `path` is the unmodified output for `cache_key`, unless `overwrite`."""
        return not self.overwrite and cache_key in self.get_cache_keys(path)

    def get_cache_keys(self, path: StrPath) -> set[str]:
        """Return the cache keys recorded for the current content of `path`, if any."""
        path = Path(path).resolve()
        with self._lock:
            records = list(self._load_provenance_log(path.parent).get(path.name, ()))
        if sys.platform == "linux":
            with suppress(OSError, ValueError, TypeError):
                name, *record = json.loads(os.getxattr(path, PROVENANCE_XATTR))
                if name == path.name:
                    records.append(tuple(record))
        if not records or not path.is_file():
            return set()
        current_digest = compute_file_digest(path)
        return {cache_key for digest, cache_key in records if digest == current_digest}

    @contextmanager
    def open_output(self, path: StrPath, cache_key: str = "") -> Iterator[Path]:
        """Like `atomic_path`. `cache_key` identifies everything that the content depends on."""
        self.check_replaceable([path])
        with self._lock:
            # Loading also removes stale temporary files.
            self._load_provenance_log(Path(path).resolve().parent)
        with atomic_path(path) as temporary_path:
            yield temporary_path
            self._record_provenance(Path(path).resolve(), temporary_path, cache_key)

    def write_bytes(self, path: StrPath, content: bytes, cache_key: str = "") -> None:
        with self.open_output(path, cache_key) as temporary_path:
            temporary_path.write_bytes(content)

    def write_text(self, path: StrPath, text: str, cache_key: str = "") -> None:
        self.write_bytes(path, text.encode(errors="backslashreplace"), cache_key)

    def write_png(self, path: StrPath, array: np.ndarray, palette: Palette | None = None) -> None:
        """Write a uint8 mask or image. With `palette`, `array` contains class indices."""
        from fineseg.io.image import encode_png  # `--help` imports no NumPy

        self.write_bytes(path, encode_png(array, palette))

    def remove(self, path: StrPath) -> None:
        """Delete an outdated output, if it could be replaced."""
        if self.can_overwrite(path) and not self.is_input(path):
            Path(path).unlink(missing_ok=True)

    @cached_property
    def _input_keys(self) -> set[str]:
        """Computed on demand: resolving a large dataset's paths takes seconds."""
        return set(map(get_path_key, self._inputs))

    def _record_provenance(self, path: Path, temporary_path: Path, cache_key: str) -> None:
        digest = compute_file_digest(temporary_path)
        record = json.dumps([path.name, digest, cache_key])
        if sys.platform == "linux":
            with suppress(OSError):
                os.setxattr(temporary_path, PROVENANCE_XATTR, record.encode())
                return
        with self._lock, suppress(OSError):  # without a record, the file just needs --overwrite
            records = self._load_provenance_log(path.parent)[path.name]
            if (digest, cache_key) not in records:
                records.add((digest, cache_key))
                log_path = _get_provenance_log_path(path.parent)
                log_path.parent.mkdir(parents=True, exist_ok=True)
                with log_path.open("a", encoding="ascii") as file:
                    # A leading newline terminates a line that a full disk truncated.
                    file.write("\n" + record)

    def _load_provenance_log(self, directory: Path) -> defaultdict[str, set[tuple[str, str]]]:
        if directory not in self._provenance_logs:
            remove_stale_temporary_files(directory)
            records = self._provenance_logs[directory] = defaultdict(set)
            with suppress(OSError), _get_provenance_log_path(directory).open("rb") as file:
                for line in file:
                    with suppress(ValueError, TypeError):
                        name, digest, cache_key = json.loads(line)
                        records[name].add((digest, cache_key))
        return self._provenance_logs[directory]


def require_writable_directory(directory: Path) -> None:
    """Raise `UserError` unless files can be created in `directory`, which may not exist yet."""
    existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not existing_ancestor.is_dir():
        raise UserError(f"{existing_ancestor} is a file, not a directory. Choose another path.")
    if not os.access(existing_ancestor, os.W_OK):
        raise UserError(f"{existing_ancestor} is not writable. Choose another path.")


def get_path_key(path: StrPath) -> str:
    """Return a key that is equal for two paths of one file, also on macOS and Windows."""
    return str(Path(path).resolve()).casefold()


def _get_provenance_log_path(directory: Path) -> Path:
    return get_cache_dir() / "written" / hashlib.sha256(os.fsencode(directory)).hexdigest()[:32]
