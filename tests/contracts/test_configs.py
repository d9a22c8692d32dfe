"""The config that each command passes to mmengine's `Runner`, as a diff against its base config."""

import json
import shutil
from contextlib import chdir, suppress
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.runner import Runner

from contracts.helpers import (
    CLASS_OPTIONS,
    TRAINING_OPTIONS,
    RunnerAbortedError,
    assert_matches_snapshot,
    write_samples,
)
from fineseg import base
from toys import MPDNET, UDUN, run_cli, write_dis5k

ZOO_MODEL = "fcn_r18-d8_4xb2-80k_cityscapes-512x1024"
# Messages between modules, and the encoding of the split, which test_splits.py checks by behavior.
EXCLUDED_KEYS = {"photos", "manifest", "only", "without", "validation_checksum"}
BINARY_WEIGHTS = "binary_run/final.safetensors"
MULTICLASS_WEIGHTS = "multiclass_run/final.safetensors"

# Case name: (base config, command line).
CASES = {
    "train_binary": ("udun_plus", "train udun_plus --data binary"),
    "train_binary_own_scale": ("udun_plus", "train udun_plus --data binary --own-scale"),
    "train_multiclass": (
        "mpdnet_plus",
        "train mpdnet_plus --data multiclass --classes ground,common,rare",
    ),
    "train_zoo_model": (ZOO_MODEL, f"train {ZOO_MODEL} --data binary"),
    "train_config_data_by_epoch": ("udun_r18", "train udun_r18 --steps 600 --size 512"),
    "train_config_data_by_iteration": (
        "mpdnet_r18",
        "train mpdnet_r18 --steps 600 --size 256 --batch 3",
    ),
    "train_overrides": (
        "udun_plus",
        "train udun_plus --data binary --steps 300 --batch 2 --amp --cfg-options"
        " train_dataloader.batch_size=3 train_cfg.val_interval=7 optim_wrapper.optimizer.lr=0.5"
        " default_hooks.checkpoint.save_best=maxF default_hooks.checkpoint.max_keep_ckpts=2"
        " model.decode_head.threshold=0.4",
    ),
    "resume": ("udun.py", "train udun.py --data binary --work-dir binary_run --resume --steps 50"),
    "fine_tune": (
        "mpdnet.py",
        f"train mpdnet.py --data multiclass --classes a,b,c --from {MULTICLASS_WEIGHTS}",
    ),
    "test_with_model": ("udun.py", f"test udun.py {BINARY_WEIGHTS} --data binary --out maps"),
    "test_overrides": (
        "mpdnet.py",
        f"test mpdnet.py {MULTICLASS_WEIGHTS} --data multiclass"
        " --cfg-options test_evaluator.iou_metrics=[mFscore]",
    ),
    "test_tta_binary": (None, f"test {BINARY_WEIGHTS} --data binary --tta"),
    "test_tta_multiclass": (None, f"test {MULTICLASS_WEIGHTS} --data multiclass --tta"),
    "test_config_data": ("toy.py", f"test toy.py {BINARY_WEIGHTS}"),
    "test_config_data_tta": ("toy.py", f"test toy.py {BINARY_WEIGHTS} --tta"),
}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Three datasets, their toy configs, and a finished run on each of the first two."""
    directory = tmp_path_factory.mktemp("contracts")
    with chdir(directory), torch.enable_grad():
        write_samples("binary", range(12))
        write_samples("multiclass", range(12), multiclass=True, rare_indices=range(6))
        write_dis5k(directory)
        Path("udun.py").write_text(UDUN)
        Path("mpdnet.py").write_text(MPDNET)
        for config, data, options in (
            ("udun.py", "binary", ("--cfg-options", "optim_wrapper.optimizer.lr=0.01")),
            ("mpdnet.py", "multiclass", CLASS_OPTIONS),
        ):
            paths = ("--data", data, "--work-dir", f"{data}_run")
            run_cli("train", config, *paths, *options, *TRAINING_OPTIONS, "--device", "cpu")
    return directory


@pytest.fixture(autouse=True)
def copy_template(template_directory, tmp_path):
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)


def flatten_config(config, prefix=""):
    entries = {}
    for key, value in config.items():
        if key in EXCLUDED_KEYS:
            continue
        if isinstance(value, dict) and value:
            entries |= flatten_config(value, f"{prefix}{key}.")
        elif key == "num_workers":
            entries[prefix + key] = min(value, 1)  # capped by the machine's core count
        else:
            entries[prefix + key] = value
    return entries


def normalize_config(cfg):
    text = json.dumps(cfg.to_dict(), sort_keys=True).replace(str(Path.cwd()), "<cwd>")
    return flatten_config(json.loads(text))


def diff_config(actual, base_name):
    """Return the entries that differ from the base config. A repeated pipeline is a reference."""
    original = normalize_config(Config.fromfile(base(base_name))) if base_name else {}
    diff = dict.fromkeys(original.keys() - actual.keys(), "<removed>")
    first_keys = {}
    for key, value in actual.items():
        if key in original and original[key] == value:
            continue
        diff[key] = value
        if key.endswith("pipeline"):
            first_key = first_keys.setdefault(json.dumps(value), key)
            if first_key != key:
                diff[key] = f"<same as {first_key}>"
    return diff


def capture_configs(command, completed_runner_count=0):
    """Return each runner's config. All runners after `completed_runner_count` are aborted."""
    configs, from_cfg = [], Runner.from_cfg.__func__

    def record_config(cls, cfg):
        configs.append(normalize_config(cfg))
        if len(configs) > completed_runner_count:
            raise RunnerAbortedError
        return from_cfg(cls, cfg)

    # `compare` continues after a model fails, and then exits with an error.
    with pytest.MonkeyPatch.context() as patch, suppress(RunnerAbortedError):
        patch.setattr(Runner, "from_cfg", classmethod(record_config))
        try:
            run_cli(*command.split(), "--device", "cpu")
        except SystemExit:
            if not configs:
                raise
    return configs


@pytest.mark.parametrize("case", CASES)
def test_resolved_config_matches_snapshot(case):
    base_name, command = CASES[case]
    (config,) = capture_configs(command)
    assert_matches_snapshot(f"configs/{case}", diff_config(config, base_name))


def test_compare_configs_match_snapshots():
    first_train, first_test, second_train = capture_configs(
        f"compare udun.py {ZOO_MODEL} --data binary --steps 2 --size 64 --same-optimiser --seeds 3"
        " --cfg-options model.pretrained=None",
        completed_runner_count=1,
    )
    assert_matches_snapshot("configs/compare_first_train", diff_config(first_train, "udun.py"))
    assert_matches_snapshot("configs/compare_first_test", diff_config(first_test, "udun.py"))
    assert_matches_snapshot("configs/compare_second_train", diff_config(second_train, ZOO_MODEL))


def test_compare_config_on_config_data_matches_snapshot():
    _, second_train = capture_configs(
        f"compare toy.py {ZOO_MODEL} --steps 20 --size 96 --cfg-options model.pretrained=None"
    )
    assert_matches_snapshot("configs/compare_config_data", diff_config(second_train, ZOO_MODEL))
