"""Score trained weights on your dataset, or on a config's test data.

On the run's own dataset, it scores the run's validation images. On another, it scores the val or
test split, or else every sample. The classes and the input size are read from the weights.
"""

import argparse
from pathlib import Path

from fineseg.cli import options
from fineseg.cli.score import add_output_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, nargs="?")
    parser.add_argument("weights", metavar="WEIGHTS", help="a .safetensors, .pth or .onnx file")
    options.add_data_root_arguments(parser)
    parser.add_argument(
        "--split", choices=("train", "val", "test", "all"), help="the split of --data to score"
    )
    options.add_run_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="save the predictions here")
    parser.add_argument("--tta", action="store_true", help="average over flips and scales")
    parser.add_argument("--show", action="store_true", help="show each prediction in a window")
    parser.add_argument(
        "--show-dir", type=Path, metavar="DIR", help="save each prediction as an overlay here"
    )
    parser.add_argument(
        "--wait-time", type=float, default=2, metavar="S", help="seconds per window"
    )
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fineseg.apis.evaluate import evaluate_model

    evaluate_model(**options.get_keywords(args))
