import pytest


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FINESEG_CACHE", str(directory))
    return directory / "graphs"
