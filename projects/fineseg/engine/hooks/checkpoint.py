"""Hooks that write the work directory: atomic checkpoints, weights files and the run's config."""

import operator
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine import Config
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import CheckpointHook, Hook
from mmseg.registry import HOOKS

from fineseg.checkpoint.io import read_checkpoint, save_weights
from fineseg.checkpoint.work_dir import (
    BEST_WEIGHTS_FILE,
    FINAL_WEIGHTS_FILE,
    LAST_CHECKPOINT_FILE,
    RUN_MANIFEST_FILE,
    list_run_files,
)
from fineseg.errors import UserError
from fineseg.io.files import remove_stale_temporary_files, write_text
from fineseg.metrics import ALL_METRICS, LOWER_IS_BETTER

if TYPE_CHECKING:
    from fineseg.engine.runner import FineRunner
TRANSIENT_CONFIG_KEYS = ("device", "resume")  # omitted from the saved config


@HOOKS.register_module()
class AtomicCheckpointHook(CheckpointHook):
    """Saves checkpoints atomically. Requires `FineRunner`.

    It writes a temporary file, renames it, updates `last_checkpoint`, and only then deletes older
    checkpoints. `save_best` infers the comparison rule of each DIS metric.

    Args:
        minutes: The maximum training time between checkpoints.
        slim: Whether a finished run keeps only one checkpoint, with bfloat16 optimizer state.
    """

    rule_map = {"greater": operator.ge, "less": operator.le}  # the later step wins a tie

    def __init__(self, *args: Any, minutes: float = 10, slim: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.minutes, self.slim, self.is_finished = minutes, slim, False

    def _init_rule(self, rules: Sequence[str | None], key_indicators: Sequence[str]) -> None:
        rules = list(rules) * (len(key_indicators) // len(rules))
        resolved_rules = [
            rule or _get_comparison_rule(key)
            for rule, key in zip(rules, key_indicators, strict=True)
        ]
        super()._init_rule(resolved_rules, key_indicators)

    def before_train(self, runner: FineRunner) -> None:
        super().before_train(runner)
        # Stored in the message hub, which is saved in checkpoints.
        self.state: dict[str, Any] = runner.message_hub.runtime_info
        legacy_filenames = map(self.filename_tmpl.format, self.state.pop("keep_ckpt_ids", ()))
        self.state.setdefault("kept_checkpoints", list(legacy_filenames))
        self.state.setdefault("scored_step", runner.iter)
        self.first_step = self.saved_step = runner.iter
        self.saved_time = time.monotonic()
        self.last_filename = Path(runner.resumed_from or "").name
        if runner.resumed_from and self.save_best and len(self.key_indicators) == 1:
            self._restore_best_score()
        checksum = runner.cfg.get("validation_checksum")
        if self.state.get("judged_on", checksum) != checksum:  # the validation set has changed
            for key in [key for key in self.state if key.startswith("best_score")]:
                del self.state[key]
        self.state["judged_on"] = checksum
        if is_main_process():
            remove_stale_temporary_files(Path(self.out_dir))

    def _restore_best_score(self) -> None:
        """Restore the best score from the best checkpoint, which may postdate the resumed one."""
        prefix = f"best_{self.key_indicators[0]}_".replace("/", "_")
        best_filename = Path(self.state.get("best_ckpt", prefix)).name
        if not best_filename.startswith(prefix) and self.key_indicators != ["auto"]:
            self.state.pop("best_score", None)  # it belongs to another metric
        elif not Path(self.out_dir, best_filename).exists():
            for path in Path(self.out_dir).glob(f"{prefix}*.pth"):
                stored = read_checkpoint(path)["message_hub"]["runtime_info"]
                self.state.update(
                    {key: value for key, value in stored.items() if key.startswith("best_")}
                )

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self.saved_time >= 60 * self.minutes

    def save_unscheduled(self, runner: FineRunner, step: int) -> None:
        """Save a checkpoint for `step`, unless that step is already saved."""
        if step != self.saved_step:
            prefix = f"epoch_{runner.epoch}_" if self.by_epoch else ""
            name = f"{prefix}iter_{step}.pth"
            meta = {"epoch": runner.epoch, "iter": step}
            self._save_and_prune(runner, name, meta, scheduled=False)

    def _save_checkpoint_with_step(
        self, runner: FineRunner, step: int, meta: dict[str, int]
    ) -> None:
        self._save_and_prune(runner, self.filename_tmpl.format(step), meta)

    def _save_and_prune(
        self, runner: FineRunner, name: str, meta: dict[str, int], scheduled: bool = True
    ) -> None:
        retained = self.state["kept_checkpoints"]
        outdated = []
        if name not in retained and (self.max_keep_ckpts > 0 or not scheduled):
            retained.append(name)
            max_count = self.max_keep_ckpts if self.max_keep_ckpts > 0 else 2
            outdated, retained[:] = retained[:-max_count], retained[-max_count:]
        runner.save_checkpoint(
            self.out_dir,
            name,
            save_optimizer=self.save_optimizer,
            save_param_scheduler=self.save_param_scheduler,
            meta=meta,
            by_epoch=self.by_epoch,
        )
        self.last_filename, self.saved_step, self.saved_time = name, meta["iter"], time.monotonic()
        if is_main_process():
            write_text(Path(runner.work_dir, LAST_CHECKPOINT_FILE), str(Path(self.out_dir, name)))
            self._remove_checkpoints(outdated)

    def _resave_last_checkpoint(self, runner: FineRunner) -> None:
        meta = {"epoch": runner.epoch, "iter": runner.iter}
        self._save_and_prune(runner, self.last_filename, meta)

    def before_save_checkpoint(self, runner: FineRunner, checkpoint: dict[str, Any]) -> None:
        for key, value in checkpoint["state_dict"].items():
            if not value.isfinite().all():
                raise UserError(
                    f"Training stopped at step {runner.iter + 1}: {key} is not finite. Earlier "
                    "checkpoints are intact. Lower the learning rate, or set amp=False."
                )
        if self.is_finished and "state" in (optimizer := checkpoint.get("optimizer", {})):
            optimizer["state"] = {
                index: {
                    key: value.bfloat16() if getattr(value, "ndim", 0) else value
                    for key, value in state.items()
                }
                for index, state in optimizer["state"].items()
            }

    def before_val(self, runner: FineRunner) -> None:
        # Save first, so that validation can be interrupted immediately and repeated on resume.
        if hasattr(self, "state"):
            self.save_unscheduled(runner, runner.iter)

    def after_val_epoch(self, runner: FineRunner, metrics: dict[str, float]) -> None:
        if not hasattr(self, "state"):  # a validation outside training
            return
        previous_best = self._get_best_filenames()
        self.state.update(scored_step=runner.iter, last_scores=dict(metrics))
        if self.save_best and metrics:
            if unknown_metrics := set(self.key_indicators) - {"auto", *metrics}:
                raise UserError(
                    f"Unknown save_best metric {min(unknown_metrics)}. "
                    f"Choose from {', '.join(metrics)}."
                )
            # Clear these paths, or mmengine deletes the previous best before saving the new one.
            self.best_ckpt_path, self.best_ckpt_path_dict = None, dict.fromkeys(self.key_indicators)
            self._save_best_checkpoint(runner, metrics)
            if self._get_best_filenames()[:1] != previous_best[:1]:
                self.state.update({"best_step": runner.iter, "best_scores": dict(metrics)})
        self._resave_last_checkpoint(runner)  # with this validation's scores, curves and best
        if is_main_process():
            self._write_best_weights(runner)
            self._remove_checkpoints({*previous_best} - {*self._get_best_filenames()})

    def after_train(self, runner: FineRunner) -> None:
        final, cache_key = Path(self.out_dir, FINAL_WEIGHTS_FILE), f"step {runner.iter}"
        was_finished = runner.iter == self.first_step and final.exists()
        if was_finished and not runner.work_directory.get_cache_keys(final) - {cache_key}:
            return
        self.last_ckpt = str(Path(self.out_dir, self.last_filename)) if self.last_filename else None
        super().after_train(runner)
        if not is_main_process() or runner.model_metadata is None:
            return
        # Call the hooks as for a checkpoint, so that `EMAHook` swaps in its averaged weights.
        checkpoint = {"meta": {}, "state_dict": runner.segmentor.state_dict()}
        runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        self._write_best_weights(runner)
        save_weights(
            final, checkpoint["state_dict"], runner.model_metadata, runner.work_directory, cache_key
        )
        if self.slim and self.saved_step == runner.iter:
            outdated = {*self.state["kept_checkpoints"], *self._get_best_filenames()[:1]}
            self.is_finished, self.state["kept_checkpoints"] = True, [self.last_filename]
            self._resave_last_checkpoint(runner)
            self._remove_checkpoints(outdated - {self.last_filename})

    def _write_best_weights(self, runner: FineRunner) -> None:
        target = Path(self.out_dir, BEST_WEIGHTS_FILE)
        for name in self._get_best_filenames()[:1]:
            source = Path(self.out_dir, name)
            if (
                runner.model_metadata
                and source.is_file()
                and not runner.work_directory.is_up_to_date(target, name)
            ):
                state = read_checkpoint(source)["state_dict"]
                save_weights(target, state, runner.model_metadata, runner.work_directory, name)

    def _get_best_filenames(self) -> list[str]:
        keys = ["best_ckpt", *(f"best_ckpt_{key}" for key in getattr(self, "key_indicators", []))]
        return [Path(self.state[key]).name for key in keys if key in self.state]

    def _remove_checkpoints(self, names: Iterable[str]) -> None:
        for name in names:
            Path(self.out_dir, name).unlink(missing_ok=True)


def _get_comparison_rule(key: str) -> str | None:
    metric = key.rpartition("/")[2]
    if metric not in ALL_METRICS:
        return None
    return "less" if metric in LOWER_IS_BETTER else "greater"


@HOOKS.register_module()
class WorkFolderHook(Hook):
    """Archives the previous run, and writes the config and the run manifest.

    It waits for the first iteration, so a run that fails at startup changes no existing file.
    """

    priority = "HIGH"  # before anything is saved

    def before_train(self, runner: FineRunner) -> None:
        self.first_step = runner.iter

    @master_only
    def after_train_iter(self, runner: FineRunner, *args: Any, **kwargs: Any) -> None:
        if runner.iter == self.first_step:
            if not self._is_resumed_in_place(runner):
                previous_files = self._list_previous_files(runner)
                runner.work_directory.archive_previous_run(
                    previous_files and [*previous_files, *self._list_previous_configs(runner)]
                )
            self._write_config(runner)
            if runner.run_manifest:
                path = Path(runner.work_dir, RUN_MANIFEST_FILE)
                runner.work_directory.write_text(path, runner.run_manifest.to_json())

    @master_only
    def before_run(self, runner: FineRunner) -> None:
        weights = runner.cfg.get("fine_tune") and not runner.is_resuming and runner.cfg.load_from
        previous_files = map(Path.resolve, self._list_previous_files(runner))
        if weights and Path(weights).resolve() in previous_files:
            raise UserError(f"{weights} would be moved by this run. Pass another --work-dir.")

    def _is_resumed_in_place(self, runner: FineRunner) -> bool:
        if not runner.resumed_from:
            return False
        return Path(runner.resumed_from).resolve().parent in self._get_output_directories(runner)

    def _get_output_directories(self, runner: FineRunner) -> dict[Path, list[str]]:
        """Map each output directory to the glob patterns of its checkpoints."""
        directories: dict[Path, list[str]] = {Path(runner.work_dir).resolve(): []}
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook):
                directory = Path(hook.out_dir or runner.work_dir).resolve()
                directories[directory] = [hook.filename_tmpl.format("*")]
        return directories

    def _list_previous_files(self, runner: FineRunner) -> list[Path]:
        directories = self._get_output_directories(runner).items()
        return [
            path
            for directory, patterns in directories
            for path in list_run_files(directory, *patterns)
        ]

    def _list_previous_configs(self, runner: FineRunner) -> list[Path]:
        config_path = _get_config_path(runner)
        return [
            path
            for path in Path(runner.work_dir).glob("*.py")
            if (
                path.stem == config_path.stem or runner.work_directory.is_up_to_date(path, "config")
            )
            and path.resolve() != config_path.resolve()
        ]

    def _write_config(self, runner: FineRunner) -> None:
        config_path = _get_config_path(runner)
        path = Path(runner.work_dir, config_path.name).with_suffix(".py")
        if path.resolve() == config_path.resolve() or not runner.work_directory.can_overwrite(path):
            path = path.with_stem(f"{path.stem}_full")
        persistent = {
            key: value for key, value in runner.cfg.items() if key not in TRANSIENT_CONFIG_KEYS
        }
        # mmengine would expand {{ }} in a class name or a path when it reads the file.
        text = Config(persistent, format_python_code=False).pretty_text.replace("{{", r"{\x7b")
        runner.work_directory.write_text(path, text, "config")


def _get_config_path(runner: FineRunner) -> Path:
    return Path(runner.cfg.filename or f"{runner.timestamp}.py")
