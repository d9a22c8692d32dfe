from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine import Config
from safetensors.torch import load_file

import fineseg
from fineseg.catalog import load_config
from fineseg.checkpoint.io import read_metadata
from fineseg.data.scan import scan_dataset
from fineseg.engine.config_builder import apply_training_options, build_train_config, set_max_iters
from fineseg.engine.hooks.evaluation import _plot_curves
from fineseg.engine.run_manifest import TrainArguments, TrainingOptions, infer_training_options
from toys import (
    generate_sample,
    get_cli_error,
    read_array,
    read_logged_scores,
    run_cli,
    save_image,
    write_split,
)

SHORT_RUN = ("--steps", 2, "--size", 64, "--batch", 2)


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_writes_config_best_weights_curves_and_samples(mpdnet_run):
    checkpoint = torch.load(mpdnet_run.work / "iter_60.pth", weights_only=True)
    curves = checkpoint["message_hub"]["runtime_info"]["curves"]
    assert [step for step, _ in curves["val_cross_entropy"]] == [12, 24, 36, 48, 60]
    assert curves["val_cross_entropy"][-1][1] < curves["val_cross_entropy"][0][1]
    plotted = {
        axes.get_title(): axes.lines[0].get_xydata().tolist() for axes in _plot_curves(curves).axes
    }
    assert plotted["mIoU"] == curves["mIoU"]
    assert (read_array(mpdnet_run.work / "curves.png")[..., :3] == (31, 119, 180)).all(
        2
    ).sum() > 1000
    # The first row of samples is an image, its ground truth and its prediction.
    image, target, prediction = np.split(
        read_array(mpdnet_run.work / "samples.png")[32:104, 8:], 3, 1
    )
    assert (image[:, :96] == read_array(mpdnet_run.data / "val/im/1#Toy#0.jpg")).all()
    assert len(np.unique(target[:, :96].reshape(-1, 3), axis=0)) == 3
    assert (target == prediction).all(2).mean() > 0.9

    best = mpdnet_run.work / "best.safetensors"
    assert read_metadata(best).classes == ["ground", "yellow", "blue"]
    run_cli("test", mpdnet_run.work / "toy.py", best, "--work-dir", "test")
    assert read_logged_scores("test")["mIoU"] == max(value for _, value in curves["mIoU"]) > 80


def test_fine_tuning_resets_only_the_classifier_and_can_resume(mpdnet_run, udun_run, capsys):
    train = ("train", mpdnet_run.config, "--data", udun_run.data, "--work-dir", "run")
    zero_lr_options = (
        "--from",
        mpdnet_run.weights,
        "--cfg-options",
        "optim_wrapper.optimizer.lr=0",
    )
    run_cli(*train, *SHORT_RUN, "--resume", *zero_lr_options)
    before, after = load_file(mpdnet_run.weights), load_file("run/final.safetensors")
    changed = {
        name
        for name in before
        if name.endswith("weight") and not torch.equal(before[name], after[name])
    }
    assert {key.split(".")[1] for key in changed} == {"classifier", "conv_seg"}
    assert "the classifier is reset" in capsys.readouterr().out

    run_cli(*train, *SHORT_RUN, "--steps", 4, "--resume", *zero_lr_options)
    assert "iter_2.pth, after step 2" in capsys.readouterr().out
    other = ("--from", udun_run.weights, "--work-dir", "other")
    assert "state_dict keys are missing" in get_cli_error(*train, *SHORT_RUN, *other)


def test_unsplit_dataset_with_special_characters_in_class_names(mpdnet_run, tmp_path, capsys):
    write_split(tmp_path / "flat", 10, classes=3)
    names = ["it's", 'a "b"\\', "{{ $HOME }}"]
    run_cli("train", mpdnet_run.config, "--data", "flat", "--classes", ",".join(names), *SHORT_RUN)
    assert "2 steps, each on 2 inputs of 64×64" in capsys.readouterr().out
    assert read_metadata(tmp_path / "work_dirs/toy_flat/best.safetensors").classes == names
    dataset = Config.fromfile("work_dirs/toy_flat/toy.py").val_dataloader.dataset
    assert list(dataset.labelling.classes) == names


def test_native_resolution_is_stored_in_metadata(udun_run):
    run_cli(
        "train",
        udun_run.config,
        "--data",
        udun_run.data,
        "--own-scale",
        *SHORT_RUN,
        "--work-dir",
        "run",
    )
    run_cli(
        "test", "run/toy.py", "run/final.safetensors", "--work-dir", "test", "--out", "predictions"
    )
    predictor = fineseg.load("run/final.safetensors")
    assert predictor.description.preprocessing.size is None
    probability_map = predictor(udun_run.data / "val" / "im" / "1#Toy#0.jpg")
    assert np.abs(probability_map.astype(int) - read_array("predictions/1#Toy#0.png")).max() <= 1


