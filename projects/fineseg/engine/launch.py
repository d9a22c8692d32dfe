"""Building and running the runner for training and testing."""

import ctypes
import os
import platform
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmseg.registry import RUNNERS

from fineseg.engine.hooks.logging import SHORT_LOG
from fineseg.engine.run_manifest import RunManifest
from fineseg.engine.runner import FineRunner
from fineseg.errors import UserError
from fineseg.utils.devices import is_gpu, is_out_of_memory

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
DISABLE_TRIMMING = -1


def disable_malloc_trimming() -> None:
    """Keep freed memory for reuse, process-wide. By default glibc unmaps blocks over 32 MB."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, DISABLE_TRIMMING)


def launch_training(
    cfg: Config, manifest: RunManifest, *, verbose: bool = False, resume_command: str | None = None
) -> FineRunner:
    """Run the result of `build_train_config`. `resume_command` is logged if a signal stops it."""
    with _open_runner(cfg, verbose) as runner:
        runner.run_manifest, runner.resume_command = manifest, resume_command
        if not is_gpu(cfg.device):
            disable_malloc_trimming()
        try:
            runner.train()
        except SystemExit as exit_error:  # `StoppingHook` raises this, to suit mmseg's scripts too
            if exit_error.code == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            raise
    return runner


def launch_test(
    cfg: Config, *, verbose: bool = False, hooks: Iterable[Hook] = ()
) -> dict[str, float]:
    """Run the result of `build_test_config`. `verbose` prints mmengine's full log."""
    with _open_runner(cfg, verbose) as runner:
        for hook in hooks:
            runner.register_hook(hook)
        return runner.test()


@contextmanager
def _open_runner(cfg: Config, verbose: bool) -> Iterator[FineRunner]:
    if cfg.get("launcher") == "pytorch" and "RANK" not in os.environ:
        raise UserError(
            "--launcher pytorch needs torchrun. Use tools/dist_train.sh or dist_test.sh."
        )
    try:
        with SHORT_LOG.set(not verbose):
            runner = RUNNERS.build(cfg)
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        if verbose:
            raise
        cause = str(error).partition(" Please check")[0].strip("'")
        raise UserError(
            f"Cannot build {cfg.filename}: {cause}\nFix that setting, or --import the module "
            "of a custom component. --verbose shows the traceback."
        ) from error
    try:
        yield runner
    except (RuntimeError, ValueError, MemoryError) as error:
        if hint := _get_error_hint(error):
            raise UserError(hint) from error
        raise
    if runner.distributed:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def _get_error_hint(error: Exception) -> str | None:
    if is_out_of_memory(error):
        return "The model ran out of memory. Use a smaller --batch, or a smaller --size."
    if "Expected more than 1 value per channel" in str(error):
        return (
            "A BatchNorm layer receives one value per channel, and cannot train on it. "
            "Use --batch 2 or more."
        )
    if re.search("Kernel size can't be greater|Output size is too small", str(error)):
        return (
            "The input is too small for this backbone, whose last feature map would be empty. "
            "Use --size 128 or more."
        )
    return None
