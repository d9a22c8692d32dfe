"""Training benchmarks: the loader, a step's time and memory, and its operator count."""

import copy
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.registry import DATASETS, MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from fineseg.benchmark.context import (
    BenchmarkContext,
    Size,
    to_published_model,
    write_synthetic_mask,
)
from fineseg.benchmark.results import (
    FINESEG_CASE,
    BenchmarkCase,
    BenchmarkSection,
    CaseResult,
    run_benchmarks,
)
from fineseg.datasets.sample_cache import DEFAULT_CACHE_MIB, cache_decoded_samples
from fineseg.engine.acceleration import AcceleratedLoss, uses_cuda_graph
from fineseg.engine.config_builder import disable_validation
from fineseg.engine.model_config import convert_to_segmentor, remove_pretrained, set_crop_size
from fineseg.engine.optimizers import tune_optim_wrapper
from fineseg.engine.pipelines import InputSizes, resize_train_pipeline
from fineseg.engine.runner import FineRunner
from fineseg.errors import UserError
from fineseg.models.data_preprocessor import BatchPreProcessor
from fineseg.models.deploy import to_channels_last
from fineseg.utils.devices import is_out_of_memory
from fineseg.utils.profiling import OperatorCounter, measure_peak_bytes

CPU_BATCH_SIZE, CPU_MAX_INPUT_SIZE = 2, 512
LOSS_TOLERANCE = 0.01  # BatchNorm over only a few values amplifies even fp32 rounding errors
BASELINE_CASE, COMPILED_CASE = "plain", f"{FINESEG_CASE}, compiled"

COUNTING_BATCH_SIZE, COUNTING_INPUT_SIZE = 2, 128  # the counts do not depend on the image size
COUNTED_ITER = 2  # after the optimizer has created its state, and before the logging interval


def get_pipeline(context: BenchmarkContext) -> list[dict[str, Any]]:
    dataset = (context.cfg.get("train_dataloader") or {}).get("dataset", {})
    if not (pipeline := dataset.get("pipeline")):
        raise UserError("The config has no training pipeline. Use --only counts network files.")
    return pipeline


def write_dataset(context: BenchmarkContext, length: int) -> dict[str, Any]:
    """Return the config of a dataset that lists the image and a mask `length` times."""
    pipeline, data_root = get_pipeline(context), context.temporary_directory / f"dataset_{length}"
    # A pipeline that remaps labels ignores mask values that are not in its `file_ids`.
    file_ids = [transform["file_ids"][:2] for transform in pipeline if transform.get("file_ids")]
    mask_values = (0, 255) if context.metadata.is_binary else file_ids[0] if file_ids else (1, 2)
    data_root.mkdir(exist_ok=True)
    write_synthetic_mask(data_root / "sample.png", context.rgb.shape[:2], *mask_values)
    shutil.copyfile(context.image_path, data_root / "sample.jpg")
    (data_root / "index.txt").write_text("sample\n" * length)
    return {
        "type": "BaseSegDataset",
        "data_root": str(data_root),
        "ann_file": "index.txt",
        "metainfo": {"classes": list(context.metadata.classes)},
        "pipeline": pipeline,
    }


def build_sample_loader(
    context: BenchmarkContext, cache_bytes: int = 0
) -> Callable[[], dict[str, Any]]:
    dataset = DATASETS.build(write_dataset(context, 1))
    cache_decoded_samples(dataset, cache_bytes)
    np.random.seed(0)  # the augmentations use NumPy's global generator
    return lambda: dataset[0]


def benchmark_loader(context: BenchmarkContext) -> Iterator[BenchmarkSection]:
    load, thread_count = build_sample_loader(context), cv2.getNumThreads()
    load_cached = build_sample_loader(context, DEFAULT_CACHE_MIB * 2**20)
    cv2.setNumThreads(1)
    try:
        height, width = load()["inputs"].shape[1:]
        load_cached()
        jobs = {
            "OpenCV's decode alone": lambda: cv2.imread(str(context.image_path)),
            "the pipeline": load,
            "the pipeline, cached": load_cached,
        }
        times = context.measure_seconds(jobs)
    finally:
        cv2.setNumThreads(thread_count)
    decode_seconds = next(iter(times.values()))
    yield BenchmarkSection(
        "loader",
        f"a {context.image_summary} and its mask to a {height}×{width} sample, on one core",
        [
            CaseResult(name, "uint8", {"seconds": seconds, "decodes": seconds / decode_seconds})
            for name, seconds in times.items()
        ],
    )


