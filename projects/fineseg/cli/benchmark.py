"""Benchmark a model in its published form, in other runtimes, and in fineseg.

The baseline, "plain", is the published network: unfused, eager and NCHW. Cases are interleaved,
times are medians, and outputs are checked against the baseline's. On a GPU, the Triton kernels are
timed too, unless FINESEG_TRITON=0.
"""

import argparse
from functools import partial
from pathlib import Path

from fineseg.cli import options
from fineseg.errors import UserError, format_bullets
from fineseg.utils.serialization import from_stored, get_stored_keys

BENCHMARK_NAMES = ("counts", "network", "training", "loader", "files")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_size = partial(add, type=options.parse_size, metavar="HxW")
    add_count = partial(add, type=options.parse_positive_int, metavar="N")
    options.add_model_arguments(parser)
    options.add_device_argument(parser)
    add(
        "--only",
        nargs="+",
        choices=BENCHMARK_NAMES,
        default=BENCHMARK_NAMES,
        help="the benchmarks to run (default: all)",
    )
    add("--compiled", action="store_true", help="time torch.compile too, which takes minutes")
    add("--int8", action="store_true", help="on a CPU, time INT8 too")
    add("--weights", type=Path, metavar="FILE", help="also count the mask pixels that change")
    add("--json", type=Path, metavar="FILE", help="also write the results to this file")
    options.add_overwrite_argument(parser)
    add_size("--size", help="the network's input size (default: the config's test size)")
    add_count("--batches", nargs="+", help="inference batch sizes (default: 1 and 8; on a CPU, 1)")
    add_size("--train-size", help="default: the config's; on a CPU, at most 512")
    add_count("--train-batch", help="default: the config's; on a CPU, 2")
    add("--photo", type=Path, metavar="FILE", help="a JPEG to use in place of a synthetic one")
    add_size("--photo-size", help="the synthetic image's size (default: 2 megapixels)")
    add_count("--photos", help="images in the files benchmark (default: 64; on a CPU, 4 per core)")
    add_count("--runs", help="timed runs per case (default: at least 10; on a CPU, 5)")


def run(args: argparse.Namespace) -> None:
    from fineseg.utils.stack import import_stack

    import_stack(args.imports)
    from fineseg.benchmark.context import BenchmarkOptions
    from fineseg.benchmark.run import benchmark_model
    from fineseg.catalog import parse_overrides

    benchmark_options = from_stored(
        BenchmarkOptions, {key: getattr(args, key) for key in get_stored_keys(BenchmarkOptions)}
    )
    results = benchmark_model(
        args.model,
        benchmark_options,
        args.only,
        cfg_options=parse_overrides(args.cfg_options),
        json=args.json,
        overwrite=args.overwrite,
    )
    if problems := results.find_problems():
        raise UserError(f"These benchmark results are invalid:{format_bullets(problems)}")
