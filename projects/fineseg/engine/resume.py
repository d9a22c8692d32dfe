"""Resuming a run: its stored options, and its epoch, optimizer state and schedule."""

import builtins
import copy
import shlex
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop
from mmseg.registry import HOOKS, LOOPS
from torch import nn
from torch.optim import Optimizer

from fineseg.catalog import parse_overrides
from fineseg.checkpoint import migrations
from fineseg.checkpoint.io import read_checkpoint
from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.checkpoint.work_dir import RUN_MANIFEST_FILE
from fineseg.engine.model_config import iter_config_dicts
from fineseg.engine.optimizers import IMPLEMENTATION_KEYS
from fineseg.engine.pipelines import get_train_size, uses_native_resolution
from fineseg.engine.run_manifest import RunManifest, TrainArguments
from fineseg.errors import UserError, build_conflict_error
from fineseg.io.files import StrPath
from fineseg.models.layers import ConfigType

if TYPE_CHECKING:
    from fineseg.engine.runner import FineRunner
# In a checkpoint's `meta`: the name of each parameter, in the order of the optimizer's groups.
PARAMETER_NAMES_KEY = "parameter_names"
BASE_GROUP_KEY = "base_param_settings"  # mmengine's extra group, if there are several others
_CALLABLE_KEYS = ("type", "constructor", "runner_type")
_IMPORT_KEYS = {"custom_imports", "_scope_", "default_scope"}


def read_previous_run(
    work_dir: Path, checkpoint: Path | None, arguments: TrainArguments
) -> RunManifest | None:
    if (manifest := RunManifest.read(work_dir)) or not checkpoint:
        return manifest
    meta = read_checkpoint(checkpoint)["meta"]
    if (metadata := ModelMetadata.from_meta(meta, checkpoint)) and metadata.split_digests:
        raise UserError(
            f"{work_dir} has no {RUN_MANIFEST_FILE}, which is required to resume. Restore it, or "
            f"start a new run with --from {checkpoint} and another --work-dir."
        )
    migrated = migrations.migrate_run_config(meta.get("cfg", ""), arguments.options.classes)
    # Format 1 did not store --from, so the requested value cannot conflict with it.
    if migrated:
        return replace(RunManifest.from_json(migrated), initial_weights=arguments.initial_weights)
    return None


def merge_arguments(
    arguments: TrainArguments, previous: RunManifest, cfg: Config
) -> TrainArguments:
    """Fill in the stored options. Raises `UserError` if one conflicts with `arguments` or `cfg`."""
    requested, stored = arguments.training_options, previous.training_options
    if arguments.data and not previous.data:
        raise build_conflict_error("--data", arguments.data, "the config's dataset")
    if requested.size and requested.size != (size := stored.size or get_train_size(cfg)):
        raise build_conflict_error("--size", requested.size, size)
    config_is_native = uses_native_resolution(cfg.model)
    was_native = stored.native_resolution or (config_is_native and not previous.data)
    if (requested.native_resolution or config_is_native) and not was_native:
        raise build_conflict_error("The resolution", "native", "resized images")
    if arguments.initial_weights and arguments.initial_weights != previous.initial_weights:
        raise build_conflict_error(
            "--from", arguments.initial_weights, previous.initial_weights or "none"
        )
    return replace(
        arguments,
        data=arguments.data or (previous.data.root if previous.data else None),
        training_options=replace(
            stored,
            steps=requested.steps or stored.steps,
            batch_size=requested.batch_size or stored.batch_size,
        ),
        initial_weights=previous.initial_weights,
    )


def merge_overrides(
    arguments: TrainArguments, previous: RunManifest, work_dir: StrPath
) -> list[str]:
    """Return the stored overrides that `arguments` does not supersede, followed by its own."""
    keys = {override.partition("=")[0] for override in arguments.overrides}
    retained = [
        override for override in previous.overrides if override.partition("=")[0] not in keys
    ]
    if unsafe := [override for override in retained if can_execute_code(override)]:
        raise UserError(
            f"{work_dir} was trained with an override that can execute code, which is never "
            f"read from a file. Pass it again: --cfg-options {shlex.join(unsafe)}"
        )
    # A new --steps or --batch takes precedence over a stored override of the same value.
    if arguments.training_options.steps:
        retained = [override for override in retained if not override.startswith("train_cfg.max_")]
    if arguments.training_options.batch_size:
        prefix = "train_dataloader.batch_size="
        retained = [override for override in retained if not override.startswith(prefix)]
    return [*retained, *arguments.overrides]


