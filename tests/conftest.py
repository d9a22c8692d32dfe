import gc
import os
import signal
import sys

import pytest

import fineseg  # noqa: F401 (first, so that it turns off the runtimes' telemetry)

os.environ["HF_HUB_OFFLINE"] = "1"  # a test that would download fails instead
os.environ["HF_HUB_CACHE"] = os.path.join(os.devnull, "hub")  # noqa: PTH118 (and nothing is cached)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
TOY_RUN_STEPS = 60


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path_factory, monkeypatch):
    """Share one temporary cache between tests, so that each toy model is exported once."""
    monkeypatch.setenv("FINESEG_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def udun_run(tmp_path_factory):
    """A narrow UDUN, trained to segment bright discs."""
    from toys import UDUN, train_toy_model

    return train_toy_model(tmp_path_factory.mktemp("udun"), UDUN, classes=0)


@pytest.fixture(scope="session")
def mpdnet_run(tmp_path_factory):
    """A narrow MPDNet, trained to segment discs of two colors."""
    from toys import MPDNET, train_toy_model

    return train_toy_model(tmp_path_factory.mktemp("mpdnet"), MPDNET, classes=3)


@pytest.fixture
def torchscript_exporter(monkeypatch):
    """Use only the TorchScript exporter, which is 10× faster on a toy model."""
    from fineseg.inference.onnx import tracing

    monkeypatch.setattr(tracing, "get_exporters", lambda: [tracing.export_with_torchscript])


@pytest.fixture(autouse=True)
def skip_curve_plots(monkeypatch):
    """Plotting is much of a short run's time. The session's toy runs, which are checked, plot."""
    if hooks := sys.modules.get("fineseg.engine.hooks.evaluation"):
        plot_curves = hooks._plot_curves

        def plot_only_toy_runs(history):
            is_toy_run = history.get("val_cross_entropy", [[0]])[-1][0] == TOY_RUN_STEPS
            return plot_curves(history) if is_toy_run else hooks.Figure((1, 1))

        monkeypatch.setattr(hooks, "_plot_curves", plot_only_toy_runs)


def pytest_collection_finish():
    """mmengine collects garbage for each dataset, which is slow over all imported objects."""
    gc.freeze()
