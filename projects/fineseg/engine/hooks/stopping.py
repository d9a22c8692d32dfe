"""Stopping a run between two steps, with a checkpoint, on Ctrl-C or SIGTERM."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook
from mmseg.registry import HOOKS

from fineseg.engine.hooks.checkpoint import AtomicCheckpointHook
from fineseg.engine.hooks.logging import log_to_console

if TYPE_CHECKING:
    from fineseg.engine.runner import FineRunner
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
WORKER_EXIT_TIMEOUT = 120  # seconds: enough for a slow iteration and a checkpoint


@HOOKS.register_module()
class StoppingHook(Hook):
    """Saves a checkpoint and exits on SIGINT or SIGTERM.

    It also saves the time-based checkpoints, since all ranks must agree on both decisions.
    """

    priority = "LOWEST"  # after the schedulers have stepped, and any scheduled checkpoint

    def __init__(self) -> None:
        self.received_signal = 0
        self.checkpoint_hook: AtomicCheckpointHook | None = None

    @contextmanager
    def handle_signals(self, runner: FineRunner) -> Iterator[None]:
        self.checkpoint_hook = next(
            (hook for hook in runner.hooks if isinstance(hook, AtomicCheckpointHook)), None
        )
        self.previous_handlers: dict[int, Any] = {}
        # Reading the result of an NCCL collective would synchronize the host with the GPU.
        self.group = torch.distributed.new_group(backend="gloo") if runner.world_size > 1 else None
        try:
            yield
        finally:
            for signum, handler in self.previous_handlers.items():
                signal.signal(signum, handler)

    def before_train_iter(self, runner: FineRunner, *args: Any, **kwargs: Any) -> None:
        # Install handlers only now, so a download or batch skipping on resume stops immediately.
        is_main_thread = threading.current_thread() is threading.main_thread()
        if self.checkpoint_hook and is_main_thread and not self.previous_handlers:
            self.previous_handlers = {
                signum: signal.signal(signum, self._record_signal) for signum in STOP_SIGNALS
            }

    def _record_signal(self, signum: int, frame: object) -> None:
        if not self.received_signal:
            self.received_signal, self.signal_time = signum, time.monotonic()
        # A second SIGINT aborts, unless it is within 1 s: a launcher forwards the first one.
        elif signum == signal.SIGINT and time.monotonic() - self.signal_time > 1:
            raise KeyboardInterrupt

    def after_train_iter(self, runner: FineRunner, *args: Any, **kwargs: Any) -> None:
        if self.checkpoint_hook:
            signum, is_overdue = self._reduce_max(
                self.received_signal, self.checkpoint_hook.is_overdue
            )
            if signum or is_overdue:
                self.checkpoint_hook.save_unscheduled(runner, runner.iter + 1)
            self._exit_if_signaled(runner, signum)

    def after_val_iter(self, runner: FineRunner, *args: Any, **kwargs: Any) -> None:
        if self.checkpoint_hook:  # it saved this step in `before_val`
            self._exit_if_signaled(runner, *self._reduce_max(self.received_signal))

    def _exit_if_signaled(self, runner: FineRunner, signum: int) -> None:
        if signum and self.checkpoint_hook:
            command = runner.resume_command or "the same command, with --resume"
            step = self.checkpoint_hook.saved_step
            log_to_console(
                runner.logger, f"Stopped and saved after step {step}. To resume:\n  {command}"
            )
            self._reduce_max(0)  # barrier: a launcher kills all ranks when one exits
            raise SystemExit(128 + signum)

    def _reduce_max(self, *values: int) -> list[int]:
        if self.group is None:
            return list(values)
        reduced = torch.tensor(values)
        all_reduce(reduced, "max", self.group)
        return reduced.tolist()


def init_worker_signals(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Keep a dataloader worker alive on a stop signal, so that the iteration can finish.

    Terminals and job schedulers signal the whole process group.
    """

    def schedule_exit(signum: int, frame: object) -> None:
        timer = threading.Timer(WORKER_EXIT_TIMEOUT, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, schedule_exit)
    if worker_init_fn:
        worker_init_fn(worker_id)
