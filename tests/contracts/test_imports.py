"""The commands that need no model in PyTorch do not import it."""

import sys

import pytest

from contracts.helpers import write_samples
from toys import ROOT, run_subprocess

ONNX_MODEL = ROOT / "tests" / "stored" / "format_2" / "udun.onnx"
SCRIPT = """
import runpy, sys
try:
    runpy.run_module("fineseg", run_name="__main__")
finally:
    assert "torch" not in sys.modules
"""
COMMANDS = [
    ("--help",),
    ("check", "data"),
    ("score", "data/masks", "data/masks"),
    ("predict", ONNX_MODEL, "data/images/00.bmp", "-o", "results"),
]


@pytest.mark.parametrize("arguments", COMMANDS, ids=lambda arguments: arguments[0])
def test_command_does_not_import_torch(arguments):
    write_samples("data", range(3))
    run_subprocess(sys.executable, "-c", SCRIPT, *arguments)
