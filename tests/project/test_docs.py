"""Tests that the documentation's links resolve, its commands parse, and its examples run."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fineseg.catalog import CONFIG_ALIASES, find_config
from fineseg.cli import build_parser
from toys import ROOT, generate_sample, read_array, run_cli, save_image, write_split

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("projects/*/README.md")]


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_and_commands_parse(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for command in re.findall(r"^ *fineseg ([a-z]+ [^.\n].*)", text.replace("\\\n", ""), re.M):
        if command.startswith("does not"):  # prose, not a command
            continue
        arguments = shlex.split(re.sub(r"[][]", "", command).replace(" ID", " 0"), comments=True)
        models = getattr(build_parser().parse_args(arguments), "model", None) or []
        for model in [models] if isinstance(models, str) else models:
            assert model in ("MODEL", "my.py") or find_config(model)


def test_own_data_and_deployment_examples_run(udun_run, monkeypatch, torchscript_exporter):
    write_split(Path("parts"), 6)
    Path("parts/im").rename("parts/images")
    Path("parts/gt").rename("parts/masks")
    narrow_config = shutil.copy(udun_run.config, "udun_plus_narrow.py")
    monkeypatch.setattr(
        "fineseg.catalog.list_builtin_configs",
        lambda: {CONFIG_ALIASES["udun_plus"]: Path(narrow_config)},
    )
    for command in "".join(read_code_blocks("own-data.md", "sh")).splitlines():
        arguments = shlex.split(command)[1:]
        run_cli(*arguments, *(("--steps", 5, "--size", 64) if arguments[0] == "train" else ()))
    assert read_array("cutouts/1#Toy#0.png").shape == (72, 96, 4)

    shutil.copy("work_dirs/udun_plus_parts/best.safetensors", "best.safetensors")
    save_image(Path("image.jpg"), generate_sample(0)[0])
    variables = {}
    for example in read_code_blocks("deployment.md", "python") + read_code_blocks(
        "export.md", "python"
    ):
        exec(example, variables)
    assert np.abs(read_array("map.png") - variables["mask"].astype(int)).mean() < 1


def test_demo_scores_and_figure_match_test_command(monkeypatch, capsys):
    monkeypatch.setattr("fineseg.models.segmentor.load_pretrained", lambda *_: None)
    run_cli("demo", "--steps", 2)
    printed_scores = dict(
        re.findall(
            r"(\w+) (\d+\.\d+)", capsys.readouterr().out.split("Scores on the validation images")[1]
        )
    )
    config, weights = next(Path("work_dirs/demo").glob("*.py")), "work_dirs/demo/final.safetensors"
    run_cli("test", config, weights, "--json", "scores.json", "--out", "maps")
    mean = json.loads(Path("scores.json").read_text())["mean"]
    for name in ("IoU", "maxF", "wF", "MAE", "S"):
        assert float(printed_scores[name]) == pytest.approx(mean[name], abs=2e-3)
    expected = Image.open("maps/09_dr.png")
    expected.thumbnail((600, 600))
    actual = read_array("work_dirs/demo/demo.png")[32 : 32 + expected.height, -608:-8, 0]
    assert np.abs(actual - np.array(expected, int)).max() <= 1
