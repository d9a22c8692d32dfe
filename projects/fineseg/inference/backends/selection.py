"""Backend selection for a PyTorch network or an exported ONNX file."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fineseg.checkpoint.metadata import METADATA_KEY, ModelMetadata
from fineseg.errors import UserError
from fineseg.inference.backends import BACKEND_NAMES, FP32_BACKEND, Backend
from fineseg.inference.backends.cpu import CpuBackend, Runtime, ThreadConfig, UnsupportedModelError
from fineseg.inference.onnx import WRAPPER_NODE_PREFIX
from fineseg.inference.onnx.graph import (
    PROBE_SIZES,
    GraphCacheEntry,
    InferenceGraph,
    generate_probe_image,
)
from fineseg.inference.postprocess import Logits, NonFiniteOutputError
from fineseg.utils.concurrency import get_cpu_count
from fineseg.utils.devices import CPU, is_gpu, resolve_device

if TYPE_CHECKING:
    from onnx import ModelProto

    from fineseg.models.deploy import InferenceNetwork


# ONNX Runtime is the reference for every backend's parity check.
ONNX_BACKEND_PACKAGES = {
    "openvino": ("openvino", "onnxruntime", "onnx"),
    "onnxruntime": ("onnxruntime", "onnx"),
}
MAX_STREAMS = 8
MIN_IMAGES_PER_STREAM = 4  # with fewer, most cores would be idle during the last images
THREADS_PER_TILE = 8  # a native-resolution tile takes gigabytes, so few run concurrently


class BackendSelector:
    """Builds the backend for the options of `load`. `runtimes` lists ONNX backends by priority."""

    def __init__(
        self,
        engine: str = "auto",
        device: str | None = None,
        threads: int | None = None,
        concurrent_images: int = 1,
        tta: bool = False,
    ) -> None:
        if engine not in (*BACKEND_NAMES, FP32_BACKEND):
            raise UserError(f"Unknown engine {engine!r}. Choose from: {', '.join(BACKEND_NAMES)}.")
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise UserError(f"threads={threads!r} must be a positive integer.")
        self.backend_name, self.threads, self.concurrent_images = engine, threads, concurrent_images
        self.tta = tta
        self.device = resolve_device(device or (CPU if engine in ONNX_BACKEND_PACKAGES else None))
        if engine in ONNX_BACKEND_PACKAGES:
            if is_gpu(self.device):
                raise UserError(
                    f"--engine {engine} runs on the CPU. To use {device}, omit --engine."
                )
            if missing := _find_missing_packages(engine):
                raise UserError(f"Missing packages. Run `pip install {' '.join(missing)}`.")
        candidates = {"auto": ONNX_BACKEND_PACKAGES, FP32_BACKEND: ["onnxruntime"]}.get(
            engine, [engine]
        )
        installed = [
            name
            for name in candidates
            if name in ONNX_BACKEND_PACKAGES and not _find_missing_packages(name)
        ]
        self.runtimes = [] if is_gpu(self.device) else installed

    def build_from_graph(self, graph: InferenceGraph) -> Backend:
        thread_config, metadata = self.get_thread_config(graph.description), graph.description
        graph = replace(graph, is_multiscale=self.tta)
        if graph.traced_size:
            metadata = metadata.with_input_size(graph.traced_size)
        for name in self.runtimes:
            try:
                if (
                    name == "openvino"
                    and self.backend_name == "auto"
                    and not _benefits_from_openvino(graph)
                ):
                    continue
                with ThreadPoolExecutor(1) as executor:  # each step takes about 0.3 s
                    executor.submit(_warm_up_postprocessing, metadata)
                    runtime = _get_runtime_class(name)(graph, thread_config)
                    return CpuBackend(runtime, metadata, is_scalable=not graph.fixed_size)
            except (RuntimeError, ImportError) as error:
                cause = str(error).strip().rpartition("\n")[2]
                message = f"The {name} engine cannot run this model: {cause.rstrip('.')}."
            if name != self.runtimes[-1]:
                logging.getLogger(__name__).warning("%s Falling back to a slower engine.", message)
        raise UnsupportedModelError(message)

    def build_from_network(
        self,
        network: InferenceNetwork,
        store: Callable[[InferenceGraph], InferenceGraph] = lambda graph: graph,
    ) -> Backend:
        """Build a backend for `network`. `store` caches its ONNX graph, if one is exported."""
        import torch

        from fineseg.inference.backends.pytorch import CudaBackend, TorchRuntime, is_triton_enabled

        if self.threads:
            torch.set_num_threads(self.threads)
        metadata, compiled = network.description, self.backend_name == "compile"
        if self.runtimes:
            from fineseg.inference.onnx.tracing import build_verified_graph

            try:
                return self.build_from_graph(
                    store(build_verified_graph(network, self.get_thread_config(metadata)))
                )
            except UnsupportedModelError as error:
                if self.backend_name in ONNX_BACKEND_PACKAGES:
                    raise UserError(f"{error} Use --engine torch.") from error
                logging.getLogger(__name__).warning(
                    "%s Falling back to PyTorch, which is slower.", error
                )
        backend: Backend
        if is_gpu(self.device):
            backend = CudaBackend(network, self.device, compiled, is_triton_enabled(self.device))
        else:
            backend = CpuBackend(TorchRuntime(network, compiled), metadata, is_scalable=True)
        if compiled or (is_gpu(self.device) and metadata.fixed_size):
            # Warm up, so that the first prediction does not compile or capture.
            backend(generate_probe_image(PROBE_SIZES[0]))
        return backend

    def get_thread_config(self, metadata: ModelMetadata) -> ThreadConfig:
        """Divide the threads into streams, since concurrent images use the cores best."""
        threads = min(self.threads or get_cpu_count(), get_cpu_count())
        max_streams = (
            threads // THREADS_PER_TILE if metadata.preprocessing.size is None else threads
        )
        max_streams = max(
            1, min(max_streams, MAX_STREAMS, self.concurrent_images // MIN_IMAGES_PER_STREAM)
        )
        # Streams have equal thread counts, so choose the count that leaves the fewest idle.
        return ThreadConfig(
            threads, max(range(1, max_streams + 1), key=lambda n: (threads // n * n, n))
        )


def load_exported_model(path: Path, selector: BackendSelector) -> tuple[Backend, ModelMetadata]:
    """Load only the network of an exported file, since native pre- and postprocessing is faster."""
    cache = GraphCacheEntry(path, native_resolution=False)
    if graph := cache.open():
        with suppress(UnsupportedModelError):  # a corrupt cache entry is rebuilt
            return selector.build_from_graph(graph), graph.description

    model, metadata = _read_onnx_model(path)
    try:
        if any(node.name.startswith(WRAPPER_NODE_PREFIX) for node in model.graph.node):
            graph = cache.store(_extract_network_graph(model, metadata))
            return selector.build_from_graph(graph), metadata
        if selector.backend_name == "openvino":
            raise UserError(f"{path} has format 1, which requires ONNX Runtime. Export it again.")
        runtime = Format1Runtime(model, selector.get_thread_config(metadata).threads)
        preprocessing = replace(metadata.preprocessing, size=runtime.input_size, keep_ratio=False)
        backend = CpuBackend(
            runtime, replace(metadata, preprocessing=preprocessing), is_scalable=False
        )
        return backend, metadata
    except (UnsupportedModelError, RuntimeError) as error:
        raise UserError(f"Cannot run {path}. Export it again. {error}") from error


class Format1Runtime:
    """Runs a file of format 1, whose input resizing cannot be separated from its network."""

    name, precision, streams = "ONNX Runtime", "fp32", 1

    def __init__(self, model: ModelProto, threads: int) -> None:
        from fineseg.inference.backends.onnx_runtime import OnnxSession
        from fineseg.inference.onnx.passes import remove_unused_nodes

        resize_nodes = [node for node in model.graph.node if node.op_type == "Resize"]
        if not resize_nodes:
            raise RuntimeError("The graph has no Resize node.")
        del model.graph.output[:]
        model.graph.output.add().name = resize_nodes[-1].input[0]  # the logits
        remove_unused_nodes(model.graph)
        self.session = OnnxSession(model.SerializeToString(), threads)
        size = self.session.input.shape[1:3]
        self.input_size = size if isinstance(size[0], int) else None

    def __call__(self, pixels: np.ndarray) -> Logits:
        return Logits(self.session(pixels)[0][0])


def _benefits_from_openvino(graph: InferenceGraph) -> bool:
    """OpenVINO recompiles per input size, so it needs a fixed size or a precision below fp32."""
    from fineseg.inference.backends.open_vino import get_candidate_precisions

    return bool(graph.fixed_size) or graph.int8 or "bf16" in get_candidate_precisions(graph)


def _warm_up_postprocessing(metadata: ModelMetadata) -> None:
    """Load Numba and the argmax kernel, which would otherwise delay the first prediction."""
    logits = Logits(np.zeros((len(metadata.classes), 2, 2), np.float32))
    logits.to_prediction((3, 3), metadata)


def _find_missing_packages(engine: str) -> list[str]:
    return [package for package in ONNX_BACKEND_PACKAGES[engine] if not find_spec(package)]


def _get_runtime_class(name: str) -> Callable[[InferenceGraph, ThreadConfig], Runtime]:
    if name == "openvino":
        from fineseg.inference.backends.open_vino import OpenVinoRuntime

        return OpenVinoRuntime
    from fineseg.inference.backends.onnx_runtime import OnnxRuntime

    return OnnxRuntime


def _read_onnx_model(path: Path) -> tuple[ModelProto, ModelMetadata]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError as error:
        raise UserError(f"{path} is not a valid ONNX model. Export it again.") from error
    metadata_json = {entry.key: entry.value for entry in model.metadata_props}.get(METADATA_KEY)
    if metadata_json is None or any(tensor.external_data for tensor in model.graph.initializer):
        raise UserError(f"{path} was not written by `fineseg export`. Export the weights.")
    # ReLU in the ONNX runtimes maps NaN to 0, so check the weights instead of the output.
    if not all(
        np.isfinite(onnx.numpy_helper.to_array(tensor)).all() for tensor in model.graph.initializer
    ):
        raise NonFiniteOutputError
    return model, ModelMetadata.from_json(metadata_json, path)


def _extract_network_graph(model: ModelProto, metadata: ModelMetadata) -> InferenceGraph:
    from fineseg.inference.onnx.passes import build_inference_graph, set_repeated_field

    graph = model.graph
    set_repeated_field(
        graph.node, [node for node in graph.node if not node.name.startswith(WRAPPER_NODE_PREFIX)]
    )
    _, height, width, _ = (
        dimension.dim_value for dimension in graph.input[0].type.tensor_type.shape.dim
    )
    traced_size = metadata.preprocessing.get_input_size(height, width) if height else None
    return build_inference_graph(model, metadata, traced_size)
