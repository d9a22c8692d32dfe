"""Compare the accuracy and inference cost of fineseg's models and mmseg's zoo.

Repeat the command to resume an interrupted comparison.
"""

import argparse
from pathlib import Path

from fineseg.cli import options
from fineseg.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, nargs="+")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("work_dirs/compare"), metavar="DIR"
    )
    options.add_data_root_arguments(parser)
    parser.add_argument(
        "--config-data",
        action="store_true",
        help="train every model on the first config's dataset (implied by --steps without --data)",
    )
    options.add_training_arguments(parser)
    parser.add_argument(
        "--same-optimiser",
        "--same-optimizer",
        dest="same_optimizer",
        action="store_true",
        help="use the first model's optimizer and schedule for every model",
    )
    parser.add_argument(
        "--from-scratch",
        action="store_true",
        help="continue if a model's pretrained weights cannot be downloaded",
    )
    options.add_device_argument(parser)
    options.add_overwrite_argument(parser)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0], metavar="N", help="train once per seed"
    )
    parser.add_argument(
        "--cost-size",
        type=options.parse_size,
        metavar="HxW",
        help="the image size at which costs are measured (default: the first model's test size)",
    )


def run(args: argparse.Namespace) -> None:
    from fineseg.apis.compare import compare_models

    keywords = options.get_keywords(args)
    comparison = compare_models(keywords.pop("model"), **keywords)
    print(comparison.build_table().to_text(), *comparison.notes, sep="\n")
    options.print_if_interactive(f"Wrote the results to {args.output}")
    if failed := comparison.failures:
        raise UserError(f"Failed models: {', '.join(failed)}. Repeat the command to retry them.")
