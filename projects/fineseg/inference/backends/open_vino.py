"""The OpenVINO backend, in bfloat16 if the CPU supports it and the parity check passes."""

import hashlib
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from fineseg.inference.backends.cpu import ThreadConfig
from fineseg.inference.onnx.graph import (
    InferenceGraph,
    parse_graph_outputs,
    translate_runtime_errors,
    write_cache_file,
)
from fineseg.inference.postprocess import Logits

MIN_BFLOAT16_GRAPH_BYTES = 2**20  # a smaller model gains little from bfloat16
PRECISION_NAMES = {"bf16": "bfloat16", "f32": "fp32"}


def import_openvino() -> Any:
    """Import OpenVINO without `openvino_telemetry`, which it then replaces with a no-op stub.

    Older versions of that package ignore the opt-out environment variable.
    """
    modules: dict[str, Any] = sys.modules
    is_blocked = modules.setdefault("openvino_telemetry", None) is None
    try:
        return import_module("openvino")
    finally:
        if is_blocked:
            modules.pop("openvino_telemetry", None)


@cache
def get_shared_core() -> Any:
    """Return the process-wide `openvino.Core`.

    Each Core installs an alternate signal stack, and restores the previous one on destruction. With
    two, the second may restore a freed stack, and the next signal then crashes the process.
    """
    return import_openvino().Core()


def get_candidate_precisions(graph: InferenceGraph) -> list[str]:
    """Return the precisions to try for `graph` on this CPU, lowest first."""
    has_bfloat16 = "BF16" in get_shared_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    content = graph.content
    size = content.stat().st_size if isinstance(content, Path) else len(content)
    return ["bf16", "f32"] if has_bfloat16 and size > MIN_BFLOAT16_GRAPH_BYTES else ["f32"]


class OpenVinoRuntime:
    name = "OpenVINO"

    def __init__(self, graph: InferenceGraph, thread_config: ThreadConfig) -> None:
        self.graph, self.thread_config, self.streams = graph, thread_config, thread_config.streams
        self.openvino = import_openvino()
        self.core = get_shared_core()
        with translate_runtime_errors():
            compiled, precision = self._load_compiled_model() or self._compile_model()
        self.precision = "INT8" if graph.int8 else PRECISION_NAMES[precision]
        self.requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(self.streams):
            self.requests.put(compiled.create_infer_request())

    def __call__(self, pixels: np.ndarray) -> Logits:
        request = self.requests.get()
        try:
            with translate_runtime_errors():
                return parse_graph_outputs(request.infer([pixels]).to_tuple(), pixels)
        finally:
            self.requests.put(request)

    def _load_compiled_model(self) -> tuple[Any, str] | None:
        for precision in get_candidate_precisions(self.graph):
            if (path := self._get_cache_path(precision)) and path.is_file():
                with suppress(RuntimeError):  # a corrupt file is recompiled
                    blob = self.openvino.tensor_from_file(str(path))
                    config = self._build_config(precision)
                    return self.core.import_model(blob, "CPU", config), precision
        return None

    def _compile_model(self) -> tuple[Any, str]:
        """Compile in the lowest precision that passes the parity check against ONNX Runtime."""
        # Imported here, since a cached model does not need ONNX Runtime.
        from fineseg.inference.backends.onnx_runtime import ParityChecker

        model = self.core.read_model(_optimize_for_openvino(self.graph.content))
        if size := self.graph.fixed_size:
            model.reshape([1, *size, 3])
        checker = ParityChecker(self.graph, size, self.thread_config.threads)
        for precision in get_candidate_precisions(self.graph):
            compiled = self.core.compile_model(model, "CPU", self._build_config(precision))
            run = compiled.create_infer_request().infer  # a temporary request, to free its memory
            if checker.check_parity(run, "INT8" if self.graph.int8 else PRECISION_NAMES[precision]):
                if path := self._get_cache_path(precision):
                    write_cache_file(path, compiled.export_model().getvalue())
                return compiled, precision
        raise RuntimeError("its output differs from ONNX Runtime's")

    def _build_config(self, precision: str) -> dict[str, Any]:
        return {
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": self.thread_config.threads,
            "NUM_STREAMS": self.thread_config.streams,
            "ENABLE_CPU_PINNING": False,  # concurrent processes would pin the same cores
        }

    def _get_cache_path(self, precision: str) -> Path | None:
        """Return the compiled model's cache path, which is specific to the version and the CPU."""
        if not isinstance(self.graph.content, Path):
            return None
        processor = self.core.get_property("CPU", "FULL_DEVICE_NAME")
        capabilities = self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        variant = self.openvino.__version__, processor, capabilities, bool(self.graph.fixed_size)
        key = hashlib.sha256(repr(variant).encode())
        return self.graph.content.with_name(f"{key.hexdigest()[:16]}.{precision}")


def _optimize_for_openvino(content: Path | bytes) -> bytes:
    import onnx

    from fineseg.inference.onnx.passes import (
        convert_to_channels_first,
        split_single_channel_resizes,
    )

    model = onnx.load_from_string(content.read_bytes() if isinstance(content, Path) else content)
    convert_to_channels_first(model)
    split_single_channel_resizes(model.graph)
    return model.SerializeToString()
