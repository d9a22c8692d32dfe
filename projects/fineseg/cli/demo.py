"""Train a small UDUN on retinal vessels, score it and preview its predictions."""

import argparse
from pathlib import Path

from fineseg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, default=Path("work_dirs/demo"), metavar="DIR")
    parser.add_argument("--steps", type=options.parse_positive_int, default=120, metavar="N")
    options.add_device_argument(parser)
    options.add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from fineseg.utils.stack import import_stack

    import_stack()
    from fineseg.demo import PREVIEW_FILE, run_demo

    print(
        f"Training UDUN-R18 for {args.steps} steps on images of retinal vessels (HRF).", flush=True
    )
    scores = run_demo(args.output, args.steps, args.device, args.overwrite)
    print("Scores on the validation images:")
    print(
        "  ".join(f"{name} {value:.{0 if name == 'HCE' else 3}f}" for name, value in scores.items())
    )
    print(f"Image, ground truth and prediction: {args.output / PREVIEW_FILE}")
