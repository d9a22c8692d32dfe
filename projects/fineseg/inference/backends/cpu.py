"""Preprocessing and postprocessing for the CPU runtimes."""

import threading
from typing import NamedTuple, Protocol

import numpy as np

from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.errors import UserError
from fineseg.inference.postprocess import Logits, Size, resize_bilinear


class UnsupportedModelError(UserError):
    """One backend cannot run this model, though another may."""


class ThreadConfig(NamedTuple):
    threads: int
    streams: int = 1  # concurrent images, among which `threads` are divided


class Runtime(Protocol):
    """Runs a network on a 1×H×W×3 uint8 array."""

    name: str
    precision: str
    streams: int

    def __call__(self, pixels: np.ndarray) -> Logits: ...


def prepare_input(rgb: np.ndarray, metadata: ModelMetadata, scale: float = 1) -> np.ndarray:
    height, width = rgb.shape[:2]
    size = metadata.preprocessing.get_input_size(height, width, scale)
    return resize_bilinear(rgb, size)[None]


class CpuBackend:
    def __init__(self, runtime: Runtime, metadata: ModelMetadata, is_scalable: bool) -> None:
        self.runtime, self.description, self.in_flight = runtime, metadata, runtime.streams
        self.precision, self.is_scalable = runtime.precision, is_scalable
        self.summary = f"{runtime.name} in {runtime.precision} on the CPU"
        self._stream_semaphore = threading.Semaphore(runtime.streams)  # also limits peak memory

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        return self.logits(rgb).to_prediction(rgb.shape[:2], self.description)

    def predict_with_confidence(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits, size = self.logits(rgb), rgb.shape[:2]
        class_indices = logits.to_prediction(size, self.description)
        return class_indices, logits.compute_confidence(size, self.description.align_corners)

    def compute_probabilities(self, rgb: np.ndarray, size: Size, scale: float = 1) -> np.ndarray:
        return self.logits(rgb, scale).to_probabilities(size, self.description.align_corners)

    def logits(self, rgb: np.ndarray, scale: float = 1) -> Logits:
        pixels = prepare_input(rgb, self.description, scale)
        with self._stream_semaphore:
            logits = self.runtime(pixels)
        return logits.require_finite()
