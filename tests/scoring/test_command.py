import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fineseg.metrics import METRICS, PROTOCOL
from fineseg.scoring import as_markdown, score_methods
from scoring.helpers import parse_report_data, run_score_cli

REFERENCE = Path(__file__).parents[1] / "reference" / "metrics"
SPECIAL_NAME = "<b>=1+1&_"
OUTPUTS = {"json": "json", "markdown": "md", "csv": "csv", "latex": "tex", "report": "html"}


def score_with_all_outputs(root_dir, *arguments):
    output_dir = root_dir / "out"
    options = [f"--{name}={output_dir}/scores.{suffix}" for name, suffix in OUTPUTS.items()]
    run_score_cli(
        root_dir / "preds", root_dir / "targets", *options, "--curves", output_dir, *arguments
    )
    return {
        name: (output_dir / f"scores.{suffix}").read_text("utf-8")
        for name, suffix in OUTPUTS.items()
    }


def test_json_matches_reference(tmp_path, capsys):
    run_score_cli(
        REFERENCE / "pred", REFERENCE / "gt", "--json", tmp_path / "s.json", "--workers", 2
    )
    document = json.loads((tmp_path / "s.json").read_text())
    expected = json.loads((REFERENCE / "expected.json").read_text())
    assert (document["format_version"], document["protocol"]) == (1, PROTOCOL)
    assert document["images"].keys() == expected["images"].keys()
    for metric in METRICS:
        assert document["mean"][metric] == pytest.approx(expected["mean"][metric], abs=1e-6)
    for stem, scores in expected["images"].items():
        for key, value in scores.items():
            assert document["images"][stem][key] == pytest.approx(value, abs=1e-6)
    assert "0.643  0.608  0.206  0.707  0.747  51.2" in capsys.readouterr().out


def test_scoring_needs_only_runtime_requirements(root_dir):
    blocked_modules = ["torch", "mmseg", "mmengine", "mmcv", "cv2", "scipy", "skimage"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); import fineseg.__main__"
    )
    arguments = [
        "score",
        root_dir / "preds",
        root_dir / "targets",
        "--report",
        root_dir / "report.html",
    ]
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    assert "Differences from best" in output
    masks = root_dir / "targets/TE2/gt"
    arguments = ["score", masks, masks, "--classes", "a=black,b=white", "--ignore", "255"]
    assert "100.00" in subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)


