"""Convert a checkpoint of fineseg, mmseg or the UDUN authors to a weights file."""

import argparse

from fineseg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a file or a URL")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.safetensors")
    parser.add_argument("--model", metavar="MODEL", help="its config, if the checkpoint holds none")
    options.add_import_argument(parser)
    options.add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from fineseg.utils.stack import import_stack

    import_stack(args.imports)
    from fineseg.apis.convert import convert_checkpoint
    from udun import authors

    convert_checkpoint(args.checkpoint, args.output, args.model, [authors], args.overwrite)
    options.print_if_interactive(f"Wrote {args.output}")
