"""Score saved predictions against the ground truth: binary (six DIS metrics) or multi-class.

Pass a directory of predictions and a directory of masks with the same file names. To compare
several methods and sets, pass directory trees: PRED_DIR/METHOD/SET/*.png and GT_DIR/SET/gt/*.png.
"""

import argparse
from pathlib import Path

from fineseg.cli.options import (
    add_label_arguments,
    add_overwrite_argument,
    add_range_argument,
    get_keywords,
)
from fineseg.utils.concurrency import reduce_gc_frequency

OUTPUT_FILE_HELP = {
    "report": "one HTML page that explains the scores and shows the worst images",
    "json": "every score of every image, with the protocol",
    "csv": "the table of scores, at full precision",
    "markdown": "the tables, with the best in bold",
    "latex": "a paper's table, with the best in bold and the second underlined",
    "figure": "image, ground truth and each method, with a zoomed crop; .pdf, .png, .svg or .jpg",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictions", type=Path, metavar="PRED_DIR")
    parser.add_argument("truths", type=Path, metavar="GT_DIR")
    add_label_arguments(parser)
    parser.add_argument(
        "--photos",
        type=Path,
        metavar="DIR",
        help="the images for reports and figures (default: im/ next to gt/, if it exists)",
    )
    add_range_argument(parser, "inferred for each image")
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="the probability above which IoU and Dice count a pixel as foreground (default: 0.5)",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="default: all cores")
    parser.add_argument(
        "--resize",
        action="store_true",
        help="resize predictions that differ in size from their masks",
    )
    parser.add_argument(
        "--skip-missing", action="store_true", help="skip masks that have no prediction"
    )

    tree_group = parser.add_argument_group("directory trees")
    for name in ("methods", "sets"):
        tree_group.add_argument(
            f"--{name}", nargs="+", default=(), metavar="NAME", help="only these, in this order"
        )
    tree_group.add_argument(
        "--baseline", metavar="METHOD", help="compare the others with it (default: the first)"
    )
    tree_group.add_argument(
        "--pool",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "SET"),
        help="also report the mean score of these sets (default: of all sets)",
    )

    tree_group.add_argument(
        "--published",
        type=Path,
        metavar="CSV",
        help="add published scores to the tables; its columns are Method, Set and the metrics",
    )
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `score` and `test` share."""
    output_group = parser.add_argument_group("outputs")
    for name, help_text in OUTPUT_FILE_HELP.items():
        output_group.add_argument(f"--{name}", type=Path, metavar="FILE", help=help_text)
    output_group.add_argument(
        "--figure-images",
        nargs="+",
        default=(),
        metavar="NAME",
        help="the figure's rows (default: the four on which the methods differ most)",
    )
    output_group.add_argument(
        "--curves", type=Path, metavar="DIR", help="IoU, PR, F and E curves, as SVG and PDF"
    )
    output_group.add_argument(
        "--metrics",
        nargs="+",
        default=(),
        metavar="NAME",
        help="the tables' columns, in this order: maxF wF MAE S meanE HCE meanF maxE IoU Dice "
        "BIoU mBA clDice, or for classes mIoU mAcc aAcc",
    )
    add_overwrite_argument(parser)


@reduce_gc_frequency()
def run(args: argparse.Namespace) -> None:
    from fineseg.scoring import score_methods

    keywords = get_keywords(args)
    pools = {name: sets for name, *sets in keywords.pop("pool")}
    score_methods(pools=pools, **keywords)
