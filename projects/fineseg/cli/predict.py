"""Run a trained model on images, directories and videos."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from fineseg.cli import options
from fineseg.errors import UserError, format_bullets, format_count
from fineseg.inference import FORMAT_SUFFIXES, OUTPUT_KINDS
from fineseg.inference.backends import BACKEND_NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="a .safetensors, .pth or .onnx file")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="images, videos or directories")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--save",
        action="append",
        choices=OUTPUT_KINDS,
        help="the output kind; if repeated, each kind gets a subdirectory of DIR (default: cutout "
        "for a binary model, otherwise overlay)",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="the probability above which a pixel is foreground, for masks, regions and --crop "
        "(default: stored in the weights, usually 0.5)",
    )
    parser.add_argument(
        "--background", metavar="VALUE", help="a cutout's background: a color, an image, or blur"
    )
    parser.add_argument("--crop", action="store_true", help="crop each cutout to its foreground")
    parser.add_argument(
        "--format",
        choices=FORMAT_SUFFIXES,
        type=lambda text: text.lower().replace("jpg", "jpeg"),
        default="png",
        help="the file format of cutouts and overlays (default: png)",
    )
    options.add_range_argument(parser, "stored in the weights")
    parser.add_argument("--tta", action="store_true", help="average over flips and scales")
    options.add_overwrite_argument(parser)
    options.add_native_resolution_argument(parser)
    options.add_device_argument(parser)
    parser.add_argument(
        "--engine",
        choices=BACKEND_NAMES,
        default="auto",
        help="the inference backend (default: the fastest; on a CPU, onnxruntime, torch and "
        "compile stay in fp32)",
    )
    parser.add_argument(
        "--threads",
        type=options.parse_positive_int,
        metavar="N",
        help="CPU threads for the network (default: all)",
    )
    options.add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    from fineseg.inference.batch import predict_files

    keywords = options.get_keywords(args)
    with redirect_stdout(sys.stderr):  # log to the same stream as the progress bar
        result = predict_files(output_dir=keywords.pop("output"), **keywords)
    for note in result.notes:
        print(note, file=sys.stderr)
    if result.skipped:
        print(
            f"Skipped {format_count(len(result.skipped), 'result')} that a previous run wrote "
            "with the same weights, options and input. Pass --overwrite to regenerate them.",
            file=sys.stderr,
        )
    written_message = f"Wrote {format_count(len(result.written), 'result')} to {args.output}"
    if result.problems:
        summary = (
            f"{written_message}. These inputs failed" if result.written else "Nothing was written"
        )
        raise UserError(f"{summary}:{format_bullets(result.problems)}")
    options.print_if_interactive(written_message)
