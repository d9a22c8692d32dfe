"""Stored keys and hashes are file formats: a rename must not change any literal in this file."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from mmengine import Config

from fineseg.apis.compare import _compute_run_fingerprint
from fineseg.benchmark import results
from fineseg.benchmark.context import BenchmarkOptions
from fineseg.checkpoint.metadata import ModelMetadata, Preprocessing, read_metadata_json
from fineseg.data.label_schema import LabelSchema
from fineseg.data.pairing import DataOptions
from fineseg.data.splits import SplitManifest
from fineseg.engine.run_manifest import (
    DatasetManifest,
    RunManifest,
    TrainArguments,
    TrainingOptions,
)
from fineseg.inference.batch import _compute_cache_key
from fineseg.inference.writers import build_output_specs
from fineseg.metrics import Curves
from fineseg.ops.kernels.fusion import MemoryTraffic
from fineseg.scoring.results import Difference, PublishedResult
from fineseg.utils.serialization import from_stored, get_stored_keys, stored_field, to_stored

FORMAT_2_DIRECTORY = Path(__file__).parents[1] / "stored" / "format_2"
EXPECTED_KEYS = {
    ModelMetadata: "model preprocessing classes palette foreground align_corners threshold "
    "labelling photos",
    Preprocessing: "size keep_ratio mean std channel_order value_range",
    LabelSchema: "foreground classes palette ignored in_colours merged",
    TrainingOptions: "steps batch size own_scale scale",
    DataOptions: "classes ignore photos masks val_photos val_masks value_range",
    RunManifest: "budget settings start data",
    DatasetManifest: "root options labelling value_range sides pairs",
    SplitManifest: "train val",
    Difference: "set method baseline count metric difference low high",
    PublishedResult: "method set mean",
    results.BenchmarkResults: "model weights hardware versions sections",
    results.BenchmarkSection: "name measured entries",
    results.CaseResult: "name precision figures agrees failure",
    BenchmarkOptions: "device weights photo photo_size photos size batches train_size train_batch "
    "runs compiled int8 imports",
}


@pytest.mark.parametrize("cls", EXPECTED_KEYS)
def test_stored_keys_and_their_order_are_frozen(cls):
    assert list(get_stored_keys(cls)) == EXPECTED_KEYS[cls].split()


def test_named_tuple_keys_are_frozen():
    assert Curves(0, 1, 2, 3).to_dict() == {"precision": 0, "recall": 1, "F": 2, "E": 3}
    assert MemoryTraffic(1, 2).to_json() == {"launches": 1, "bytes_moved": 2}


def test_serialization_uses_stored_keys_instead_of_field_names():
    @dataclass
    class Node:
        child_nodes: list = stored_field("children")
        shape: tuple = stored_field("size", default=(1, 2))
        transient: int = 0

    leaf = {"children": [], "size": (3,)}
    assert to_stored(Node([Node([], (3,))], transient=1)) == {"children": [leaf], "size": (1, 2)}
    assert from_stored(Node, leaf) == Node([], (3,))
    with pytest.raises(TypeError, match="unknown_key"):
        from_stored(Node, {**leaf, "unknown_key": 1})


def test_stored_files_round_trip_byte_for_byte():
    expected = (FORMAT_2_DIRECTORY / "record.json").read_text()
    assert RunManifest.read(FORMAT_2_DIRECTORY).to_json() == expected
    weights = FORMAT_2_DIRECTORY / "udun.safetensors"
    expected = read_metadata_json(weights)
    assert ModelMetadata.from_json(expected, weights).to_json() == expected


def test_comparison_fingerprints_are_frozen():
    cfg = Config({"model": {"type": "Segmentor"}, "device": "cpu"})
    arguments = TrainArguments(
        training_options=TrainingOptions(40, 2, 64, True, (64, 48)), overrides=["randomness.seed=0"]
    )
    data = SimpleNamespace(
        sample_infos={0: SimpleNamespace(digest="a" * 16, labels_checksum=7)},
        label_schema=LabelSchema.from_classes(["road", "car"], [[0, 0, 0], [1, 2, 3]], [9]),
        value_range=(0.0, 4095.0),
        manifest=SplitManifest(frozenset(["a" * 16]), frozenset(["b" * 16])),
    )
    fingerprints = [
        _compute_run_fingerprint(cfg, arguments, data),
        _compute_run_fingerprint(cfg, TrainArguments(), None),
    ]
    assert fingerprints == [
        "1a19690638360834e6d301c39654f8b6914fe48c9b766bf7cf470b0025cc43bd",
        "cfc57ffcda78f119aa3de3a258f4da72bfb3126f5872f185c3247d3941acbd19",
    ]


def test_output_hashes_are_frozen():
    outputs = build_output_specs(["cutout", "mask"], Path("out"), "webp", "#102030", True, 0.4)
    hashes = [
        _compute_cache_key(("model", "engine"), output.cache_key_fields) for output in outputs
    ]
    assert hashes == ["d1b04533d12be745bd6caf0f", "4b96fb440009f532130acb4a"]
