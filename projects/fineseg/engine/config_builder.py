"""Building the config of a training run or a test.

Both builders apply the user's overrides twice: first so that derived values follow them (the batch
size depends on `amp`), and last so that they take precedence over derived values.
"""

import copy
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmengine import Config

from fineseg.catalog import (
    CONFIG_DIRECTORY,
    CfgOptions,
    apply_overrides,
    load_config,
    parse_overrides,
)
from fineseg.checkpoint.from_config import build_metadata, get_last_decode_head, get_threshold
from fineseg.checkpoint.io import read_checkpoint
from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.checkpoint.safe_load import validate_model_config
from fineseg.checkpoint.work_dir import find_latest_checkpoint
from fineseg.data.label_schema import LabelSchema
from fineseg.data.scan import DatasetScan
from fineseg.engine.model_config import (
    adapt_model_to_checkpoint,
    convert_to_segmentor,
    iter_config_dicts,
    set_crop_size,
    set_num_classes,
    use_imagenet_weights,
)
from fineseg.engine.pipelines import (
    RESIZE_TYPES,
    InputSizes,
    TransformConfig,
    check_native_resolution_training,
    copy_edge_transforms,
    get_train_pipeline,
    get_train_size,
    get_transform_types,
    resize_train_pipeline,
    set_test_pipelines,
    set_train_pipeline,
    uses_native_resolution,
)
from fineseg.engine.resume import merge_arguments, merge_overrides, read_previous_run
from fineseg.engine.run_manifest import (
    DatasetManifest,
    RunManifest,
    TrainArguments,
    TrainingOptions,
    infer_training_options,
    scan_training_data,
)
from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.utils.concurrency import get_cpu_count, is_main_rank
from fineseg.utils.devices import is_gpu, resolve_device

logger = logging.getLogger(__name__)

VALIDATION_COUNT = 5
DATALOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")


class TrainPlan(NamedTuple):
    cfg: Config
    manifest: RunManifest
    notes: list[str]  # on the dataset and the derived options, for the caller to log


def build_train_config(
    model: StrPath | Config,
    arguments: TrainArguments,
    *,
    work_dir: StrPath | None = None,
    device: str | None = None,
    launcher: str | None = None,
    compile: bool = False,
    validate: bool = True,
) -> TrainPlan:
    """Return the plan for `launch_training`. A `Config` passed as `model` is not modified."""
    cfg = _load_base_config(model)
    runtime = _get_runtime_overrides(work_dir, device, launcher)
    overrides = parse_overrides(arguments.overrides) | runtime

    # A resumed run adds its stored overrides and options to `arguments`.
    work_dir = overrides.get("work_dir") or _get_default_work_dir(cfg, arguments.data)
    resume = arguments.resume or overrides.get("resume", cfg.get("resume", False))
    checkpoint = find_latest_checkpoint(work_dir) if resume else None
    previous = read_previous_run(Path(work_dir), checkpoint, arguments) if resume else None
    if previous:
        arguments = replace(arguments, overrides=merge_overrides(arguments, previous, work_dir))
    overrides = parse_overrides(arguments.overrides) | runtime
    overrides |= {"work_dir": str(work_dir), "resume": resume}
    apply_overrides(cfg, overrides)
    if previous:
        arguments = merge_arguments(arguments, previous, cfg)
    _check_arguments(arguments, overrides)

    manifest = RunManifest(
        arguments.training_options, arguments.overrides, arguments.initial_weights
    )
    notes: list[str] = []
    if arguments.initial_weights:
        cfg.load_from, cfg.fine_tune = arguments.initial_weights, True
    if compile and not cfg.get("compile"):
        cfg.compile = True
    if arguments.data:
        data, dataset_manifest, notes = scan_training_data(
            arguments.data,
            arguments.options,
            previous.data if previous else None,
            cfg.get("load_from"),
        )
        manifest = replace(
            manifest,
            training_options=infer_training_options(cfg, data, arguments.training_options),
            data=dataset_manifest,
        )
        adapt_for_training(cfg, data, manifest.training_options)
        cfg.validation_checksum = data.val_checksum
        if weights := checkpoint or cfg.get("load_from"):
            adapt_model_to_checkpoint(cfg.model, weights)
        else:
            notes += use_imagenet_weights(cfg.model)
        flags = "--steps and --batch" if checkpoint else "--steps, --batch and --size"
        notes.append(f"Training for {manifest.training_options}. {flags} override this.")
    else:
        apply_training_options(cfg, arguments.training_options)
    apply_overrides(cfg, overrides)

    if not validate:
        disable_validation(cfg)
    _set_runtime_defaults(cfg)
    if manifest.data:
        _check_head(cfg, manifest.data)
        if cfg.default_hooks.checkpoint.get("type") == "AtomicCheckpointHook":
            slim = "default_hooks.checkpoint.max_keep_ckpts" not in overrides
            cfg.default_hooks.checkpoint.setdefault("slim", slim)
    return TrainPlan(cfg, manifest, notes)


