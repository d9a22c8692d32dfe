"""The runner: device selection, graceful stopping, resuming and atomic checkpoints."""

import multiprocessing
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.dist import is_distributed, is_main_process, master_only
from mmengine.model import (
    BaseTTAModel,
    MMDistributedDataParallel,
    is_model_wrapper,
    revert_sync_batchnorm,
)
from mmengine.runner import Runner
from mmseg.registry import RUNNERS
from torch import nn
from torch.utils.data import DataLoader

from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import load_state_dict_strict, read_checkpoint
from fineseg.checkpoint.metadata import METADATA_KEY, ModelMetadata
from fineseg.checkpoint.safe_load import to_safe_types
from fineseg.checkpoint.work_dir import WorkDirectory, find_latest_checkpoint, lock_work_dir
from fineseg.data.splits import SplitManifest, compute_image_digest
from fineseg.datasets.sample_cache import DEFAULT_CACHE_MIB, cache_decoded_samples
from fineseg.engine.acceleration import has_only_known_code
from fineseg.engine.hooks.logging import (
    SHORT_LOG,
    LossLoggingHook,
    enable_short_log,
    log_to_console,
)
from fineseg.engine.hooks.stopping import StoppingHook, init_worker_signals
from fineseg.engine.optimizers import tune_optim_wrapper
from fineseg.engine.resume import (
    PARAMETER_NAMES_KEY,
    ScheduleSnapshot,
    check_resume_compatibility,
    get_parameter_names,
    migrate_optimizer_state,
)
from fineseg.engine.run_manifest import RunManifest
from fineseg.errors import UserError
from fineseg.io.files import atomic_path
from fineseg.models.data_preprocessor import BatchPreProcessor
from fineseg.models.deploy import to_channels_last
from fineseg.models.layers import ConfigType
from fineseg.models.segmentor import Segmentor
from fineseg.utils.devices import describe_device, is_gpu, resolve_device

BUILTIN_HOOKS = {
    "runtime_info": {"type": "LossLoggingHook"},
    "acceleration": {"type": "AccelerationHook"},
    "finite": {"type": "FiniteOutputHook"},
    "work_folder": {"type": "WorkFolderHook"},
    "folded_eval": {"type": "FoldedEvalHook"},
    "progress": {"type": "ProgressHook"},
    "stopping": {"type": "StoppingHook"},
    "validation_due": {"type": "MissedValidationHook"},
}