def test_outputs_are_consistent_and_inputs_unmodified(root_dir):
    def get_input_mtimes():
        paths = [*root_dir.glob("preds/**/*"), *root_dir.glob("targets/**/*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    before = get_input_mtimes()
    files = score_with_all_outputs(root_dir, "--pool", "TE")
    assert get_input_mtimes() == before
    results = json.loads(files["json"])["results"]
    rows = list(csv.DictReader(io.StringIO(files["csv"])))
    assert len(results) == 9
    for result, row, report_result in zip(
        results, rows, parse_report_data(files["report"])["results"], strict=True
    ):
        assert {name: float(row[name]) for name in result["mean"]} == result["mean"]
        assert int(row["Images"]) == len(result["images"]) == len(report_result["rows"])
        assert result["set"] == "TE" or max(result["curves"]["F"]) == result["mean"]["maxF"]
        worst = report_result["rows"][report_result["galleries"]["worst"][0]][0]
        assert worst == min(result["images"], key=lambda stem: result["images"][stem]["S"])
        for metric in ("S", "MAE"):
            value, is_best = f"{result['mean'][metric]:.3f}", result["method"] == "best"
            assert value in files["markdown"]
            if is_best:
                assert f"**{value}**" in files["markdown"]
                assert rf"\textbf{{{value}}}" in files["latex"]
    assert len(list(root_dir.glob("out/*.svg"))) == len(list(root_dir.glob("out/*.pdf"))) == 12
    assert not re.search(r'(src|href)=\\?"(?!data:)', files["report"])


def test_method_with_skipped_images_is_not_ranked(root_dir):
    (root_dir / "preds/best/TE2/0#a.b.png").unlink()
    results = score_methods(
        root_dir / "preds", root_dir / "targets", sets=["TE2"], skip_missing=True
    )
    best, middle, worst = (row.split("|")[4:9] for row in as_markdown(results).splitlines()[2:5])
    assert all("**" in cell for cell in middle)
    assert "**" not in "".join(best + worst)


def test_names_are_escaped_in_all_outputs(root_dir, capsys):
    special_names = [SPECIAL_NAME, "_<!--<p>$data$", os.fsdecode(b"caf\xe9\n")]
    for index, name in enumerate(special_names):
        for path in list(root_dir.rglob(f"{index}#a.b.png")):
            path.rename(path.with_stem(name))
    for path in list(root_dir.rglob("TE1")):
        path.rename(path.with_name(SPECIAL_NAME))
    for method, name in zip(
        ("best", "middle", "worst"), ("=" + SPECIAL_NAME, *special_names[1:]), strict=True
    ):
        (root_dir / "preds" / method).rename(root_dir / "preds" / name)

    files = score_with_all_outputs(
        root_dir, "--sets", SPECIAL_NAME, "--figure", root_dir / "figure.svg"
    )
    assert SPECIAL_NAME in capsys.readouterr().out
    assert set(special_names) < json.loads(files["json"])["results"][0]["images"].keys()
    assert [SPECIAL_NAME, "'=" + SPECIAL_NAME] in [
        row[:2] for row in csv.reader(io.StringIO(files["csv"]))
    ]
    assert r"\textless{}b\textgreater{}=1+1\&\_" in files["latex"]
    assert not re.search(r"(?m)^[^%]*?<", files["latex"])
    assert not re.search(r"(?<!\\)<", files["markdown"])
    assert "<b>=" not in files["report"]
    assert "<!--" not in files["report"]
    assert SPECIAL_NAME in [
        row[0] for row in parse_report_data(files["report"])["results"][0]["rows"]
    ]
    assert (
        "=" + SPECIAL_NAME
        in ElementTree.parse(root_dir / "out" / f"{SPECIAL_NAME}-PR.svg").getroot().itertext()
    )
    assert {"=" + SPECIAL_NAME, special_names[1]} < set(
        ElementTree.parse(root_dir / "figure.svg").getroot().itertext()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--json", "preds/best/s.json"], "is in the input directory"),
        (["--curves", "targets"], "is in the input directory"),
        (["--json", "s", "--csv", "./s"], "two outputs"),
        (["--report", "."], "is not a regular file"),
        (["--csv", "file/s.csv"], "not a directory"),
        (["--published", "file", "--csv", "file", "--overwrite"], "is an input"),
        (["--figure", "f.gif"], "must end with one of .pdf"),
        (["--figure-images", "0#a.b"], "Add --figure"),
        (["--metrics", "mIoU"], "no metric named mIoU"),
        (["--threshold", "50"], "from 0 to 1"),
    ],
)
def test_invalid_options_raise(root_dir, monkeypatch, options, message):
    monkeypatch.chdir(root_dir)
    (root_dir / "file").touch()
    with pytest.raises(SystemExit, match=message):
        run_score_cli("preds", "targets", *options)


def test_symlinks_and_pipes_are_not_replaced(root_dir):
    os.mkfifo(root_dir / "pipe")
    (root_dir / "to-pipe").symlink_to("pipe")
    (root_dir / "link").symlink_to("scores.json")
    for name in ("pipe", "to-pipe"):
        with pytest.raises(SystemExit, match="is not a regular file"):
            run_score_cli(root_dir / "preds", root_dir / "targets", "--json", root_dir / name)
    run_score_cli(root_dir / "preds", root_dir / "targets", "--json", root_dir / "link")
    assert (root_dir / "link").is_symlink()
    assert json.loads((root_dir / "scores.json").read_text())["format_version"] == 1


@pytest.mark.parametrize(
    ("option", "argument", "output_path"),
    [
        *((f"--{name}", "out/file", "out/file") for name in OUTPUTS),
        ("--figure", "out/f.png", "out/f.png"),
        ("--curves", "out", "out/TE2-E.pdf"),
    ],
)
def test_replacing_foreign_files_requires_overwrite(
    root_dir, capsys, option, argument, output_path
):
    command = (root_dir / "preds/best", root_dir / "targets/TE2", option, root_dir / argument)
    (root_dir / "out").mkdir()
    (root_dir / output_path).write_text("mine")
    with pytest.raises(SystemExit, match="--overwrite"):
        run_score_cli(*command)
    assert ((root_dir / output_path).read_text(), capsys.readouterr().out) == ("mine", "")
    run_score_cli(*command, "--overwrite")
    content = (root_dir / output_path).read_bytes()
    run_score_cli(*command)
    assert (root_dir / output_path).read_bytes() == content != b"mine"


def test_outputs_cannot_be_in_image_directory(root_dir):
    figure = ("--figure", root_dir / "targets/TE1/im/0#a.b.png", "--overwrite")
    with pytest.raises(SystemExit, match="is in the input directory"):
        run_score_cli(root_dir / "preds", root_dir / "targets/TE1/gt", *figure)


def test_format_1_keys_are_still_written(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "format_1"

    def assert_superset(old, new, key=""):
        if isinstance(old, dict):
            for name in old:
                assert_superset(old[name], new[name], name)
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                assert_superset(*pair, key)
        elif key not in ("fineseg", "protocol", "IoU", "Dice"):
            assert new == pytest.approx(old, abs=1e-6), key

    for name, methods in (("scores.json", ["a"]), ("compared.json", ["a", "b"])):
        scored = stored / "scored"
        run_score_cli(
            scored / "maps", scored / "set", "--methods", *methods, "--json", tmp_path / name
        )
        assert_superset(
            *(json.loads((directory / name).read_text()) for directory in (stored, tmp_path))
        )