def build_test_config(
    model: StrPath | Config | None,
    weights: StrPath,
    metadata: ModelMetadata | None = None,
    data: DatasetScan | None = None,
    *,
    cfg_options: CfgOptions = (),
    tta: bool = False,
    show: bool = False,
    wait_time: float = 2,
    work_dir: StrPath | None = None,
    device: str | None = None,
    launcher: str | None = None,
) -> Config:
    """Return the config for `launch_test`. A `Config` passed as `model` is not modified.

    Args:
        model: A config, or its name or path. If None, the model is built from `metadata`.
        weights: A weights file or a checkpoint.
        metadata: The metadata of `weights`. Required with `data`, or without `model`.
        data: The samples to test on. If None, the config's test dataset.
    """
    overrides = parse_overrides(cfg_options)
    overrides |= _get_runtime_overrides(work_dir, device, launcher)
    cfg = _load_base_config(_create_config(metadata, Path(weights)) if model is None else model)
    apply_overrides(cfg, overrides)

    if data:
        assert metadata
        adapt_model_to_checkpoint(cfg.model, weights)
        adapt_for_testing(cfg, data, metadata)
    elif metadata := ModelMetadata.from_meta(read_checkpoint(weights)["meta"], Path(weights)):
        note = match_trained_input_size(cfg, metadata)
        if note and is_main_rank(cfg.get("launcher", "none")):
            logger.info(note)
    if show:
        visualization = {"draw": True, "show": True, "wait_time": wait_time}
        cfg.default_hooks.visualization = {"type": "SegVisualizationHook", **visualization}
    apply_overrides(cfg, overrides)

    cfg.load_from, cfg.resume, cfg.fine_tune = str(weights), False, False
    # The weights are averaged already, and a test must not need the training data.
    cfg.custom_hooks = [hook for hook in cfg.get("custom_hooks", []) if hook["type"] != "EMAHook"]
    if tta:  # after the overrides, whose keys refer to the unwrapped model
        _enable_tta(cfg)
    cfg.work_dir = str(_get_default_work_dir(cfg))
    _set_runtime_defaults(cfg)
    return cfg


def _load_base_config(model: StrPath | Config) -> Config:
    return copy.deepcopy(model) if isinstance(model, Config) else load_config(model)


def _get_runtime_overrides(
    work_dir: StrPath | None, device: str | None, launcher: str | None
) -> dict[str, Any]:
    """Return the overrides that take precedence over the same keys in `--cfg-options`."""
    options = {"work_dir": work_dir, "device": device, "launcher": launcher}
    return {key: str(value) for key, value in options.items() if value}


def _create_config(metadata: ModelMetadata | None, weights: Path) -> Config:
    """Create a test config from `metadata`, for weights that are tested without a config."""
    assert metadata
    validate_model_config(metadata.model, weights)
    cfg = load_config(CONFIG_DIRECTORY / "_base_" / "default_runtime.py")
    preprocessing = metadata.preprocessing
    cfg.model, cfg.work_dir = copy.deepcopy(metadata.model), "work_dirs/test"
    cfg.model.data_preprocessor = {
        "type": "SegDataPreProcessor",
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "bgr_to_rgb": preprocessing.channel_order == "RGB",
    }
    return cfg


def _enable_tta(cfg: Config) -> None:
    if "tta_pipeline" not in cfg:
        raise UserError(f"--tta needs a `tta_pipeline`, which {cfg.filename} lacks.")
    cfg.test_dataloader.dataset.pipeline = cfg.tta_pipeline
    cfg.model = {**cfg.get("tta_model", {}), "module": cfg.model}
    if cfg.model.get("type", "SegTTAModel") == "SegTTAModel":
        cfg.model.type = "SoftTTAModel"


