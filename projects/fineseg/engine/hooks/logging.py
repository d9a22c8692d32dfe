"""Reading losses from the device, and showing progress on the console."""

import logging
import math
import sys
import time
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook, LoggerHook, RuntimeInfoHook
from mmseg.registry import HOOKS
from torch import Tensor
from tqdm import tqdm

from fineseg.errors import UserError
from fineseg.utils.devices import is_gpu
from fineseg.utils.progress import track_progress

if TYPE_CHECKING:
    from fineseg.engine.runner import FineRunner
package_logger = logging.getLogger(__name__)

# Whether a new runner's console log is short. It logs in its constructor, which takes no options.
SHORT_LOG = ContextVar("short_log", default=False)

_RESULT_PREFIXES = ("Iter(val)", "Iter(test)", "Epoch(val)", "Epoch(test)")
_SUPPRESSED_WARNINGS = (
    "FileClient",
    "HardDiskBackend",
    "prefix is not set",
    "dataset metainfo from the resumed",  # `check_resume_compatibility` covers this
    "is skipped since its requires_grad",
)

DEFAULT_INTERVAL = 50  # steps, if there is no `LoggerHook`

PROGRESS_INTERVAL_SECONDS = 60


def log_to_console(logger: logging.Logger, message: str) -> None:
    """Log `message` so that it also appears when the console log is short."""
    logger.info(message, extra={"for_user": True})


def enable_short_log(logger: logging.Logger) -> None:
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.addFilter(_filter_console_record)


def _filter_console_record(record: logging.LogRecord) -> bool:
    """Forward results and warnings to the `fineseg` logger, and suppress mmengine's output."""
    level, message = logging.INFO, record.getMessage()
    if message.startswith(_RESULT_PREFIXES) and "eta:" not in message:
        message = " ".join(message.partition("data_time:")[0].split())
    elif record.levelno >= logging.WARNING and not any(
        pattern in message for pattern in _SUPPRESSED_WARNINGS
    ):
        level, message = logging.WARNING, f"Warning: {message}"
    elif not (hasattr(record, "for_user") or message.startswith("\n+-")):  # mmseg's class table
        return False
    with tqdm.external_write_mode():  # above any progress bar
        package_logger.log(level, message)
    return False


@HOOKS.register_module()
class LossLoggingHook(RuntimeInfoHook):
    """Logs every step's scalars, as its base class does, but copies them to the host in batches.

    It stops the run if a loss is not finite, and does so before any checkpoint or validation.
    It then calls `after_loss_read(runner, step, loss)` on each hook that has that method.

    Args:
        deferred: Whether to wait for the logger's interval. By default, True on a GPU, where each
            read synchronizes the host with the device.
    """

    def __init__(self, deferred: bool | None = None) -> None:
        self.deferred = deferred
        self.pending: list[tuple[int, dict[str, Any]]] = []

    def before_train(self, runner: FineRunner) -> None:
        super().before_train(runner)
        intervals = (hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook))
        deferred = is_gpu(runner.device) if self.deferred is None else self.deferred
        self.interval = next(intervals, DEFAULT_INTERVAL) if deferred else 1
        self.first_iter = runner.iter

    def after_train_iter(
        self, runner: FineRunner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        optimizer_scalars = getattr(runner.optim_wrapper, "pending_scalars", {})
        scalars = {**optimizer_scalars, **(outputs or {})}
        optimizer_scalars.clear()
        detached = {key: torch.as_tensor(value).detach() for key, value in scalars.items()}
        self.pending.append((runner.iter + 1, detached))
        if (
            self.every_n_inner_iters(batch_idx, self.interval)
            or self.end_of_epoch(runner.train_dataloader, batch_idx)
            or runner.iter in (self.first_iter, runner.max_iters - 1)
        ):
            self.flush(runner)

    def flush(self, runner: FineRunner) -> None:
        pending, self.pending = self.pending, []
        tensors = [value for _, scalars in pending for value in scalars.values()]
        values = iter(_read_scalars(tensors))
        for step, scalars in pending:
            logged = {key: next(values) for key in scalars}
            if not math.isfinite(logged.get("loss", 0)):
                terms = ", ".join(f"{key} {value:.4g}" for key, value in logged.items())
                raise UserError(
                    f"Training stopped at step {step}: the loss is not finite ({terms}). "
                    "Earlier checkpoints are intact. Lower the learning rate, or set amp=False."
                )
            for key, value in logged.items():
                runner.message_hub.update_scalar(f"train/{key}", value)
            if "loss" in logged:
                runner.call_hook("after_loss_read", step=step, loss=logged["loss"])

    def before_val(self, runner: FineRunner) -> None:
        self.flush(runner)
        super().before_val(runner)


def _read_scalars(scalars: list[Tensor]) -> list[float]:
    if not scalars:
        return []
    return torch.stack([scalar.reshape(()).to(scalars[0].device) for scalar in scalars]).tolist()


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows progress when the runner has a short log.

    A terminal gets progress bars. Other streams, such as a Slurm log, get one line per minute.
    """

    def __init__(self) -> None:
        self.bars: dict[str, tqdm] = {}
        self.losses: list[float] = []

    def before_train(self, runner: FineRunner) -> None:
        self.first_step = runner.iter
        self.start_time = self.last_log_time = time.monotonic()

    def _after_iter(self, runner: FineRunner, *args: Any, mode: str, **kwargs: Any) -> None:
        if not (runner.has_short_log and is_main_process()):
            return
        is_training = mode == "train"
        if mode not in self.bars:
            total = runner.max_iters if is_training else len(getattr(runner, f"{mode}_dataloader"))
            initial = runner.iter if is_training else 0  # `iter` builds the train loop
            self.bars[mode] = track_progress(None, mode, total, "step", initial=initial)
        bar = self.bars[mode]
        bar.update()
        if bar.n == bar.total:
            self.bars.pop(mode).close()

    def after_loss_read(self, runner: FineRunner, step: int, loss: float) -> None:
        if not (runner.has_short_log and is_main_process()):
            return
        if not sys.stderr.isatty():
            self._log_progress(runner, step, loss)
        elif "train" in self.bars:
            self.bars["train"].set_postfix_str(f"loss {loss:.3f}", refresh=False)

    def _log_progress(self, runner: FineRunner, step: int, loss: float) -> None:
        self.losses.append(loss)
        now = time.monotonic()
        if step >= runner.iter and now - self.last_log_time >= PROGRESS_INTERVAL_SECONDS:
            seconds_per_step = (now - self.start_time) / (step - self.first_step)
            remaining = timedelta(seconds=round(seconds_per_step * (runner.max_iters - step)))
            mean_loss = sum(self.losses) / len(self.losses)
            message = f"Step {step} of {runner.max_iters}: loss {mean_loss:.3f}, {remaining} left"
            log_to_console(runner.logger, message)
            self.last_log_time, self.losses = now, []
