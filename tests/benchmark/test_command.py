import json
from functools import partial

import pytest

from fineseg.benchmark import inference, run
from fineseg.cli import benchmark, main
from fineseg.inference.backends.selection import BackendSelector
from fineseg.utils.profiling import measure_interleaved_medians
from toys import get_cli_error, run_cli

SMALL_OPTIONS = [
    *("--device", "cpu", "--size", "64x96", "--train-size", "64"),
    *("--photo-size", "120x160", "--runs", "1", "--photos", "1"),
]


def read_entries(path):
    sections = json.loads(path.read_text())["sections"]
    return {
        (section["name"], entry["name"]): {**entry, **entry["figures"]}
        for section in sections
        for entry in section["entries"]
    }


def test_all_benchmarks_run_on_a_zoo_config(tmp_path, capsys):
    model, path = "pidnet-s_2xb6-120k_1024x1024-cityscapes", tmp_path / "results.json"
    main(["benchmark", model, *SMALL_OPTIONS, "--json", str(path)])
    entries = read_entries(path)
    assert {name for name, _ in entries} == set(benchmark.BENCHMARK_NAMES) == set(run.BENCHMARKS)
    baselines = ["plain", "published, ONNX Runtime", "published, OpenVINO"]
    for section, name in (("network", "ours"), ("files", "ours, overlay")):
        entry, times = (
            entries[section, name],
            [entries[section, baseline]["seconds"] for baseline in baselines],
        )
        assert entry["speed_up"] == times[0] / entry["seconds"]
        assert entry["over_onnxruntime"] == times[1] / entry["seconds"]
        assert entry["over_best_peer"] == min(times) / entry["seconds"]
    assert 0 < entries["network", "ours"]["difference"] < 0.05
    assert entries["network", baselines[1]]["difference"] < 1e-4
    losses = [entries["training", name]["loss"] for name in ("ours", "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert "a batch of 1 at 64×96" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [path]


def test_invalid_cases_are_reported_and_partial_results_saved(udun_run, tmp_path, monkeypatch):
    def get_backend_factories(context, *_):
        negated = context.build_fused_network()
        negated.register_forward_hook(lambda _, __, logits: -logits)
        return {
            "ours": lambda: BackendSelector("torch").build_from_network(negated),
            "ours, broken": lambda: 1 / 0,
        }

    def raise_interrupt(context):
        raise KeyboardInterrupt

    monkeypatch.setattr(inference, "get_backend_factories", get_backend_factories)
    monkeypatch.setattr(inference, "get_baseline_factories", lambda context: {})
    path = tmp_path / "results.json"
    arguments = [
        "benchmark",
        udun_run.config,
        *SMALL_OPTIONS,
        "--weights",
        udun_run.weights,
        "--json",
        path,
    ]
    message = get_cli_error(*arguments, "--only", "network")
    assert "network: ours differs from plain" in message
    assert "network: ours, broken could not run" in message

    path.unlink()
    monkeypatch.setitem(run.BENCHMARKS, "loader", raise_interrupt)
    with pytest.raises(SystemExit, match="130"):
        run_cli(*arguments, "--only", "network", "loader")
    entries = read_entries(path)
    assert entries["network", "ours"]["difference"] == pytest.approx(2, abs=1e-3)
    assert entries["network", "ours"]["changed_pixels"] > 0.99
    assert entries["network", "ours, broken"]["failure"] == "division by zero"


def test_benchmark_cases_are_interleaved():
    calls = []
    measure_interleaved_medians(
        {name: partial(calls.append, name) for name in "ab"}, "cpu", 3, seconds=0
    )
    assert "".join(calls) == "ababab"


def test_paths_are_checked_before_benchmarking(tmp_path):
    image_path = tmp_path / "photo.jpg"
    with pytest.raises(SystemExit, match="is not a file"):
        main(["benchmark", "udun_r18", "--photo", str(image_path)])
    image_path.touch()
    with pytest.raises(SystemExit, match="is an input and cannot be replaced"):
        main(["benchmark", "udun_r18", "--photo", str(image_path), "--json", str(image_path)])
