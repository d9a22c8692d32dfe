"""Inference backends. Those that run an ONNX graph do not import torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np

BACKEND_NAMES = ("auto", "openvino", "onnxruntime", "torch", "compile")
FP32_BACKEND = "exact"  # as "auto", but never below fp32 on a CPU


class Backend(Protocol):
    """Maps an H×W×3 RGB array to an H×W prediction. Thread-safe."""

    summary: str  # such as "OpenVINO in bfloat16 on the CPU"
    precision: str  # "fp32", "bfloat16", "fp16" or "INT8"
    in_flight: int  # the number of concurrent calls that saturates the device
    is_scalable: bool  # whether `compute_probabilities` accepts a `scale` other than 1

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        """Return probabilities from 0 to 255 for a binary model, and otherwise class indices."""

    def predict_with_confidence(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return class indices, and the probability of each pixel's class from 0 to 255."""

    def compute_probabilities(
        self, rgb: np.ndarray, size: Sequence[int], scale: float = 1
    ) -> np.ndarray:
        """Run at `scale` times the input size, and return C×H×W float32 at `size`.

        C is 1 for a binary model.
        """


@runtime_checkable
class BatchBackend(Protocol):
    """A backend that is faster on batches of `batch_size` images of one input size."""

    batch_size: int

    def predict_batch(
        self, images: Sequence[np.ndarray], with_confidence: bool
    ) -> list[list[np.ndarray]]:
        """Return `[prediction]` for each image, or `[prediction, confidence]` if requested."""
