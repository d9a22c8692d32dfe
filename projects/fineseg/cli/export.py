"""Export weights as one ONNX file, from uint8 RGB of any size to a prediction of that size.

The file is checked on the CPU, and needs no GPU.
"""

import argparse

from fineseg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="a .safetensors or .pth file")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.onnx")
    parser.add_argument(
        "--size",
        type=options.parse_size,
        metavar="HxW",
        help="use a static input shape of one image of this size, for TensorRT",
    )
    parser.add_argument(
        "--int8", metavar="DIR", help="quantize, calibrating on this directory of typical images"
    )
    options.add_overwrite_argument(parser)
    options.add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    from fineseg.inference.export import export

    result = export(
        args.weights, args.output, args.size, args.overwrite, args.int8, imports=args.imports
    )
    difference_note = (
        "" if args.int8 else f", which differs from PyTorch by {result.difference:.1g}"
    )
    options.print_if_interactive(f"Wrote {args.output}{difference_note}")
