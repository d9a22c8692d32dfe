"""Check a dataset of images and masks before training on it.

Lists every problem by file, shows each class's pixel fraction and writes a contact sheet.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fineseg.cli import options
from fineseg.cli.options import add_data_arguments, parse_data_options
from fineseg.errors import UserError, format_bullets, format_count
from fineseg.utils.tables import NumberCell, Table

if TYPE_CHECKING:
    from fineseg.apis.check import CheckResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the dataset's root directory")
    add_data_arguments(parser)
    parser.add_argument(
        "--sheet", type=Path, metavar="FILE", help="a PNG outside DIR (default: fineseg-check.png)"
    )
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="write the classes, splits and pixel counts to this file",
    )
    options.add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from fineseg.apis.check import check_dataset

    outputs = {"sheet": args.sheet, "json": args.json, "overwrite": args.overwrite}
    result = check_dataset(args.folder, **parse_data_options(args).get_specified(), **outputs)
    print(result.summary)
    if result.sheet:
        print(f"\n{_format_pixel_fractions(result)}\nContact sheet: {result.sheet}", flush=True)
    if count := len(result.problems):
        raise UserError(f"{format_count(count, 'problem')}:{format_bullets(result.problems)}")
    print("No problems found.")


def _format_pixel_fractions(result: CheckResult) -> str:
    """Return a table of each class's fraction of the pixels, by split."""
    columns = [[*split.pixel_counts, split.ignored_pixel_count] for split in result.splits.values()]
    has_ignored_pixels = any(split.ignored_pixel_count for split in result.splits.values())
    names = [*result.classes, "(no class)"] if has_ignored_pixels else result.classes
    rows = [
        [
            name,
            *(
                NumberCell(counts[index] / sum(counts), ".2%") if counts[index] else "none"
                for counts in columns
            ),
        ]
        for index, name in enumerate(names)
    ]
    return Table(["class", *result.splits], rows).to_text()
