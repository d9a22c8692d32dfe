"""Inference benchmarks: the network alone, and from file to file."""

import shutil
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fineseg.benchmark.context import (
    BenchmarkContext,
    compute_changed_pixel_fraction,
    postprocess_baseline_logits,
    to_published_model,
)
from fineseg.benchmark.results import (
    FINESEG_CASE,
    ONNX_RUNTIME_CASE,
    BenchmarkCase,
    BenchmarkSection,
    CaseResult,
    run_benchmarks,
)
from fineseg.benchmark.training import count_training_step
from fineseg.errors import UserError
from fineseg.inference.backends import Backend
from fineseg.inference.backends.cpu import CpuBackend, prepare_input
from fineseg.inference.backends.open_vino import PRECISION_NAMES, get_shared_core
from fineseg.inference.backends.pytorch import (
    CudaBackend,
    CudaGraphCache,
    can_use_triton,
    compile_frozen,
    convert_to_fp16,
    requires_host_sync,
)
from fineseg.inference.backends.selection import MIN_IMAGES_PER_STREAM, BackendSelector
from fineseg.inference.batch import PredictionJob, get_worker_count, plan_outputs
from fineseg.inference.onnx import INPUT_NAME
from fineseg.inference.onnx.graph import InferenceGraph, compute_relative_error
from fineseg.inference.postprocess import to_class_indices
from fineseg.inference.predictor import Predictor
from fineseg.inference.writers import PredictFilesResult, build_output_specs
from fineseg.io.output_writer import OutputWriter
from fineseg.models.deploy import InferenceNetwork, to_channels_last
from fineseg.models.postprocess import postprocess_logits
from fineseg.utils.concurrency import get_cpu_count
from fineseg.utils.profiling import Job, count_multiply_adds

# A precision, and a function from N×H×W×3 floats to logits.
BaselineRuntime = tuple[str, Callable[[np.ndarray], np.ndarray]]
OPENVINO_CASE = "published, OpenVINO"

BASELINE_MASK_FILE = "plain.png"
GPU_IMAGE_COUNT = 64
MAX_CHANGED_PIXEL_FRACTION = 0.01  # for a trained model; rounding alone changes fewer pixels


def get_baseline_factories(context: BenchmarkContext) -> dict[str, Callable[[], BaselineRuntime]]:
    if context.on_gpu or not (find_spec("onnx") and find_spec("onnxruntime")):
        return {}

    @cache
    def export_graph() -> bytes:
        from fineseg.inference.onnx.tracing import export_network, export_with_torchscript

        return export_network(
            context.build_baseline_network(), export_with_torchscript, context.size
        ).SerializeToString()

    factories = {ONNX_RUNTIME_CASE: lambda: _build_onnxruntime_baseline(export_graph())}
    if find_spec("openvino"):
        factories[OPENVINO_CASE] = lambda: _build_openvino_baseline(export_graph())
    return factories


def _build_onnxruntime_baseline(graph: bytes) -> BaselineRuntime:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()  # its default ignores a scheduler's limit
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return "fp32", lambda images: session.run(None, {INPUT_NAME: images})[0]


def _build_openvino_baseline(graph: bytes) -> BaselineRuntime:
    core = get_shared_core()
    compiled = core.compile_model(core.read_model(graph), "CPU")
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return PRECISION_NAMES.get(precision, "fp16"), lambda images: compiled([images])[0]


def get_backend_factories(
    context: BenchmarkContext, image_count: int = 1
) -> dict[str, Callable[[], Backend]]:
    """Return a factory of each fineseg backend, by case name. The first is `predict`'s default."""

    def build_backend(name: str = "auto", int8: bool = False) -> Backend:
        selector = BackendSelector(name, context.device, None, image_count)
        if int8:
            return selector.build_from_graph(_build_int8_graph(context))
        return selector.build_from_network(context.build_fused_network())

    def build_cuda_backend(triton: bool = False) -> Backend:
        network = context.build_fused_network()
        return CudaBackend(network, context.device, compiled=False, triton=triton)

    factories: dict[str, Callable[[], Backend]] = {}
    factories[FINESEG_CASE] = build_cuda_backend if context.on_gpu else build_backend
    if context.on_gpu and context.has_triton and can_use_triton(context.device):
        factories[f"{FINESEG_CASE}, Triton"] = partial(build_cuda_backend, triton=True)
    if context.options.compiled:
        factories[f"{FINESEG_CASE}, compiled"] = partial(build_backend, "compile")
    if context.options.int8 and not context.on_gpu:
        factories[f"{FINESEG_CASE}, INT8"] = partial(build_backend, int8=True)
    return factories


def _build_int8_graph(context: BenchmarkContext) -> InferenceGraph:
    """Quantize every layer, as `export` first tries. For timing only: calibrated on one image."""
    from fineseg.inference.onnx.passes import build_inference_graph
    from fineseg.inference.onnx.quantization import Quantizer
    from fineseg.inference.onnx.tracing import export_network, export_with_torchscript

    model = export_network(context.build_fused_network(), export_with_torchscript, context.size)
    quantizer = Quantizer(model, [context.build_input_batch(1).numpy()])
    return build_inference_graph(quantizer(quantizer.layers), context.metadata, context.size)