class DeviceRunner(Runner):
    """A runner that reads two additional config keys.

    - `device`: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
    - `amp`: False for fp32. Otherwise mixed precision on a GPU.
    """

    @property
    def segmentor(self) -> Any:
        model = self.model.module if is_model_wrapper(self.model) else self.model
        return model.module if isinstance(model, BaseTTAModel) else model

    @property
    def mixed_precision(self) -> bool:
        """Always False on a CPU, where bfloat16 gives wrong gradients in dilated and tiny convs."""
        return is_gpu(self.device) and self.cfg.get("amp") is not False

    def setup_env(self, env_cfg: ConfigType) -> None:
        # mmengine writes the config into every checkpoint, and formatting it takes half a second.
        self.cfg: Any = Config(dict(self.cfg), filename=self.cfg.filename, format_python_code=False)
        self.device = resolve_device(self.cfg.get("device"))
        if self.distributed and not is_distributed() and not is_gpu(self.device):
            if self.launcher != "pytorch":
                raise UserError(f"--launcher {self.launcher} needs GPUs. Use tools/dist_train.sh.")
            torch.distributed.init_process_group("gloo")
        if is_gpu(self.device) and not self.distributed:
            torch.cuda.set_device(self.device)
        super().setup_env(env_cfg)
        if is_gpu(self.device) and self.distributed:
            self.device = resolve_device("cuda")  # the launcher has set each rank's device

    # mmengine caches these three by name, so two runs in one process need unique names.
    def build_message_hub(self, message_hub: ConfigType | None = None) -> Any:
        return super().build_message_hub(message_hub or {"name": uuid4().hex})

    def build_visualizer(self, visualizer: ConfigType | None = None) -> Any:
        return super().build_visualizer({**(visualizer or {}), "name": uuid4().hex})

    def build_logger(self, *args: Any, **kwargs: Any) -> Any:
        logger = super().build_logger(*args, name=uuid4().hex, **kwargs)
        self.has_short_log = SHORT_LOG.get()
        if self.has_short_log:
            enable_short_log(logger)
        rank_suffix = f", as rank 0 of {self.world_size}" if self.distributed else ""
        precision = "mixed precision" if self.mixed_precision else "fp32"
        log_to_console(
            logger, f"Running in {precision} on {describe_device(self.device)}{rank_suffix}."
        )
        log_to_console(logger, f"Logging to {logger.log_file}")
        return logger

    def wrap_model(self, model_wrapper_cfg: ConfigType | None, model: nn.Module) -> nn.Module:
        to_channels_last(model)  # before DDP lays out its gradient buckets
        if self.distributed and is_gpu(self.device):
            return super().wrap_model(model_wrapper_cfg, model)
        # mmengine would select its own device, such as MPS on a Mac.
        model = revert_sync_batchnorm(model).to(self.device)
        if not self.distributed:
            return model
        find_unused = self.cfg.get("find_unused_parameters", False)
        return MMDistributedDataParallel(
            model, broadcast_buffers=False, find_unused_parameters=find_unused
        )

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if isinstance(optim_wrapper, dict) and isinstance(optim_wrapper.get("optimizer"), dict):
            optim_wrapper = tune_optim_wrapper(optim_wrapper, self.mixed_precision)
        return super().build_optim_wrapper(optim_wrapper)

    @staticmethod
    def build_dataloader(*args: Any, **kwargs: Any) -> Any:
        loader = Runner.build_dataloader(*args, **kwargs)
        loader.worker_init_fn = partial(init_worker_signals, loader.worker_init_fn)
        return loader

    def build_evaluator(self, evaluator: Any) -> Any:
        built_evaluator = super().build_evaluator(evaluator)
        for metric in built_evaluator.metrics:
            if self.distributed and not getattr(metric, "collect_dir", None):
                # "gpu" gathers through any process group. "cpu" needs a shared directory.
                metric.collect_device = "gpu"
        return built_evaluator

    def test(self) -> dict[str, float]:
        with self._manage_workers():
            return super().test()

    @contextmanager
    def _manage_workers(self) -> Iterator[None]:
        """Shut down dataloader workers on exit. The garbage collector takes 5 s for each one."""
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they reference the loaders' iterators
            raise
        finally:
            for loop in (self._train_loop, self._val_loop, self._test_loop):
                for name in ("dataloader", "dataloader_iterator"):
                    iterator = getattr(getattr(loop, name, None), "_iterator", None)
                    if shut_down := getattr(iterator, "_shutdown_workers", None):
                        shut_down()
                        getattr(loop, name)._iterator = None


