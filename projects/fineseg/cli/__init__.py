"""The `fineseg` command. Each module here parses and prints for one subcommand.

A subcommand's module has `add_arguments(parser)` and `run(args)`, and its docstring is its help.
Heavy imports belong inside `run`, so that `--help` is fast.
"""

import argparse
import io
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import fineseg
from fineseg.errors import UserError

COMMANDS = (
    "demo",
    "check",
    "train",
    "test",
    "predict",
    "score",
    "compare",
    "benchmark",
    "export",
    "convert",
    "models",
    "config",
)
INTERRUPTED_EXIT_CODE = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fineseg", description=fineseg.__doc__, suggest_on_error=True
    )
    parser.add_argument("--version", action="version", version=fineseg.__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"fineseg.cli.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name, help=description.partition("\n")[0], description=description
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that temporary files are cleaned up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(
        signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number)
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        print(record.getMessage(), file=stream, flush=True)


@contextmanager
def _log_to_console() -> Iterator[None]:
    """Print the records of the `fineseg` logger: INFO to stdout, and warnings to stderr."""
    logger, handler = logging.getLogger("fineseg"), _ConsoleHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # names of classes and files can be any text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _exit_on_sigterm(), _log_to_console():
            args.run(args)
    except (UserError, OSError) as error:
        sys.exit(f"fineseg: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_CODE)
