import ast
import re
import shutil
import sys
import zipfile

import pytest
import yaml

from fineseg.catalog import CONFIG_ALIASES, list_builtin_configs
from fineseg.utils import stack
from toys import ROOT, get_cli_error, run_cli, run_subprocess

SLOW_IMPORTS = ("torch", "mmengine", "numpy", "numba", "cv2")


def test_wheel_contains_all_modules_configs_and_demo_files(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(
            ".*", "__pycache__", "*.egg-info", "tests", "build", "work_dirs", "data/DIS5K"
        ),
    )
    run_subprocess(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "-x", "-o", tmp_path, source
    )
    wheel_files = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    for directory, prefix in (("projects", ""), ("configs", "fineseg/configs/")):
        files = [path for path in (source / directory).rglob("*.*") if ".egg-info" not in str(path)]
        expected = {prefix + path.relative_to(source / directory).as_posix() for path in files}
        assert expected - wheel_files == {"udun/README.md", "mpdnet/README.md"} & expected


def test_help_avoids_slow_imports():
    script = "import sys, fineseg.cli as c; c.build_parser(); print(*sys.modules)"
    assert not set(SLOW_IMPORTS) & set(run_subprocess(sys.executable, "-c", script).stdout.split())


def test_missing_stack_error_includes_install_command(monkeypatch):
    monkeypatch.setattr(stack, "find_spec", lambda name: name != "mmseg")
    assert (
        'requires mmseg, which the base install does not include. Run `pip install ".[stack]"`'
        in get_cli_error("demo")
    )


def test_conflicting_stacks_error_includes_uninstall_command(tmp_path, monkeypatch):
    (tmp_path / "mmcv-2.1.0.dist-info").mkdir()
    (tmp_path / "mmcv-2.1.0.dist-info" / "METADATA").write_text("Name: mmcv\nVersion: 2.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "Run `pip uninstall mmcv onedl-mmsegmentation" in get_cli_error("train", "udun_r18")


def test_models_lists_builtin_and_zoo_configs(capsys):
    run_cli("models")
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line]
    assert listed[:-1] == list(list_builtin_configs())
    assert set(CONFIG_ALIASES.values()) <= set(listed)
    run_cli("models", "pidnet-s")
    assert "pidnet-s_2xb6-120k_1024x1024-cityscapes" in capsys.readouterr().out.split()


def test_model_index_lists_every_config():
    metafiles = yaml.safe_load((ROOT / "model-index.yml").read_text())["Import"]
    models = [m for path in metafiles for m in yaml.safe_load((ROOT / path).read_text())["Models"]]
    assert {model["Name"]: ROOT / model["Config"] for model in models} == list_builtin_configs()


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("udun", ("mpdnet",)),
        ("mpdnet", ("udun",)),
        ("fineseg", ("udun", "mpdnet")),
    ],
)
def test_top_level_packages_avoid_forbidden_imports(package, forbidden):
    for path in (ROOT / "projects" / package).rglob("*.py"):
        if path.parent.name == "cli":  # the top layer
            continue
        lines = [line.split() for line in path.read_text().splitlines()]
        imported = {
            words[1].split(".")[0]
            for words in lines
            if words[1:] and words[0] in ("from", "import")
        }
        assert not imported & set(forbidden), path


def test_subpackage_imports_follow_documented_layer_order():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = page.partition("| In `fineseg`")[2].partition("\n\n")[0].splitlines()[2:]
    order = [name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])]
    source = ROOT / "projects" / "fineseg"
    for path in {*source.rglob("*.py")} - {*source.glob("__*.py")}:
        package = path.relative_to(source).parts[0].removesuffix(".py")
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if "if TYPE_CHECKING" not in ast.unparse(node)[:20]]
        names = [
            f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        ]
        used = {name.split(".")[1] for name in names if name.startswith("fineseg.")}
        assert used <= {*order[: order.index(package) + 1]}, path
