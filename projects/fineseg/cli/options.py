"""Arguments and argument parsers that several commands share."""

import argparse
import re
import sys
from typing import TYPE_CHECKING, Any

from fineseg.utils.serialization import from_stored, get_stored_keys

if TYPE_CHECKING:
    from fineseg.data.pairing import DataOptions


LAUNCHERS = ("none", "pytorch", "slurm", "mpi")


def add_label_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--classes",
        type=lambda text: text.split(","),
        default=[],
        metavar="A,B,C",
        help="class names by index, from 0; NAME=#RRGGBB for color masks; a single name for binary "
        "segmentation (default: inferred from the masks)",
    )
    parser.add_argument(
        "--ignore",
        type=int,
        action="append",
        default=[],
        metavar="ID",
        help="a class index to treat as unlabeled, like 255; may be repeated",
    )


def add_range_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--range",
        dest="value_range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help=f"the intensities of black and white in high-bit-depth images (default: {default})",
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add one argument per field of `DataOptions`, with the field's stored key as its `dest`."""
    add_label_arguments(parser)
    path_help = "relative to the dataset's root, or absolute"
    parser.add_argument("--photos", metavar="DIR", help=f"the image directory, {path_help}")
    parser.add_argument(
        "--masks", metavar="DIR", help=f"the mask directory, COCO file or data.yaml, {path_help}"
    )
    parser.add_argument("--val-photos", metavar="DIR", help="like --photos, for the val split")
    parser.add_argument("--val-masks", metavar="DIR", help="like --masks, for the val split")
    add_range_argument(parser, "inferred from the training images")


def parse_data_options(args: argparse.Namespace) -> DataOptions:
    from fineseg.data.pairing import DataOptions

    keys = get_stored_keys(DataOptions)
    return from_stored(DataOptions, {key: getattr(args, key) for key in keys if key in args})


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def parse_size(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"[1-9]\d*([x×][1-9]\d*)?", text):
        raise argparse.ArgumentTypeError(f"{text} is not HEIGHTxWIDTH, as in 768x1536")
    lengths = [int(length) for length in re.split("[x×]", text)]
    return lengths[0], lengths[-1]


def parse_key_value(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text} is not KEY=VALUE")
    return text


def add_model_arguments(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    parser.add_argument(
        "model",
        nargs=nargs,
        metavar="MODEL",
        help="a config's path, or a name from `fineseg models`",
    )
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        type=parse_key_value,
        default=[],
        metavar="KEY=VALUE",
        help="override settings, as in optim_wrapper.optimizer.lr=0.01",
    )
    add_import_argument(parser)


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers custom components; may be repeated",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="also replace files that fineseg did not write, or that were edited since",
    )


def add_native_resolution_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--own-scale",
        action="store_true",
        help="process images at their native resolution, without resizing",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir", metavar="DIR", help="for logs and checkpoints (default: work_dirs/MODEL)"
    )
    parser.add_argument(
        "--launcher", choices=LAUNCHERS, default="none", help="set by the scripts in tools/"
    )
    add_device_argument(parser)
    parser.add_argument("--verbose", action="store_true", help="print mmengine's whole log")
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)


def add_data_root_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", help="a dataset of images and masks")
    add_data_arguments(parser)


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "training options", "With --data, the defaults are derived from the dataset."
    )
    group.add_argument("--steps", type=parse_positive_int, metavar="N", help="training steps")
    group.add_argument(
        "--batch", type=parse_positive_int, metavar="N", help="the batch size per device"
    )
    group.add_argument(
        "--size", type=parse_positive_int, metavar="N", help="the side length of a training input"
    )
    add_native_resolution_argument(group)


def get_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options as the keyword arguments of the command's public function."""
    return {key: value for key, value in vars(args).items() if key not in ("run", "local_rank")}


def print_if_interactive(message: str) -> None:
    """Print `message` only if stdout is a terminal."""
    if sys.stdout.isatty():
        print(message)
