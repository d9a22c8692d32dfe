import errno
import os
import signal
import subprocess
import sys

import pytest

from fineseg.checkpoint.work_dir import WorkDirectory, lock_work_dir
from fineseg.errors import UserError

# The forked child stands in for a loader worker. Both processes block until stdin is closed.
LOCK_HOLDER = """
import os, pathlib, sys
from fineseg.checkpoint.work_dir import lock_work_dir
with lock_work_dir(pathlib.Path(sys.argv[1])):
    if os.fork() == 0:
        print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def test_lock_is_released_on_kill_despite_live_worker(tmp_path):
    command = [sys.executable, "-c", LOCK_HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"forked\n"
        with pytest.raises(UserError, match="Another run is training"), lock_work_dir(tmp_path):
            pass
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
        with lock_work_dir(tmp_path):
            pass


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_file_system_without_locks_does_not_block_training(tmp_path, monkeypatch, error_code):
    def raise_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr("fcntl.flock", raise_error)
    with lock_work_dir(tmp_path), lock_work_dir(tmp_path):
        pass


def test_foreign_file_is_backed_up_and_output_is_replaced(tmp_path):
    path, messages = tmp_path / "record.json", []
    path.write_text("foreign")
    work_dir = WorkDirectory(tmp_path, "date", messages.append)
    for text in ("first", "second"):
        work_dir.write_text(path, text)
    assert path.read_text() == "second"
    assert (tmp_path / "before_date" / path.name).read_text() == "foreign"
    assert len(messages) == 1
