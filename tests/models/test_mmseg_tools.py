"""mmseg's unmodified tools and APIs, on fineseg's configs and runs."""

import runpy
import shutil
import sys
from pathlib import Path

import mmseg
import numpy as np
import pytest
import yaml
from mmseg.apis import MMSegInferencer, inference_model, init_model

import fineseg as library
from fineseg.catalog import load_config
from fineseg.checkpoint.io import read_checkpoint
from fineseg.errors import UserError
from fineseg.utils import stack
from toys import (
    ROOT,
    UDUN_ON_DIS5K,
    generate_sample,
    get_cli_error,
    read_array,
    run_cli,
    run_subprocess,
    save_image,
    write_dis5k,
)

TOOLS = Path(mmseg.__file__).parent / ".mim" / "tools"


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_tool(monkeypatch):
    def run_tool(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        monkeypatch.setenv("LOCAL_RANK", "0")  # or `train.py` would leave it set
        return runpy.run_path(str(TOOLS / name), run_name="__main__")

    return run_tool


@pytest.mark.parametrize("name", ["udun_run", "mpdnet_run"])
def test_mmseg_apis_match_fineseg_prediction(name, request):
    toy = request.getfixturevalue(name)
    config, image_path = str(toy.work / "toy.py"), str(toy.data / "val" / "im" / "1#Toy#0.jpg")
    predictor = library.load(toy.weights, "cpu", engine="torch")
    expected = predictor(image_path) > 127 if name == "udun_run" else predictor(image_path)
    assert 0.05 < (expected > 0).mean() < 0.6

    inferencer = MMSegInferencer(config, str(toy.weights), device="cpu")
    assert inferencer.model.dataset_meta["classes"] == predictor.description.classes
    for source in (image_path, read_array(image_path)[..., ::-1].copy()):
        assert (inferencer(source, out_dir="out")["predictions"] == expected).mean() > 0.995
    assert read_array("out/vis/1#Toy#0.jpg").shape == (72, 96, 3)
    result = inference_model(init_model(config, str(toy.work / "iter_60.pth"), "cpu"), image_path)
    assert (result.pred_sem_seg.data[0].numpy() == expected).mean() > 0.995


@pytest.mark.parametrize(
    "name", ["udun_r18", "mpdnet_r18", "mpdnet_r18_1xb16-6k_camvid-352x352", "udun_plus-own-scale"]
)
def test_inferencer_accepts_config_pipeline(name):
    cfg = load_config(name)
    inferencer = MMSegInferencer.__new__(MMSegInferencer)  # the pipeline needs no model
    image_path = save_image(Path("image.png"), generate_sample(0)[0])
    sample = inferencer._init_pipeline(cfg)(str(image_path))
    assert sample["data_samples"].ori_shape == (72, 96)
    assert "gt_sem_seg" not in sample["data_samples"]


def test_confusion_matrix_tool(mpdnet_run, run_tool):
    config, data = mpdnet_run.work / "toy.py", ("--data", mpdnet_run.data)
    run_cli("test", config, mpdnet_run.weights, *data, "--out", "predictions", "--work-dir", "test")
    script = run_tool("analysis_tools/confusion_matrix.py", config, "predictions", "plot")
    assert Path("plot/confusion_matrix.png").is_file()

    dataset = script["DATASETS"].build(load_config(config).test_dataloader.dataset)
    predictions = [read_array(path) for path in sorted(Path("predictions").iterdir())]
    targets = [read_array(path) for path in sorted((mpdnet_run.data / "val" / "gt").iterdir())]
    expected = np.bincount(np.ravel(3 * np.array(targets) + predictions), minlength=9).reshape(3, 3)
    np.testing.assert_array_equal(
        script["calculate_confusion_matrix"](dataset, predictions), expected
    )


def test_get_flops_tool(udun_run, run_tool, capsys):
    config = udun_run.work / "toy.py"
    run_tool("analysis_tools/get_flops.py", config, "--shape", 64)
    model = init_model(str(config), device="cpu")
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert f"Params: {parameter_count / 1e3:.5g}K" in capsys.readouterr().out


def test_browse_dataset_tool(udun_run, run_tool):
    config = udun_run.work / "toy.py"
    run_tool("analysis_tools/browse_dataset.py", config, "--not-show", "--output-dir", "visualized")
    assert [read_array(path).shape for path in Path("visualized").iterdir()] == [(64, 64, 3)] * 8


def test_generated_config_is_relocatable_and_trains_with_mmseg(tmp_path, run_tool):
    write_dis5k(tmp_path)
    run_cli("config", "udun_r18", "-o", "here/my.py")
    text = Path("here/my.py").read_text()
    assert "/" not in text
    Path("here/my.py").write_text(text + UDUN_ON_DIS5K.split("\n", 2)[2])
    assert "edited since" in get_cli_error("config", "udun_r18", "-o", "here/my.py")
    run_cli("config", "here/my.py", "-o", "here/below/child.py")
    shutil.move("here", "there")

    run_tool("train.py", "there/below/child.py", "--cfg-options", "train_cfg.max_epochs=1")
    assert read_checkpoint("work_dirs/child/epoch_1.pth")["meta"]["iter"] == 2


def test_built_package_contains_mim_files(tmp_path):
    run_subprocess(sys.executable, "setup.py", "build_py", "--build-lib", tmp_path, cwd=ROOT)
    package = tmp_path / "fineseg"
    metafiles = yaml.safe_load((package / "model-index.yml").read_text())["Import"]
    models = yaml.safe_load((package / metafiles[0]).read_text())["Models"]
    # mim rejects a config name that matches two files.
    assert list(package.rglob(Path(models[0]["Config"]).name)) == [package / models[0]["Config"]]
    for script in ("train.py", "test.py"):
        assert (
            "--launcher" in run_subprocess(sys.executable, package / "tools" / script, "-h").stdout
        )


def test_missing_system_library_error_lists_packages(tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2")
    with pytest.raises(UserError, match=r"libGL.so.1.*apt-get install libgl1"):
        stack.import_stack()