class InferenceCase(NamedTuple):
    precision: str
    job: Job
    get_outputs: Callable[[], Any]  # (logits, predictions or None)


def count_operations(context: BenchmarkContext) -> Iterator[BenchmarkSection]:
    pixels, fused_network = context.build_input_batch(1), context.build_fused_network()
    entries = [
        CaseResult(name, "", {"multiply_adds": count_multiply_adds(partial(network, pixels))})
        for name, network in (("plain", context.build_baseline_network()), ("ours", fused_network))
    ]
    if context.has_triton and not requires_host_sync(fused_network, pixels):
        from fineseg.ops.kernels.fusion import count_traffic, fuse_graph, trace_function

        traced = trace_function(fused_network, pixels)
        entries[1].measurements |= count_traffic(traced).to_json()
        entries.append(CaseResult("ours, Triton", "", count_traffic(fuse_graph(traced)).to_json()))
    height, width = context.size
    caption = f"one {height}×{width} image to logits, counted from shapes as for a GPU in fp16"
    yield BenchmarkSection("counts", caption, entries)
    if (context.cfg.get("train_dataloader") or {}).get("dataset", {}).get("pipeline"):
        yield count_training_step(context)


def benchmark_network(context: BenchmarkContext) -> Iterator[BenchmarkSection]:
    height, width = context.size
    for batch_size in context.options.batches or ((1, 8) if context.on_gpu else (1,)):
        pixels = context.build_input_batch(batch_size).to(context.device)
        caption = (
            f"a batch of {batch_size} at {height}×{width}, from uint8 to predictions on the device"
        )
        if not context.on_gpu:
            caption += "; ONNX Runtime and OpenVINO stop at the logits"
        yield BenchmarkSection("network", caption, _benchmark_batch(context, pixels)).add_speedups()


@torch.no_grad()
def _benchmark_batch(context: BenchmarkContext, pixels: Tensor) -> list[CaseResult]:
    factories: dict[str, Callable[[], InferenceCase]] = {
        "plain": partial(_build_eager_case, context, pixels)
    }
    if context.options.compiled:
        factories["published, compiled"] = partial(_build_compiled_case, context, pixels)
    factories |= {
        name: partial(_build_runtime_case, factory, pixels)
        for name, factory in get_baseline_factories(context).items()
    }
    factories |= {
        name: partial(_build_backend_case, factory, pixels)
        for name, factory in get_backend_factories(context).items()
    }
    expected: list[np.ndarray] = []  # the baseline's logits and predictions

    def build_case(factory: Callable[[], InferenceCase]) -> BenchmarkCase:
        precision, job, get_outputs = factory()

        def validate_case(entry: CaseResult) -> None:
            logits, predictions = get_outputs()
            if entry.name == "plain":
                expected.extend([logits, predictions])
            elif expected:
                entry.record_difference(compute_relative_error(logits, expected[0]))
                # With random weights, logits are nearly tied and rounding changes the classes.
                if context.options.weights and predictions is not None:
                    fraction = compute_changed_pixel_fraction(
                        predictions, expected[1], context.metadata
                    )
                    entry.measurements["changed_pixels"] = fraction

        return BenchmarkCase(precision, job, validate=validate_case)

    return run_benchmarks(
        context, {name: partial(build_case, factory) for name, factory in factories.items()}
    )


def _build_tensor_case(precision: str, run: Callable[[], tuple[Tensor, Tensor]]) -> InferenceCase:
    return InferenceCase(precision, run, lambda: tuple(tensor.cpu().numpy() for tensor in run()))


def _add_postprocessing(network: InferenceNetwork) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    def run(pixels: Tensor) -> tuple[Tensor, Tensor]:
        logits = network(pixels)
        return logits, postprocess_baseline_logits(logits, pixels.shape[1:3], network.description)

    return run


def _build_eager_case(context: BenchmarkContext, pixels: Tensor) -> InferenceCase:
    network = context.build_baseline_network().to(context.device)
    return _build_tensor_case("fp32", partial(_add_postprocessing(network), pixels))


def _build_compiled_case(context: BenchmarkContext, pixels: Tensor) -> InferenceCase:
    """Build the published network with frozen `torch.compile`, and a CUDA graph on a GPU."""
    network = InferenceNetwork(
        to_channels_last(to_published_model(context.model)), context.metadata
    )
    if context.on_gpu:
        network = convert_to_fp16(network, torch.device(context.device))
    run = compile_frozen(_add_postprocessing(network), dynamic=False)
    if context.on_gpu:
        return _build_tensor_case("fp16", partial(CudaGraphCache(network, compiled=run), pixels))
    return _build_tensor_case("fp32", partial(run, pixels))


def _build_runtime_case(factory: Callable[[], BaselineRuntime], pixels: Tensor) -> InferenceCase:
    (precision, network), images = factory(), pixels.float().numpy()

    def run_network() -> list[np.ndarray]:
        return [network(image[None]) for image in images]

    return InferenceCase(precision, run_network, lambda: (np.concatenate(run_network()), None))


