from pathlib import Path

import pytest

from toys import MPDNET, UDUN


@pytest.fixture(autouse=True)
def write_toy_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("toy.py").write_text(MPDNET)
    Path("toy_udun.py").write_text(UDUN)
