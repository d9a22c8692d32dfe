"""Write a new config that inherits from MODEL."""

import argparse
from pathlib import Path

from fineseg.cli import options
from fineseg.errors import UserError

CONFIG_TEMPLATE = """\
# Settings here override those of the base config, and nested dicts are merged.
# Train with `fineseg train THIS_FILE`, and add `--data DIR` for your own dataset.
_base_ = {base}

# optim_wrapper = dict(optimizer=dict(lr=0.01))
# randomness = dict(seed=0)
# visualizer = dict(vis_backends=[dict(type="LocalVisBackend"), dict(type="TensorboardVisBackend")])
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a config's path, or a name from `fineseg models`"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.py")
    options.add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    from fineseg.catalog import find_config, format_base_expression
    from fineseg.io.output_writer import OutputWriter

    if args.output.suffix != ".py":
        raise UserError(f"{args.output} is not a valid config name. End it with .py.")
    base = find_config(args.model)
    text = CONFIG_TEMPLATE.format(base=format_base_expression(base, args.output))
    OutputWriter(args.overwrite, inputs=[base]).write_text(args.output, text)
    options.print_if_interactive(f"Wrote {args.output}")