def _build_backend_case(factory: Callable[[], Backend], pixels: Tensor) -> InferenceCase:
    backend = factory()
    if isinstance(backend, CudaBackend):

        def run_on_gpu() -> tuple[Tensor, Tensor]:
            logits = backend.logits(pixels)
            return logits, postprocess_logits(
                logits, pixels.shape[1:3], backend.description, backend.triton
            )

        return _build_tensor_case("fp16", run_on_gpu)

    assert isinstance(backend, CpuBackend)
    images, align_corners = pixels.numpy(), backend.description.align_corners

    def run_on_cpu() -> np.ndarray:
        return np.stack([backend(image) for image in images])

    def get_outputs() -> tuple[np.ndarray, np.ndarray]:
        logits = [backend.logits(image).to_full_resolution(align_corners) for image in images]
        return np.stack(logits), run_on_cpu()

    return InferenceCase(backend.precision, run_on_cpu, get_outputs)


def benchmark_files(context: BenchmarkContext) -> Iterator[BenchmarkSection]:
    default_count = GPU_IMAGE_COUNT if context.on_gpu else MIN_IMAGES_PER_STREAM * get_cpu_count()
    image_count = context.options.image_count or default_count
    paths = [
        context.temporary_directory / f"{index}{context.image_path.suffix}"
        for index in range(image_count)
    ]
    for path in paths:
        shutil.copyfile(context.image_path, path)
    factories = {"plain": partial(_build_serial_loop_case, context)}
    factories |= {
        name: partial(_build_network_only_case, context, factory)
        for name, factory in get_baseline_factories(context).items()
    }
    for name, backend_factory in get_backend_factories(context, image_count).items():
        cached_factory = cache(backend_factory)
        for kind in ("mask", "cutout" if context.metadata.is_binary else "overlay"):
            factories[f"{name}, {kind}"] = partial(
                _build_predict_files_case, context, cached_factory, paths, kind
            )
    height, width = context.size
    caption = (
        f"a {context.image_summary} to a PNG, at input size {height}×{width}; plain is a serial "
        f"loop that saves masks, and ours is the mean of {image_count} images"
    )
    if not context.on_gpu:
        caption += "; ONNX Runtime and OpenVINO run only the network, without file I/O"
    yield BenchmarkSection("files", caption, run_benchmarks(context, factories)).add_speedups()


def _build_serial_loop_case(context: BenchmarkContext) -> BenchmarkCase:
    network, metadata = context.build_baseline_network().to(context.device), context.metadata

    @torch.no_grad()
    def predict_image() -> None:
        rgb = cv2.cvtColor(cv2.imread(str(context.image_path)), cv2.COLOR_BGR2RGB)
        logits = network(torch.from_numpy(prepare_input(rgb, metadata)).to(context.device))
        prediction = postprocess_baseline_logits(logits, rgb.shape[:2], metadata)[0].cpu().numpy()
        mask = to_class_indices(prediction, metadata) * (255 if metadata.is_binary else 1)
        cv2.imwrite(str(context.temporary_directory / BASELINE_MASK_FILE), mask)

    return BenchmarkCase("fp32", predict_image)


def _build_network_only_case(
    context: BenchmarkContext, factory: Callable[[], BaselineRuntime]
) -> BenchmarkCase:
    precision, network = factory()
    return BenchmarkCase(precision, partial(network, context.build_input_batch(1).float().numpy()))


def _build_predict_files_case(
    context: BenchmarkContext, backend_factory: Callable[[], Backend], paths: list[Path], kind: str
) -> BenchmarkCase:
    """Build a case that does the work of `predict_files`, apart from loading the model."""
    predictor = Predictor(backend_factory(), context.metadata)
    output_directory = context.temporary_directory / kind
    baseline_path = context.temporary_directory / BASELINE_MASK_FILE
    names = {path: Path(path.name) for path in paths}

    def predict_images() -> None:
        result, writer = PredictFilesResult(), OutputWriter(overwrite=True, inputs=paths)
        specs = build_output_specs([kind], output_directory)
        plan = plan_outputs(names, specs, writer, result.problems)
        worker_count = get_worker_count(predictor, None)
        PredictionJob(predictor, (), writer, worker_count, result).run(plan, names)
        if result.problems:
            raise UserError(result.problems[0])

    def validate_case(entry: CaseResult) -> None:
        # With random weights, logits are nearly tied and any rounding changes the masks.
        is_comparable = context.options.weights or entry.precision == "fp32"
        if kind == "mask" and is_comparable and baseline_path.exists():
            with Image.open(output_directory / "0.png") as mask, Image.open(baseline_path) as plain:
                fraction = float(np.mean(np.array(mask) != np.array(plain)))
            entry.measurements["changed_pixels"] = fraction
            entry.matches_baseline = (
                fraction <= MAX_CHANGED_PIXEL_FRACTION or entry.precision == "INT8"
            )

    return BenchmarkCase(predictor.engine.precision, predict_images, len(paths), validate_case)
