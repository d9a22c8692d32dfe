"""Postprocessing in NumPy: from logits to probabilities and prediction maps.

`models/postprocess.py` does the same in torch, and `inference/onnx/wrapping.py` in ONNX.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.errors import UserError
from fineseg.ops.masks import threshold_probability

Size = Sequence[int]


class NonFiniteOutputError(UserError):
    def __init__(self) -> None:
        super().__init__(
            "The network's output is not finite, so the weights are corrupt or their training "
            "diverged. Use an earlier checkpoint, or train again with a lower learning rate."
        )


class Logits(NamedTuple):
    """Low-resolution logits, and the resize and crop steps that are deferred to postprocessing.

    The model's full logits are `values` resized to each of `resize_sizes`, and cropped to `crop`.
    """

    values: np.ndarray  # C×h×w
    resize_sizes: Sequence[Size] = ()
    crop: Size | None = None

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray) -> Logits:
        """Invert `to_probabilities`. The result is finite."""
        if len(probabilities) > 1:
            return cls(np.log(probabilities.clip(min=1e-30)))
        epsilon = float(np.finfo(np.float32).eps)
        probabilities = probabilities.clip(epsilon, 1 - epsilon)
        return cls(np.log(probabilities / (1 - probabilities)))

    def require_finite(self) -> Logits:
        if not np.isfinite(self.values).all():
            raise NonFiniteOutputError
        return self

    def to_prediction(self, size: Size, metadata: ModelMetadata) -> np.ndarray:
        align_corners = metadata.align_corners
        if metadata.is_binary:
            # 255·sigmoid(x) = 127.5·tanh(x / 2) + 127.5, which takes two passes at `size`.
            half_logits = self._resize_channel(self.values[0] / 2, size, align_corners)
            return cv2.convertScaleAbs(
                np.tanh(half_logits, out=half_logits), alpha=127.5, beta=127.5
            )
        from fineseg.ops.argmax import resize_and_argmax  # Numba is slow to import

        return resize_and_argmax(self.values, size, align_corners, self.resize_sizes, self.crop)

    def to_probabilities(self, size: Size, align_corners: bool) -> np.ndarray:
        """Resize to C×H×W float32, and apply a sigmoid if C is 1 and otherwise a softmax."""
        values = np.empty((len(self.values), *size), np.float32)
        for index, channel in enumerate(self.values):
            values[index] = self._resize_channel(channel, size, align_corners)
        if len(values) == 1:
            return np.tanh(values / 2) / 2 + 0.5
        values -= values.max(0)
        np.exp(values, out=values)
        return np.divide(values, values.sum(0), out=values)

    def compute_confidence(self, size: Size, align_corners: bool) -> np.ndarray:
        """Return the maximum softmax from 0 to 255, computed before resizing to `size`."""
        max_probability = 255 / np.exp(self.values - self.values.max(0)).sum(0)
        return cv2.convertScaleAbs(self._resize_channel(max_probability, size, align_corners))

    def to_full_resolution(self, align_corners: bool) -> np.ndarray:
        """Return the logits at the resolution that the PyTorch model outputs."""
        return np.stack(
            [self._apply_deferred_steps(channel, align_corners) for channel in self.values]
        )

    def _resize_channel(self, channel: np.ndarray, size: Size, align_corners: bool) -> np.ndarray:
        channel = self._apply_deferred_steps(channel, align_corners)
        return resize_bilinear(channel, size, align_corners)

    def _apply_deferred_steps(self, channel: np.ndarray, align_corners: bool) -> np.ndarray:
        """Apply `resize_sizes` and `crop` to one h×w channel."""
        for size in self.resize_sizes:
            channel = resize_bilinear(channel, size, align_corners)
        return channel if self.crop is None else channel[: self.crop[0], : self.crop[1]]


def to_class_indices(prediction: np.ndarray, metadata: ModelMetadata) -> np.ndarray:
    """Convert a backend's prediction to class indices. The foreground of a binary model is 1."""
    if metadata.is_binary:
        return threshold_probability(prediction, metadata.threshold).view(np.uint8)
    return prediction


def resize_bilinear(image: np.ndarray, size: Size, align_corners: bool = False) -> np.ndarray:
    """Resize bilinearly without antialiasing, as in training."""
    height, width = size
    if image.shape[:2] == (height, width):
        return np.ascontiguousarray(image)
    if not align_corners:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    step_y, step_x = (np.array(image.shape[:2]) - 1) / np.maximum(np.array(size) - 1, 1)
    return cv2.warpAffine(
        image,
        np.array([[step_x, 0, 0], [0, step_y, 0]]),
        (width, height),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
