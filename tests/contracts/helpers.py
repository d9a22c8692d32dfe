"""Snapshots and deterministic datasets for the contract tests.

These tests use only released interfaces: the command, mmengine's classes, files and documented
imports. `FINESEG_UPDATE_SNAPSHOTS=1 pytest tests/contracts` regenerates the snapshots.
"""

import json
import os
from pathlib import Path

import numpy as np

from toys import save_image

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
UPDATE_SNAPSHOTS = os.environ.get("FINESEG_UPDATE_SNAPSHOTS") == "1"
TRAINING_OPTIONS = ("--steps", 1, "--size", 64, "--batch", 2)
CLASS_OPTIONS = ("--classes", "ground,common,rare")


def read_snapshot(name):
    path = SNAPSHOT_DIRECTORY / f"{name}.json"
    if UPDATE_SNAPSHOTS and not path.exists():
        return {}
    return json.loads(path.read_text(encoding="utf-8"))


def write_snapshot(name, entries):
    """Write one line per entry, sorted by key."""
    lines = [f"  {json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    path = SNAPSHOT_DIRECTORY / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def assert_matches_snapshot(name, entries):
    if UPDATE_SNAPSHOTS:
        write_snapshot(name, entries)
    assert entries == read_snapshot(name)


def assert_includes_snapshot(name, names_by_key):
    """Assert that no released name is missing. An update adds names and never removes one."""
    expected = read_snapshot(name)
    assert not expected.keys() - names_by_key.keys()
    missing = {key: set(names) - set(names_by_key[key]) for key, names in expected.items()}
    assert not {key: names for key, names in missing.items() if names}
    if UPDATE_SNAPSHOTS:
        write_snapshot(name, names_by_key)


def write_samples(data_root, indices, multiclass=False, rare_indices=()):
    """Write 72×96 samples. The split depends on the images' bytes, so they are uncompressed BMP.

    Masks hold 0 and 255, or with `multiclass` 0 and 1, and also 2 at `rare_indices`.
    """
    rows, columns, channels = np.indices((72, 96, 3))
    for index in indices:
        mask = np.zeros((72, 96), np.uint8)
        mask[10:40, 10 + index % 30 : 50 + index % 30] = 1
        if index in rare_indices:
            mask[50:65, 20:50] = 2
        image = (rows + 2 * columns + 5 * channels + index) % 97 + 70 * mask[..., None]
        save_image(Path(data_root, "images", f"{index:02}.bmp"), image.astype(np.uint8))
        save_image(Path(data_root, "masks", f"{index:02}.png"), mask if multiclass else mask * 255)


class RunnerAbortedError(Exception):
    """Ends a command before its runner trains or tests."""
