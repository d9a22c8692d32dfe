"""A run's work directory: its file names, lock, backups and checkpoint lookup."""

import errno
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.io.output_writer import OutputWriter

LAST_CHECKPOINT_FILE = "last_checkpoint"
RUN_MANIFEST_FILE = "record.json"
FINAL_WEIGHTS_FILE = "final.safetensors"
BEST_WEIGHTS_FILE = "best.safetensors"
CURVES_FILE, SAMPLES_FILE = "curves.png", "samples.png"
LOCK_FILE = ".fineseg-lock"
_LOCKING_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # training runs unlocked
_CHECKPOINT_PATTERNS = ("iter_*.pth", "epoch_*.pth")


class WorkDirectory(OutputWriter):
    """Writes a run's files. An existing file that it may not overwrite moves to `before_DATE/`."""

    def __init__(self, path: StrPath, timestamp: str, log: Callable[[str], None]) -> None:
        super().__init__()
        self.path, self.timestamp, self.log = Path(path), timestamp, log

    @contextmanager
    def open_output(self, path: StrPath, cache_key: str = "") -> Iterator[Path]:
        if not self.can_overwrite(path := Path(path)):
            self.log(f"Moved the existing {path.name} to {self._move_to_backup([path])}.")
        with super().open_output(path, cache_key) as temporary_path:
            yield temporary_path

    def archive_previous_run(self, paths: list[Path]) -> None:
        if paths:
            backup = self._move_to_backup(paths)
            self.log(f"Moved the previous run to {backup}. Use --resume to continue a run.")

    def _move_to_backup(self, paths: Iterable[Path]) -> Path:
        directory, paths = self.path / f"before_{self.timestamp}", list(paths)
        while any((directory / path.name).exists() for path in paths):
            directory = directory.with_name(f"{directory.name}+")
        directory.mkdir(exist_ok=True)
        for path in paths:
            shutil.move(path, directory / path.name)
        return directory


def list_run_files(work_dir: Path, *extra_patterns: str) -> list[Path]:
    patterns = [LAST_CHECKPOINT_FILE, RUN_MANIFEST_FILE, FINAL_WEIGHTS_FILE, BEST_WEIGHTS_FILE]
    patterns += [CURVES_FILE, SAMPLES_FILE, *_CHECKPOINT_PATTERNS]
    patterns += ["best_*_iter_*.pth", "best_*_epoch_*.pth", *extra_patterns]
    return list(dict.fromkeys(path for pattern in patterns for path in work_dir.glob(pattern)))


@contextmanager
def lock_work_dir(work_dir: Path) -> Iterator[None]:
    """Hold an OS file lock, which is released on process exit and closed in forked workers."""
    from filelock import FileLock, Timeout

    # A soft lock is a marker file, which would outlive a killed process.
    lock = FileLock(work_dir / LOCK_FILE, blocking=False, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            raise UserError(
                f"Another run is training in {work_dir}. Stop it, or pass another --work-dir."
            ) from None
        except OSError as error:
            if error.errno not in _LOCKING_UNSUPPORTED:
                raise
        yield


def list_checkpoints(work_dir: StrPath) -> list[Path]:
    """Return the checkpoints of `work_dir`, latest first."""

    def glob_checkpoints(directory: Path) -> list[Path]:
        return [path for pattern in _CHECKPOINT_PATTERNS for path in directory.glob(pattern)]

    preferred, globbed = [], glob_checkpoints(Path(work_dir))
    if (pointer_file := Path(work_dir, LAST_CHECKPOINT_FILE)).is_file():
        recorded = Path(pointer_file.read_text(encoding="utf-8", errors="replace").strip("\0 \r\n"))
        preferred = [Path(work_dir, recorded.name)]  # the directory may have been moved or copied
        if not globbed:  # they are in the hook's `out_dir`
            preferred, globbed = [*preferred, recorded], glob_checkpoints(recorded.parent)
    globbed.sort(key=lambda path: [*map(int, re.findall(r"\d+", path.stem))], reverse=True)
    return [path for path in dict.fromkeys([*preferred, *globbed]) if path.is_file()]


def find_latest_checkpoint(
    work_dir: StrPath, log: Callable[[str], None] = lambda _: None
) -> Path | None:
    """Return the latest intact checkpoint, or None if there are none. Raise if all are corrupt."""
    candidates = list_checkpoints(work_dir)
    for path in candidates:
        if _is_checkpoint_intact(path):
            return path
        log(f"{path} is corrupt, and is skipped.")
    if candidates:
        raise UserError(
            f"{candidates[0]} is corrupt, and there is no earlier checkpoint. Copy it again, or "
            f"start a new run with --from {Path(work_dir, BEST_WEIGHTS_FILE)} "
            "and another --work-dir."
        )
    return None


def _is_checkpoint_intact(checkpoint: Path) -> bool:
    """Verify the zip checksums, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except Exception:  # a corrupt archive can raise anything
        return False
