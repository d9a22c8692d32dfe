import os
import time

import pytest

from fineseg.errors import UserError
from fineseg.io.files import write_text
from fineseg.utils.concurrency import map_in_threads


def test_write_follows_symlinks_and_rejects_pipes(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="pipe is a directory, pipe or device"):
        write_text(tmp_path / "pipe", "text")
    (tmp_path / "link").symlink_to("target")
    write_text(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "text"


def test_map_in_threads_keeps_order_and_limits_prefetch():
    items = iter(range(100))
    results = map_in_threads(lambda n: time.sleep(0.01 * (n == 0)) or -n, items, workers=2)
    assert [next(results), next(results)] == [0, -1]
    assert next(items) == 5