def can_execute_code(override: str) -> bool:
    """Return True if mmengine would import or call the value of the KEY=VALUE `override`."""
    for config in iter_config_dicts(parse_overrides([override])):
        for key, value in config.items():
            path = str(key).split(".")
            is_plain_name = str(value).isidentifier() and not hasattr(builtins, str(value))
            if _IMPORT_KEYS & {*path} or (path[-1] in _CALLABLE_KEYS and not is_plain_name):
                return True
    return False


def get_parameter_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """Return the names of the parameters in each of the optimizer's groups."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        [names.get(parameter, "") for parameter in group["params"]]
        for group in optimizer.param_groups
    ]


def migrate_optimizer_state(checkpoint: ConfigType, model: nn.Module, optimizer: Optimizer) -> bool:
    """Regroup the state in `checkpoint` by parameter name, in place.

    Returns:
        False, with nothing changed, if the state is of another optimizer or other parameters.
    """
    stored, meta = checkpoint["optimizer"], checkpoint["meta"]
    # Format 2 has "AdamW of 3 groups" here, and format 1 has no entry.
    if meta.get("optimizer", type(optimizer).__name__).split()[0] != type(optimizer).__name__:
        return False
    names, stored_groups = get_parameter_names(model, optimizer), stored["param_groups"]
    stored_names = meta.get(PARAMETER_NAMES_KEY) or _infer_parameter_names(
        stored_groups, model, names
    )
    locations = {
        name: (group_index, state_key)
        for group_index, group_names in enumerate(stored_names)
        for name, state_key in zip(group_names, stored_groups[group_index]["params"], strict=True)
    }
    if not all(name in locations for group_names in names for name in group_names):
        return False

    sources = [locations[group_names[0]][0] if group_names else 0 for group_names in names]
    state, stored["state"], stored["param_groups"] = stored["state"], {}, []
    for group, group_names, source in zip(optimizer.param_groups, names, sources, strict=True):
        state_keys = [locations[name][1] for name in group_names]
        implementation = {key: group[key] for key in IMPLEMENTATION_KEYS if key in group}
        stored["param_groups"].append(
            {**stored_groups[source], **implementation, "params": state_keys}
        )
        for key, parameter in zip(state_keys, group["params"], strict=True):
            if key in state:
                stored["state"][key] = _match_memory_format(state[key], parameter)

    stored_count = len(stored_groups) + (BASE_GROUP_KEY in stored)
    base_group = stored.pop(BASE_GROUP_KEY, None)
    if len(names) > 1 and base_group is None:
        checkpoint.pop("param_schedulers", None)  # they lack an entry, so the runner replays them
    elif len(names) > 1:
        stored[BASE_GROUP_KEY] = {**base_group, **implementation}
        sources.append(stored_count - 1)
    for scheduler in checkpoint.get("param_schedulers", ()):
        for key, value in scheduler.items():
            if isinstance(value, list) and len(value) == stored_count:  # one entry for each group
                scheduler[key] = [value[source] for source in sources]
    return True


def _infer_parameter_names(
    stored_groups: list[ConfigType], model: nn.Module, current_names: list[list[str]]
) -> list[list[str]]:
    """Checkpoints without `PARAMETER_NAMES_KEY` have the groups that mmengine builds."""
    sizes = [len(group["params"]) for group in stored_groups]
    parameters = dict(model.named_parameters())
    trainable = [[name] for name, parameter in parameters.items() if parameter.requires_grad]
    # With a `paramwise_cfg`, without one, and with a custom constructor.
    candidates = trainable, [list(parameters)], current_names
    return next((names for names in candidates if list(map(len, names)) == sizes), [])


def _match_memory_format(state: ConfigType, parameter: torch.Tensor) -> ConfigType:
    """Fused kernels index a parameter and its state by memory offset."""

    def convert(value: Any) -> Any:
        if getattr(value, "shape", None) != parameter.shape:
            return value
        return torch.empty_like(parameter, device=value.device).copy_(value)

    return {key: convert(value) for key, value in state.items()}


@LOOPS.register_module()
class ResumableEpochLoop(EpochBasedTrainLoop):
    """An epoch-based loop that skips the batches already trained on when it resumes mid-epoch."""

    def run_epoch(self) -> None:
        completed_batches = max(0, self._iter - self._epoch * len(self.dataloader))
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        for index, batch in islice(enumerate(self.dataloader), completed_batches, None):
            self.run_iter(index, batch)
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1


@HOOKS.register_module()
class MissedValidationHook(Hook):
    """On resume, runs a validation that was interrupted, or was due when the run stopped."""

    priority = "LOWEST"

    def before_train(self, runner: FineRunner) -> None:
        loop = runner.train_loop
        if not runner.resumed_from or runner.val_loop is None:
            return
        by_epoch = hasattr(loop, "run_epoch")
        if by_epoch and runner.iter != runner.epoch * len(loop.dataloader):  # mid-epoch
            return
        progress = runner.epoch if by_epoch else runner.iter
        is_due = progress % loop.val_interval == 0 or runner.iter == runner.max_iters
        validated_step = runner.message_hub.runtime_info.get("scored_step", runner.iter)
        if is_due and progress >= loop.val_begin and validated_step != runner.iter:
            runner.val_loop.run()


class ScheduleSnapshot:
    """The learning rates and schedulers as they were built, before a checkpoint replaces them."""

    def __init__(self, optim_wrapper: Any, schedulers: Any) -> None:
        self.optim_wrapper, self.schedulers = optim_wrapper, schedulers or []
        self.states = [copy.deepcopy(scheduler.state_dict()) for scheduler in self.schedulers]
        self.groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optim_wrapper.param_groups
        ]

    def was_replaced(self) -> bool:
        """Return True if the checkpoint changed a group option other than the scheduled `lr`."""
        return any(
            group.get(key, value) != value
            for group, initial_group in zip(
                self.optim_wrapper.param_groups, self.groups, strict=True
            )
            for key, value in initial_group.items()
            if key != "lr" or "initial_lr" not in initial_group
        )

    def replay(self, epochs: int, steps: int) -> None:
        for group, initial_group in zip(self.optim_wrapper.param_groups, self.groups, strict=True):
            group.update(initial_group)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping before `optimizer.step()`
            for scheduler, state in zip(self.schedulers, self.states, strict=True):
                scheduler.load_state_dict(state)
                if not getattr(scheduler, "need_val_args", False):  # skip metric-driven ones
                    for _ in range(epochs if scheduler.by_epoch else steps):
                        scheduler.step()


def check_resume_compatibility(
    stored_json: str | None, current: ModelMetadata | None, source: Path
) -> None:
    """Raise `UserError` if the input size, normalization, classes or threshold has changed."""
    # Format 1 stored some of these incorrectly, and resuming fixes them.
    if not stored_json or not current or migrations.is_format_1(stored_json):
        return
    stored = _format_invariants(ModelMetadata.from_json(stored_json, source))
    for name, value in _format_invariants(current).items():
        if value != stored[name]:
            raise build_conflict_error(name, value, stored[name])


def _format_invariants(metadata: ModelMetadata) -> dict[str, str]:
    preprocessing = metadata.preprocessing
    size = "×".join(map(str, preprocessing.size)) if preprocessing.size else "native"
    statistics = [*map(float, (*preprocessing.mean, *preprocessing.std))]
    if preprocessing.size and preprocessing.keep_ratio:
        size += " at most"
    return {
        "The input size": size,
        "The normalization": f"{preprocessing.channel_order} with mean and std {statistics}",
        "The class list": ",".join(metadata.classes),
        "The threshold": str(metadata.threshold),
    }