def _get_default_work_dir(cfg: Config, data_root: str | None = None) -> Path:
    if cfg.get("work_dir"):
        return Path(cfg.work_dir)
    name = Path(cfg.filename).stem
    if data_root:
        name = "_".join([*name.split("_")[:2], Path(os.path.abspath(data_root)).name])  # noqa: PTH100
    return Path("work_dirs", name)


def _check_arguments(arguments: TrainArguments, overrides: dict[str, Any]) -> None:
    if arguments.options.get_specified() and not arguments.data:
        raise UserError(
            "Options such as --classes and --ignore describe a custom dataset. Add --data DIR."
        )
    if arguments.data and "train_cfg.max_epochs" in overrides:
        raise UserError("Training with --data is iteration-based. Use --steps, not max_epochs.")


def _check_head(cfg: Config, data: DatasetManifest) -> None:
    if get_last_decode_head(cfg.model).get("out_channels") == 1 and not data.label_schema.is_binary:
        raise UserError(
            f"The masks in {data.root} are multi-class, but the head has out_channels=1, which is "
            "for binary segmentation. Remove that setting."
        )


def disable_validation(cfg: Config) -> Config:
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.merge_from_dict({"default_hooks.checkpoint.save_best": None})
    return cfg


def _set_runtime_defaults(cfg: Config) -> None:
    """Set the device and dataloader defaults, and fineseg's runner and checkpoint hook.

    A custom runner or checkpoint hook in `cfg` is kept.
    """
    cfg.device = resolve_device(cfg.get("device"))
    cfg.setdefault("runner_type", "FineRunner")
    cfg.merge_from_dict({"default_hooks.checkpoint": {}})
    checkpoint = cfg.default_hooks["checkpoint"]
    if (
        cfg.runner_type == "FineRunner"
        and checkpoint.get("type", "CheckpointHook") == "CheckpointHook"
    ):
        checkpoint["type"] = "AtomicCheckpointHook"
    for loader in filter(None, map(cfg.get, DATALOADER_KEYS)):
        loader["num_workers"] = min(loader.get("num_workers", 0), get_cpu_count())
        loader["persistent_workers"] = (
            loader.get("persistent_workers", False) and loader["num_workers"] > 0
        )
        loader.setdefault("pin_memory", is_gpu(cfg.device))