def test_tensorboard_logs_losses(udun_run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_cli("config", udun_run.config, "-o", "custom.py")
    text = (tmp_path / "custom.py").read_text().replace("# visualizer", "visualizer")
    (tmp_path / "custom.py").write_text(text)
    run_cli("train", "custom.py", "--data", udun_run.data, *SHORT_RUN, "--work-dir", "run")
    events = EventAccumulator(str(next(tmp_path.glob("run/*/vis_data")))).Reload()
    assert [event.step for event in events.Scalars("val_cross_entropy")] == [1, 2]
    assert "--overwrite" in get_cli_error("config", "udun_r18", "-o", "custom.py")


def test_invalid_arguments_are_reported_before_training(udun_run, mpdnet_run, tmp_path):
    assert "are multi-class" in get_cli_error("train", udun_run.config, "--data", mpdnet_run.data)
    assert "Add --data" in get_cli_error("train", udun_run.config, "--classes", "a,b")
    assert "udun_r50" in get_cli_error("train", "udun_r5")
    write_split(tmp_path / "bad", 3)
    save_image(tmp_path / "bad" / "im" / "unpaired.png", generate_sample(0)[0])
    assert "unpaired.png has no mask" in get_cli_error("train", udun_run.config, "--data", "bad")


def test_dataloader_error_names_the_file_without_traceback(udun_run, tmp_path):
    write_split(tmp_path / "truncated" / "train", 2)
    write_split(tmp_path / "truncated" / "val", 1, seed=9)
    image = tmp_path / "truncated" / "train" / "im" / "1#Toy#0.jpg"
    image.write_bytes(image.read_bytes()[:900])
    workers = ("--cfg-options", "train_dataloader.num_workers=1")
    message = get_cli_error("train", udun_run.config, "--data", "truncated", *SHORT_RUN, *workers)
    assert "1#Toy#0.jpg" in message
    assert "Traceback" not in message


@pytest.mark.parametrize(
    ("gigabytes", "amp", "batch_size"), [(8, None, 1), (12, None, 2), (12, False, 1), (80, None, 4)]
)
def test_inferred_batch_size_fits_gpu_memory(udun_run, monkeypatch, gigabytes, amp, batch_size):
    properties = SimpleNamespace(total_memory=gigabytes * 2**30)
    monkeypatch.setattr("fineseg.engine.run_manifest.resolve_device", lambda requested: "cuda:0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    cfg, data = load_config("udun_plus", {"amp": amp}), scan_dataset(udun_run.data).assign_splits()
    assert infer_training_options(cfg, data, TrainingOptions(size=1024)).batch_size == batch_size


def test_size_applies_to_wrapped_datasets():
    cfg = load_config("unet-s5-d16_fcn_4xb4-40k_drive-64x64")
    apply_training_options(cfg, TrainingOptions(size=96))
    wrapper = cfg.train_dataloader.dataset
    assert "pipeline" not in wrapper and "'crop_size': (96, 96)" in str(wrapper.dataset.pipeline)


@pytest.mark.parametrize("native_resolution", [False, True])
def test_zoo_model_uses_timm_weights_at_any_resolution(native_resolution, udun_run):
    arguments = TrainArguments(
        str(udun_run.data), training_options=TrainingOptions(2, 2, 64, native_resolution)
    )
    cfg = build_train_config("fcn_r18-d8_4xb2-80k_cityscapes-512x1024", arguments).cfg
    assert (cfg.model.type, cfg.model.pretrained) == ("Segmentor", "timm/resnet18.tv_in1k")
    assert cfg.model.backbone.type == "ResNet"


def test_mmseg_model_keeps_pretrained_weights_at_native_resolution():
    cfg = load_config("udun_r18")
    cfg.model = load_config("fcn_r18-d8_4xb2-80k_cityscapes-512x1024").model
    cfg.model.decode_head.update(num_classes=2, out_channels=1)
    apply_training_options(cfg, TrainingOptions(native_resolution=True))
    assert cfg.model.type == "Segmentor" and "pretrained" not in cfg.model
    assert cfg.model.backbone.pretrained == "open-mmlab://resnet18_v1c"


def test_training_options_are_inferred_from_data(udun_run):
    options = infer_training_options(
        load_config("udun_r18"), scan_dataset(udun_run.data).assign_splits(), TrainingOptions()
    )
    assert options == TrainingOptions(steps=500, batch_size=4, size=256, scale=(256, 256))


@pytest.mark.parametrize(
    ("name", "spans"), [("udun_r50", [(0, 150), (150, 300)]), ("mpdnet_r50", [(0, 300)])]
)
def test_set_max_iters_rescales_schedulers(name, spans):
    cfg = load_config(name)
    set_max_iters(cfg, 300)
    assert [(scheduler.begin, scheduler.end) for scheduler in cfg.param_scheduler] == spans
    assert not any(scheduler.by_epoch for scheduler in cfg.param_scheduler)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cpu_training_ignores_amp(mpdnet_run):
    train = ("train", mpdnet_run.config, "--data", mpdnet_run.data, *SHORT_RUN)
    run_cli(*train, "--work-dir", "fp32")
    run_cli(*train, "--work-dir", "amp", "--amp")
    weights = (load_file(f"{run}/final.safetensors") for run in ("fp32", "amp"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
