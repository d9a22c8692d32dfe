"""The ONNX Runtime backend, and parity checks of other runtimes against it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from fineseg.inference.backends.cpu import ThreadConfig
from fineseg.inference.onnx.graph import (
    FP32_TOLERANCE,
    InferenceGraph,
    compute_relative_error,
    generate_probe_image,
    parse_graph_outputs,
    translate_runtime_errors,
)
from fineseg.inference.postprocess import Logits, Size

# Runtimes round INT8 differently, so the INT8 tolerance only detects an incorrect graph.
MAX_RELATIVE_ERROR = {"fp32": FP32_TOLERANCE, "bfloat16": 0.02, "INT8": 0.1}
NOISE_MARGIN = 2


class OnnxSession:
    """An ONNX Runtime session for a model with one input."""

    def __init__(self, content: Path | bytes, threads: int) -> None:
        onnxruntime.disable_telemetry_events()  # Windows ignores ORT_DISABLE_TELEMETRY
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # fatal only, since errors are also raised
        # With memory patterns, each repeated input size allocates an additional buffer.
        options.enable_mem_pattern = False
        # Stop spinning between runs, which frees the cores for decoding and encoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with translate_runtime_errors():
            self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self.input = self.session.get_inputs()[0]

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        with translate_runtime_errors():
            return self.session.run(None, {self.input.name: pixels})


class OnnxRuntime:
    name = "ONNX Runtime"

    def __init__(self, graph: InferenceGraph, thread_config: ThreadConfig) -> None:
        self.precision, self.streams = "INT8" if graph.int8 else "fp32", thread_config.streams
        # Each calling thread also computes, and all streams share the remaining threads.
        self.session = OnnxSession(graph.content, thread_config.threads - thread_config.streams + 1)

    def __call__(self, pixels: np.ndarray) -> Logits:
        return parse_graph_outputs(self.session(pixels), pixels)


class ParityChecker:
    """Compares a runtime with ONNX Runtime on probe images of `size`, or of the graph's sizes."""

    def __init__(self, graph: InferenceGraph, size: Size | None, threads: int) -> None:
        self.session = OnnxSession(graph.content, threads)
        probes = [generate_probe_image(size)[None]] if size else graph.generate_probe_inputs()
        self.cases = [(pixels, self.session(pixels)[0]) for pixels in probes]

    def check_parity(self, run: Callable[[np.ndarray], Any], precision: str) -> bool:
        """Return True if the logits from `run` are within the tolerance for `precision`.

        Below fp32, the error may also reach `NOISE_MARGIN` times the effect of input noise.
        """
        for pixels, expected in self.cases:
            error = compute_relative_error(run(pixels)[0], expected)
            if error > MAX_RELATIVE_ERROR[precision] and (
                precision == "fp32"
                or error > NOISE_MARGIN * self._measure_noise_error(pixels, expected)
            ):
                return False
        return True

    def _measure_noise_error(self, pixels: np.ndarray, expected: np.ndarray) -> float:
        """Return the relative error of the logits when each input value changes by up to 1."""
        noisy = pixels + np.random.default_rng(0).integers(-1, 2, pixels.shape)
        return compute_relative_error(
            self.session(noisy.clip(0, 255).astype(np.uint8))[0], expected
        )