@RUNNERS.register_module()
class FineRunner(DeviceRunner):
    """The runner of fineseg's configs. It locks `work_dir`, and loads checkpoints safely.

    With `fine_tune=True` in the config, `load_from` only initializes the weights, and may have
    different classes.
    """

    _resume: bool
    _load_from: str | None
    resumed_from: str | None = None
    run_manifest: RunManifest | None = None  # written by `WorkFolderHook`
    resume_command: str | None = None  # logged by `StoppingHook`

    @property
    def is_resuming(self) -> bool:
        return self._resume

    @cached_property
    def work_directory(self) -> WorkDirectory:
        return WorkDirectory(self.work_dir, self.timestamp, partial(log_to_console, self.logger))

    @cached_property
    def model_metadata(self) -> ModelMetadata | None:
        """The model's metadata, or None if the config cannot be stored. Training still works."""
        dataset = self.train_dataloader.dataset
        try:
            metadata = build_metadata(self.cfg, getattr(dataset, "metainfo", None))
        except UserError as error:
            self.logger.warning(f"No weights file will be written. {error}")
            return None
        if not (metadata.split_digests and hasattr(dataset, "get_data_info")):
            return metadata
        # A saved config may be reused after images were added to its dataset.
        image_paths = (
            Path(dataset.get_data_info(index)["img_path"]) for index in range(len(dataset))
        )
        train_manifest = SplitManifest(train=frozenset(map(compute_image_digest, image_paths)))
        manifest = SplitManifest.from_json(metadata.split_digests) | train_manifest
        return replace(metadata, split_digests=manifest.to_json())

    def dump_config(self) -> None:
        """Do nothing: `WorkFolderHook` writes the config later. The log contains a copy."""

    def register_default_hooks(self, hooks: ConfigType | None = None) -> None:
        hooks = {**BUILTIN_HOOKS, **(hooks or {})}
        if hooks["runtime_info"] == {"type": "RuntimeInfoHook"}:
            hooks["runtime_info"] = BUILTIN_HOOKS["runtime_info"]
        super().register_default_hooks(hooks)

    def flush_losses(self) -> None:
        """Read the losses that are still on the device. Raises `UserError` if one is not finite."""
        for hook in self.hooks:
            if isinstance(hook, LossLoggingHook):
                hook.flush(self)

    def build_train_loop(self, loop: Any) -> Any:
        if not isinstance(loop, dict):
            return super().build_train_loop(loop)
        if loop.get("by_epoch") or loop.get("type") == "EpochBasedTrainLoop":
            loop = {key: value for key, value in loop.items() if key != "by_epoch"}
            loop["type"] = "ResumableEpochLoop"
        train_loop = super().build_train_loop(loop)
        self._tune_train_loader(train_loop.dataloader)
        return train_loop

    def _tune_train_loader(self, loader: DataLoader) -> None:
        # Workers that are spawned, and not forked, could not share the cache's memory.
        if not loader.num_workers or multiprocessing.get_start_method() == "fork":
            capacity = self.cfg.get("sample_cache_mib", DEFAULT_CACHE_MIB) * 2**20
            cache_decoded_samples(loader.dataset, int(capacity))
        preprocessor = self.segmentor.data_preprocessor
        has_default_collate = getattr(loader.collate_fn, "func", None) is pseudo_collate
        if (
            isinstance(preprocessor, BatchPreProcessor)
            and has_default_collate
            and has_only_known_code(self)
        ):
            loader.collate_fn = preprocessor.get_collate_fn()

    def _maybe_compile(self, target: str) -> None:
        if not isinstance(self.segmentor, Segmentor):  # `AccelerationHook` compiles those
            super()._maybe_compile(target)

    def train(self) -> nn.Module:
        stopping_hook = next(hook for hook in self.hooks if isinstance(hook, StoppingHook))
        lock = lock_work_dir(Path(self.work_dir)) if is_main_process() else nullcontext()
        with lock, self._manage_workers(), stopping_hook.handle_signals(self):
            self._check_batch_size()
            self._select_checkpoint()
            return super().train()

    def _select_checkpoint(self) -> None:
        """Select the checkpoint to load. On resume, the latest one overrides `load_from`."""
        if self._resume and (latest := find_latest_checkpoint(self.work_dir, self.logger.warning)):
            self._load_from = str(latest)
        elif self._resume and not self._is_resumable(self._load_from):
            log_to_console(
                self.logger, f"{self.work_dir} has no checkpoint yet, so training starts at step 0."
            )
            self._resume = False
        if self._load_from and hasattr(self.segmentor, "pretrained"):
            self.segmentor.pretrained = None  # skip a download that `load_from` overwrites

    def _is_resumable(self, path: str | None) -> bool:
        """Return True if `path` has optimizer state to resume from. Fine-tuning never resumes."""
        if not path or self.cfg.get("fine_tune"):
            return False
        return "optimizer" in read_checkpoint(path)

    def _check_batch_size(self) -> None:
        scaling = self.auto_scale_lr or {}
        if not (base_batch_size := scaling.get("base_batch_size")) or scaling.get("enable"):
            return
        accumulation_steps = self.cfg.optim_wrapper.get("accumulative_counts", 1)
        total_batch_size = (
            self.cfg.train_dataloader.batch_size * self.world_size * accumulation_steps
        )
        if total_batch_size != base_batch_size:
            self.logger.warning(
                f"The total batch size is {total_batch_size}, not the paper's {base_batch_size}. "
                "To match it, pass --cfg-options "
                f"train_dataloader.batch_size={max(1, base_batch_size // self.world_size)}"
            )

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        schedule = ScheduleSnapshot(self.optim_wrapper, self.param_schedulers)
        loop = self.train_loop
        self._needs_schedule_replay = False
        super().resume(filename, *args, **kwargs)
        stored_epochs = self.message_hub.runtime_info.get("max_epochs")
        stored_iters = self.message_hub.runtime_info.get("max_iters")
        if hasattr(loop, "run_epoch") and stored_epochs and stored_iters:
            # A different batch size changes the number of iterations per epoch.
            loop._iter = self.iter * len(loop.dataloader) * stored_epochs // stored_iters
        if self.iter > self.max_iters:
            raise UserError(
                f"{filename} is at step {self.iter}, past the {self.max_iters} steps requested. "
                "Increase --steps, or start a new run."
            )
        # The stored schedule would end at the old `max_iters`, with a learning rate of 0 after it.
        if stored_iters != self.max_iters or self._needs_schedule_replay or schedule.was_replaced():
            schedule.replay(self.epoch, self.iter)
        self.resumed_from = filename
        log_to_console(self.logger, f"Resumed from {filename}, after step {self.iter}")

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = read_checkpoint(filename)
        meta, reset_classifier = checkpoint["meta"], False
        if self._resume:
            check_resume_compatibility(meta.get(METADATA_KEY), self.model_metadata, Path(filename))
            if "optimizer" in checkpoint and self._optimizer is not None:
                self._migrate_optimizer_state(checkpoint)
        elif self.cfg.get("fine_tune"):
            names = self.train_dataloader.dataset.metainfo.get("classes", ())
            reset_classifier = _get_class_names(meta, Path(filename)) != list(names)
        if skipped_keys := load_state_dict_strict(
            self.segmentor, checkpoint["state_dict"], filename, reset_classifier
        ):
            message = f"The class names differ from {filename}'s, so the classifier is reset."
            log_to_console(self.logger, message)
            checkpoint["state_dict"] |= {
                key: self.segmentor.state_dict()[key] for key in skipped_keys
            }
        # `EMAHook` swaps `state_dict` and `ema_state_dict` here.
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        load_state_dict_strict(self.segmentor, checkpoint["state_dict"], filename)
        self._has_loaded = True
        return checkpoint

    @property
    def _optimizer(self) -> Any:
        """None for an `OptimWrapperDict`, which holds several."""
        return getattr(self.optim_wrapper, "optimizer", None)

    def _migrate_optimizer_state(self, checkpoint: dict[str, Any]) -> None:
        if not migrate_optimizer_state(checkpoint, self.segmentor, self._optimizer):
            log_to_console(self.logger, "The optimizer has changed, so its state is reset.")
            del checkpoint["optimizer"]
            checkpoint.pop("param_schedulers", None)
        self._needs_schedule_replay = "param_schedulers" not in checkpoint

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        super().call_hook(fn_name, **kwargs)
        if fn_name == "before_save_checkpoint":  # after every hook has added to it
            self._finalize_checkpoint(kwargs["checkpoint"])

    def _finalize_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if optimizer := self._optimizer:
            checkpoint["meta"]["optimizer"] = type(optimizer).__name__
            names = get_parameter_names(self.segmentor, optimizer)
            checkpoint["meta"][PARAMETER_NAMES_KEY] = names
        if self.model_metadata:
            checkpoint["meta"][METADATA_KEY] = self.model_metadata.to_json()
        if hub := checkpoint.get("message_hub"):
            # Drop the log scalars: they are pickled objects, and only smooth logged values.
            runtime_info = dict(self.message_hub.runtime_info)
            hub.update(
                log_scalars={},
                runtime_info=runtime_info,
                resumed_keys=dict.fromkeys(runtime_info, True),
            )
        checkpoint.update(to_safe_types(checkpoint))

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        self.flush_losses()
        with atomic_path(Path(out_dir, filename)) as temporary_path:
            super().save_checkpoint(
                str(temporary_path.parent), temporary_path.name, *args, **kwargs
            )
            # The older checkpoint is deleted next, so this one must survive a power failure.
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())


def _get_class_names(meta: dict[str, Any], source: Path) -> list[str]:
    if metadata := ModelMetadata.from_meta(meta, source):
        return list(metadata.classes)
    return list((meta.get("dataset_meta") or {}).get("classes") or ())
