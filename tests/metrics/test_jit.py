import ast
import os
import subprocess
import sys
from pathlib import Path

import fineseg

PACKAGES = ("fineseg", "udun", "mpdnet")
MODULE_TEMPLATE = """
from fineseg.utils.jit import kernel

@kernel
def get_value():
    return {}

print(get_value(), sum(get_value.stats.cache_hits.values()))
"""


def test_kernels_use_no_names_from_other_modules():
    """Numba does not invalidate its cache when another file changes."""
    kernel_count = 0
    for path in Path(fineseg.__file__).parents[1].rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        imported = {
            alias.asname or alias.name
            for node in nodes
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith(PACKAGES))
            for alias in node.names
        }
        for node in nodes:
            if "kernel" in map(ast.unparse, getattr(node, "decorator_list", ())):
                kernel_count += 1
                descendants = (child for statement in node.body for child in ast.walk(statement))
                used = {child.id for child in descendants if isinstance(child, ast.Name)}
                assert not used & imported, f"{node.name} in {path}"
    assert kernel_count > 10


def test_cache_falls_back_from_unwritable_directory(tmp_path):
    # A file at the directory path blocks writes even for root.
    (tmp_path / "__pycache__").touch()
    module = tmp_path / "module.py"

    def run_module(home):
        env = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": ""}
        return subprocess.check_output([sys.executable, module], env=env, text=True).split()

    module.write_text(MODULE_TEMPLATE.format(1))
    assert run_module(tmp_path / "home") == ["1", "0"]
    assert run_module(tmp_path / "home") == ["1", "1"]
    module.write_text(MODULE_TEMPLATE.format(22))
    assert run_module(tmp_path / "home") == ["22", "0"]
    assert run_module(home=module) == ["22", "0"]