def set_max_iters(cfg: Config, steps: int) -> None:
    """Make the training loop iteration-based, and rescale its schedulers to `steps`."""
    loop = cfg.train_cfg
    if "max_epochs" in loop and cfg.train_dataloader.sampler.type == "DefaultSampler":
        cfg.train_dataloader.sampler.type = "InfiniteSampler"
    schedulers = cfg.get("param_scheduler") or []
    rescaled = []
    for scheduler in schedulers if isinstance(schedulers, list) else [schedulers]:
        length = loop.get("max_epochs") or loop["max_iters"]
        if "max_epochs" in loop and not scheduler.get("by_epoch", True):
            rescaled.append(scheduler)  # an iteration-based warm-up keeps its length
            continue
        scheduler = {"begin": 0, "end": length, **scheduler, "by_epoch": False}
        scheduler.pop("convert_to_iter_based", None)
        for key in scheduler.keys() & {"begin", "end", "T_max", "step_size"}:
            scheduler[key] = round(min(scheduler[key], length) * steps / length)
        if "milestones" in scheduler:
            scheduler["milestones"] = [
                round(milestone * steps / length) for milestone in scheduler["milestones"]
            ]
        if scheduler["end"] - scheduler["begin"] > 1:
            rescaled.append(scheduler)

    interval = -(-steps // VALIDATION_COUNT)
    cfg.param_scheduler = rescaled
    cfg.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": steps, "val_interval": interval}
    cfg.merge_from_dict(
        {
            "default_hooks.checkpoint": {
                "by_epoch": False,
                "interval": interval,
                "max_keep_ckpts": 2,
            },
            "default_hooks.logger": {"type": "LoggerHook", "log_metric_by_epoch": False},
            "log_processor": {"by_epoch": False},
        }
    )


def adapt_for_training(cfg: Config, data: DatasetScan, options: TrainingOptions) -> None:
    """Configure training on `data`. `options` must come from `infer_training_options`."""
    assert options.size and options.steps and options.scale
    label_schema, scale = data.label_schema, None if options.native_resolution else options.scale
    set_num_classes(cfg, label_schema.num_classes, label_schema.is_binary, options.size)
    if options.native_resolution:
        check_native_resolution_training(cfg, label_schema.is_binary)
    set_train_pipeline(cfg, label_schema.is_binary, InputSizes(scale, options.size))
    cfg.train_dataloader = {
        **_build_dataloader_config(cfg, data, "train", cfg.train_pipeline),
        "batch_size": options.batch_size,
        "persistent_workers": True,
        "sampler": {"type": "InfiniteSampler", "shuffle": True},
    }
    _set_test_data(cfg, data, "val", scale, keep_ratio=not label_schema.is_binary)
    set_max_iters(cfg, options.steps)
    cfg.auto_scale_lr = None
    cfg.val_cfg = cfg.get("val_cfg") or {"type": "ValLoop"}
    cfg.val_dataloader = cfg.test_dataloader
    cfg.val_evaluator = [cfg.test_evaluator, {"type": "ValidationLoss"}]
    cfg.default_hooks.checkpoint.save_best = "IoU" if label_schema.is_binary else "mIoU"
    cfg.default_hooks.pictures = {"type": "PicturesHook"}


def adapt_for_testing(cfg: Config, data: DatasetScan, metadata: ModelMetadata) -> None:
    """Configure testing on all samples of `data`, with the preprocessing in `metadata`."""
    preprocessing = metadata.preprocessing
    set_num_classes(
        cfg, data.label_schema.num_classes, metadata.is_binary, min(preprocessing.size or (512,))
    )
    scale = (preprocessing.size[1], preprocessing.size[0]) if preprocessing.size else None
    _set_test_data(cfg, data, "test", scale, preprocessing.keep_ratio, metadata.threshold)


def _set_test_data(
    cfg: Config,
    data: DatasetScan,
    split: str,
    scale: tuple[int, int] | None,
    keep_ratio: bool,
    threshold: float | None = None,
) -> None:
    pipeline = set_test_pipelines(cfg, data.label_schema.is_binary, scale, keep_ratio)
    if data.value_range:  # for `mmseg.apis`, which loads images without a dataset
        cfg.test_pipeline[0]["value_range"] = data.value_range
    cfg.test_dataloader = _build_dataloader_config(cfg, data, split, pipeline)
    cfg.test_cfg = cfg.get("test_cfg") or {"type": "TestLoop"}
    cfg.test_evaluator = _build_evaluator_config(
        data.label_schema, threshold or get_threshold(cfg.model)
    )
    imports = cfg.get("custom_imports", {}).get("imports", [])
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = {"imports": list(dict.fromkeys(["fineseg.parts", *imports]))}


def _build_evaluator_config(label_schema: LabelSchema, threshold: float) -> dict[str, Any]:
    if label_schema.is_binary:
        return {"type": "DISMetric", "extra": ["IoU", "Dice"], "threshold": threshold}
    return {"type": "IoUMetric", "iou_metrics": ["mIoU", "mDice"]}


def _build_dataloader_config(
    cfg: Config, data: DatasetScan, split: str, pipeline: object
) -> dict[str, Any]:
    dataset = {
        "type": "FolderDataset",
        "data_root": str(data.splits.root),
        "labelling": data.label_schema.to_json(),
        "options": data.options.get_specified(),
        "value_range": data.value_range,
        "pipeline": pipeline,
        **data.get_split_arguments(split),
    }
    return {
        "batch_size": 1,
        # On a CPU, workers would compete with the model for cores.
        "num_workers": 8 if is_gpu(resolve_device(cfg.get("device"))) else 0,
        "sampler": {"type": "DefaultSampler", "shuffle": False},
        "dataset": dataset,
    }


def apply_training_options(cfg: Config, options: TrainingOptions) -> None:
    if options.native_resolution or options.size:
        _set_input_size(cfg, options.size or get_train_size(cfg) or 512, options.native_resolution)
    if options.steps:
        set_max_iters(cfg, options.steps)
    if options.batch_size:
        cfg.train_dataloader.batch_size = options.batch_size


def _set_input_size(cfg: Config, size: int, native_resolution: bool) -> None:
    """Set the crop size if the train pipeline crops, and otherwise resize to a square."""
    pipeline = get_train_pipeline(cfg)
    if native_resolution and not uses_native_resolution(cfg.model):
        check_native_resolution_training(cfg, build_metadata(cfg).is_binary)
        convert_to_segmentor(cfg.model)
        pipeline = resize_train_pipeline(pipeline, InputSizes(None, size))
        _set_test_scale(cfg, None)
    elif "RandomCrop" in get_transform_types(pipeline):
        crop = {"crop_size": (size, size)}
        pipeline = [
            {**transform, **crop} if transform["type"] == "RandomCrop" else transform
            for transform in pipeline
        ]
    else:
        pipeline = resize_train_pipeline(pipeline, InputSizes((size, size), size))
        _set_test_scale(cfg, (size, size))
    _replace_train_pipeline(cfg, pipeline)
    set_crop_size(cfg, size)


def _replace_train_pipeline(cfg: Config, pipeline: list[TransformConfig]) -> None:
    cfg.train_pipeline = pipeline
    for dataset in list(iter_config_dicts(cfg.train_dataloader.dataset)):  # also inside wrappers
        if "pipeline" in dataset:
            dataset["pipeline"] = pipeline


def _set_test_scale(cfg: Config, scale: tuple[int, int] | None) -> None:
    for loader in filter(None, map(cfg.get, ("val_dataloader", "test_dataloader"))):
        label_loaders = [
            transform
            for transform in loader.dataset.pipeline[1:]
            if transform["type"].startswith("Load")
        ]
        loader.dataset.pipeline = set_test_pipelines(cfg, True, scale, False, *label_loaders[:1])


def match_trained_input_size(cfg: Config, metadata: ModelMetadata) -> str | None:
    """Test at the `--size` or `--own-scale` of training, unless `cfg` has a distinct test size.

    Returns:
        A message to log if `cfg` was changed, otherwise None.
    """
    if "module" in cfg.model or not cfg.get("train_dataloader"):
        return None
    if uses_native_resolution(metadata.model) and not uses_native_resolution(cfg.model):
        _set_test_scale(cfg, None)
        return "Testing at native resolution, as the weights were trained."
    scales = [
        [
            tuple(transform["scale"])
            for transform in pipeline
            if transform["type"] in RESIZE_TYPES and transform.get("scale")
        ]
        for pipeline in (get_train_pipeline(cfg), cfg.test_dataloader.dataset.get("pipeline", []))
    ]
    size = metadata.fixed_size
    if size and scales[0] and scales[0] == scales[1] != [size[::-1]]:
        _set_test_scale(cfg, (size[1], size[0]))
        return f"Testing at {size[0]}×{size[1]}, as the weights were trained."
    return None


def copy_data_config(cfg: Config, source: Config) -> None:
    """Copy the datasets of `source` to `cfg`. Do nothing if both have the same train dataset."""
    current_dataset, source_dataset = (
        {key: value for key, value in config.train_dataloader.dataset.items() if key != "pipeline"}
        for config in (cfg, source)
    )
    if current_dataset == source_dataset:
        return
    pipeline = get_train_pipeline(source)
    if not any(transform.get("soft") for transform in get_train_pipeline(cfg)):
        pipeline = copy_edge_transforms(get_train_pipeline(cfg), pipeline)
    for key in ("train_dataloader", "val_dataloader", "test_dataloader", "test_pipeline"):
        cfg[key] = copy.deepcopy(source.get(key))
    cfg.val_evaluator, cfg.test_evaluator = source.get("val_evaluator"), source.test_evaluator
    _replace_train_pipeline(cfg, pipeline)
    cfg.auto_scale_lr = None
    source_metadata = build_metadata(source)
    set_num_classes(
        cfg, len(source_metadata.classes), source_metadata.is_binary, get_train_size(source) or 512
    )
    cfg.model.test_cfg = source.model.get("test_cfg") or {"mode": "whole"}


def copy_schedule(cfg: Config, source: Config) -> None:
    """Copy the optimizer, the schedule and the backbone's `lr_mult` from `source` to `cfg`."""
    for key in ("optim_wrapper", "param_scheduler", "train_cfg"):
        cfg[key] = copy.deepcopy(source[key])
    custom_keys = (cfg.optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys", {})
    if cfg.model.backbone.type != source.model.backbone.type:
        for key in [key for key in custom_keys if key.startswith("backbone.")]:
            custom_keys["backbone"] = custom_keys.pop(key)