def benchmark_training(context: BenchmarkContext) -> Iterator[BenchmarkSection]:
    data = build_training_batch(context)
    names = [BASELINE_CASE, FINESEG_CASE, *([COMPILED_CASE] if context.options.compiled else [])]
    cudnn_benchmark = context.cfg.get("env_cfg", {}).get("cudnn_benchmark", False)
    with torch.backends.cudnn.flags(enabled=True, benchmark=cudnn_benchmark):
        baseline, *entries = run_benchmarks(
            context, {name: partial(_build_training_case, context, data, name) for name in names}
        )
    for entry in entries:
        if not (baseline.failure or entry.failure):
            entry.record_difference(
                abs(entry.measurements["loss"] / baseline.measurements["loss"] - 1), LOSS_TOLERANCE
            )
            entry.measurements["memory_share"] = (
                entry.measurements["peak_bytes"] / baseline.measurements["peak_bytes"]
            )
    height, width = data["inputs"][0].shape[1:]
    verb = "includes" if context.on_gpu else "excludes"
    caption = f"a step on a batch of {len(data['inputs'])} at {height}×{width}"
    caption += f"; memory {verb} the weights and the optimizer state"
    yield BenchmarkSection("training", caption, [baseline, *entries]).add_speedups()


def build_training_batch(context: BenchmarkContext) -> dict[str, list[Any]]:
    """Build a batch with the config's training pipeline, so that it has every required label."""
    packed_sample, options = build_sample_loader(context)(), context.options
    height, width = packed_sample["inputs"].shape[1:]
    scale = 1 if context.on_gpu else min(1, CPU_MAX_INPUT_SIZE / max(height, width))
    size = options.train_size or (round(height * scale), round(width * scale))
    sample = SegDataSample(metainfo={"img_shape": size, "ori_shape": size})
    for name, label in packed_sample["data_samples"].items():
        setattr(sample, name, PixelData(data=_resize_nearest(label.data, size)))
    config_batch_size = context.cfg.train_dataloader.get("batch_size")
    batch_size = options.train_batch or (config_batch_size if context.on_gpu else CPU_BATCH_SIZE)
    image = _resize_nearest(packed_sample["inputs"], size)
    return {
        # The images must differ, or a BatchNorm after global pooling gets zero variance.
        "inputs": [image // (1 + index % 2) for index in range(batch_size)],
        "data_samples": [copy.deepcopy(sample) for _ in range(batch_size)],
    }


def _resize_nearest(x: Tensor, size: Size) -> Tensor:
    return F.interpolate(x[None].float(), size, mode="nearest-exact")[0].to(x.dtype)


def build_training_model(context: BenchmarkContext, baseline: bool) -> Any:
    model = (
        to_published_model(context.model)
        if baseline
        else to_channels_last(copy.deepcopy(context.model))
    )
    preprocessor = context.cfg.model.get("data_preprocessor") or context.cfg.data_preprocessor
    preprocessor_cfg = {**preprocessor, "size": None, "size_divisor": 1}
    if not baseline and preprocessor_cfg["type"] == "SegDataPreProcessor":
        preprocessor_cfg["type"] = BatchPreProcessor
    model.data_preprocessor = MODELS.build(preprocessor_cfg)
    return model.to(context.device).train()


def _build_training_case(context: BenchmarkContext, data: Any, name: str) -> BenchmarkCase:
    reserved_before = _get_reserved_bytes(context)
    model = build_training_model(context, name == BASELINE_CASE)
    precision = "fp16" if context.on_gpu else "fp32"
    # With lr=0, the update does the same work and the weights stay the same in every step.
    wrapper_cfg = {
        "type": "AmpOptimWrapper" if context.on_gpu else "OptimWrapper",
        "optimizer": {**context.cfg.optim_wrapper.optimizer, "lr": 0.0},
    }
    if name != BASELINE_CASE:
        wrapper_cfg = tune_optim_wrapper(wrapper_cfg, context.on_gpu)
        compile_options: dict[str, Any] | None = {} if name == COMPILED_CASE else None
        cuda_graph = uses_cuda_graph(None, compile_options)
        model.loss_function = AcceleratedLoss(
            model, len(data["inputs"]), compile_options, cuda_graph
        )
        if isinstance(model.data_preprocessor, BatchPreProcessor):
            data = model.data_preprocessor.pack(data)  # normally done by the data loader
            data = data.pin_memory() if context.on_gpu else data
    optim_wrapper = build_optim_wrapper(model, wrapper_cfg)
    losses: list[Tensor] = []

    def run_step() -> None:
        try:
            losses[:] = [model.train_step(data, optim_wrapper)["loss"].detach()]
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise UserError(
                    "The training step ran out of memory. Lower --train-batch."
                ) from error
            raise

    def validate_case(entry: CaseResult) -> None:
        entry.measurements["loss"] = losses[0].item()
        # A CUDA graph's activations are reserved at all times, and are not part of a step's peak.
        held_bytes = _get_reserved_bytes(context) - reserved_before
        entry.measurements["peak_bytes"] = held_bytes + measure_peak_bytes(run_step, context.device)

    torch.manual_seed(0)  # for dropout
    return BenchmarkCase(precision, run_step, validate=validate_case)


def _get_reserved_bytes(context: BenchmarkContext) -> int:
    if not context.on_gpu:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(context.device)


def count_training_step(context: BenchmarkContext) -> BenchmarkSection:
    """Count a training step's operators on the CPU, with a GPU run's optimizer and logging."""
    cfg = Config(copy.deepcopy(context.cfg.to_dict()), filename=context.cfg.filename)
    remove_pretrained(cfg.model)
    convert_to_segmentor(cfg.model)
    set_crop_size(cfg, COUNTING_INPUT_SIZE)
    sizes = InputSizes((COUNTING_INPUT_SIZE, COUNTING_INPUT_SIZE), COUNTING_INPUT_SIZE)
    dataset = write_dataset(context, COUNTING_BATCH_SIZE * (COUNTED_ITER + 2))
    cfg.train_dataloader = {
        "dataset": {**dataset, "pipeline": resize_train_pipeline(dataset["pipeline"], sizes)},
        "batch_size": COUNTING_BATCH_SIZE,
        "sampler": {"type": "DefaultSampler"},
    }
    cfg.merge_from_dict(
        {
            "work_dir": str(context.temporary_directory / "counts"),
            "default_hooks.runtime_info": {"type": "LossLoggingHook", "deferred": True},
            "param_scheduler": None,  # it dispatches nothing, and may count this dataset's epochs
        }
    )
    cfg.update(device="cpu", log_level="ERROR", load_from=None, resume=False, auto_scale_lr=None)
    cfg.update(compile=None)
    runner, counter = FineRunner.from_cfg(disable_validation(cfg)), OperatorCounter()
    with suppress(_CountFinished), ExitStack() as stack:
        runner.register_hook(_StartCountHook(partial(stack.enter_context, counter)), "HIGHEST")
        runner.register_hook(_StopCountHook(), "LOWEST")
        runner.train()
    measurements: dict[str, float] = {
        "operators": counter.operators.total(),
        "host_synchronizations": counter.synchronizations.total(),
        "parameter_groups": len(runner.optim_wrapper.optimizer.param_groups),
    }
    caption = "one training step with its hooks, in fp32, without views and allocations"
    return BenchmarkSection("counts", caption, [CaseResult("ours, training", "", measurements)])


class _CountFinished(Exception):
    """Raised to end the run before it writes a checkpoint."""


class _StartCountHook(Hook):
    def __init__(self, start: Callable[[], object]) -> None:
        self.start = start

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if runner.iter == COUNTED_ITER:
            self.start()


class _StopCountHook(Hook):
    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if runner.iter == COUNTED_ITER:
            raise _CountFinished
