"""The model, inputs and settings that a benchmark measures."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import Config
from torch import Tensor, nn

from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import build_model, read_checkpoint
from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.inference.backends.pytorch import TRITON_ENV_VAR
from fineseg.inference.postprocess import resize_bilinear, to_class_indices
from fineseg.io.image import read_image
from fineseg.models.backbones import EXAMPLE_INPUT_SIZE
from fineseg.models.deploy import InferenceNetwork, convert_modules, fuse_segmentor
from fineseg.models.layers import resize
from fineseg.ops.masks import get_index_dtype
from fineseg.utils.devices import is_gpu, resolve_device
from fineseg.utils.profiling import Job, measure_interleaved_medians
from fineseg.utils.serialization import stored_field

DEFAULT_IMAGE_SIZE = (1224, 1632)  # 2 megapixels
JPEG_QUALITY = 90

Size = tuple[int, int]


def generate_image(size: tuple[int, int]) -> np.ndarray:
    """Return multi-scale noise that compresses like a natural image: about 2 bits per pixel."""
    rng = np.random.default_rng(0)
    image = np.full((1, 1, 3), 128, np.float32)
    for octave in range(9, -1, -1):
        height, width = (max(1, length >> octave) for length in size)
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)
        channels = 3 if octave > 2 else 1  # fine detail has little color
        image += rng.standard_normal((height, width, channels), np.float32) * (4 + 2.5 * octave)
    return image.clip(0, 255).astype(np.uint8)


def write_synthetic_image(path: Path, size: tuple[int, int]) -> None:
    cv2.imwrite(str(path), generate_image(size), [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])


def write_synthetic_mask(
    path: Path, size: tuple[int, ...], background: int, foreground: int
) -> None:
    """Write a mask of an ellipse with thin radial lines."""
    height, width = size
    mask, center = np.full(size, background, np.uint8), (width // 2, height // 2)
    cv2.ellipse(mask, center, (width // 5, height // 4), 20, 0, 360, foreground, cv2.FILLED)
    for end in np.random.default_rng(0).integers(0, (width, height), (60, 2)):
        cv2.line(mask, center, end.tolist(), foreground, max(1, width // 500))
    cv2.imwrite(str(path), mask)


def to_published_model(model: nn.Module) -> Any:
    """Return a copy of `model` in which each module with `as_published()` has its paper's form."""
    return convert_modules(copy.deepcopy(model), "as_published").train(model.training)


class BaselineNetwork(InferenceNetwork):
    """An `InferenceNetwork` with NCHW-contiguous input."""

    def normalize(self, pixels: Tensor) -> Tensor:
        return super().normalize(pixels).contiguous()


def postprocess_baseline_logits(
    logits: Tensor, size: Sequence[int], metadata: ModelMetadata
) -> Tensor:
    """Convert `logits` to a prediction of `size`, independently of `models.postprocess`."""
    logits = resize(logits, size, metadata.align_corners)
    if metadata.is_binary:
        return (logits[:, 0].sigmoid() * 255).round_().byte()
    return logits.argmax(1).to(getattr(torch, get_index_dtype(logits.shape[1])))


def compute_changed_pixel_fraction(
    predictions: np.ndarray, expected: np.ndarray, metadata: ModelMetadata
) -> float:
    """Return the fraction of pixels whose class differs between `predictions` and `expected`."""
    return float(
        np.mean(to_class_indices(predictions, metadata) != to_class_indices(expected, metadata))
    )


@dataclass(frozen=True)
class BenchmarkOptions:
    """The options of a benchmark run. None means the config's value, reduced on a CPU for speed.

    The stored keys are the argparse destinations of `fineseg benchmark`.
    """

    device: str | None = stored_field("device", default=None)
    weights: Path | None = stored_field("weights", default=None)
    image_path: Path | None = stored_field("photo", default=None)
    image_size: Size | None = stored_field("photo_size", default=None)
    image_count: int | None = stored_field("photos", default=None)
    size: Size | None = stored_field("size", default=None)
    batches: Sequence[int] | None = stored_field("batches", default=None)
    train_size: Size | None = stored_field("train_size", default=None)
    train_batch: int | None = stored_field("train_batch", default=None)
    runs: int | None = stored_field("runs", default=None)
    compiled: bool = stored_field("compiled", default=False)
    int8: bool = stored_field("int8", default=False)
    imports: Sequence[str] = stored_field("imports", default=())


class BenchmarkContext:
    """The model, device and input image that all benchmarks of a run share."""

    def __init__(self, cfg: Config, options: BenchmarkOptions, temporary_directory: Path) -> None:
        self.cfg, self.options, self.temporary_directory = cfg, options, temporary_directory
        self.device = resolve_device(options.device)
        self.on_gpu = is_gpu(self.device)
        self.has_triton = bool(find_spec("triton")) and os.environ.get(TRITON_ENV_VAR) != "0"
        metadata = build_metadata(cfg)
        self.size = options.size or tuple(metadata.preprocessing.size or (1024, 1024))
        self.metadata = metadata.with_input_size(self.size)

    @cached_property
    def model(self) -> Any:
        if weights := self.options.weights:
            return build_model(self.metadata, read_checkpoint(weights)["state_dict"], weights)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = build_model(self.metadata, None, Path(self.cfg.filename))
        size = (EXAMPLE_INPUT_SIZE, EXAMPLE_INPUT_SIZE)
        pixels = torch.tensor(resize_bilinear(self.rgb, size))[None]
        _calibrate_batch_norms(InferenceNetwork(model, self.metadata), pixels)
        return model

    def build_baseline_network(self) -> InferenceNetwork:
        return BaselineNetwork(to_published_model(self.model), self.metadata)

    def build_fused_network(self) -> InferenceNetwork:
        return InferenceNetwork(fuse_segmentor(self.model), self.metadata)

    @cached_property
    def image_path(self) -> Path:
        if self.options.image_path:
            return self.options.image_path
        path = self.temporary_directory / "image.jpg"
        write_synthetic_image(path, self.options.image_size or DEFAULT_IMAGE_SIZE)
        return path

    @cached_property
    def rgb(self) -> np.ndarray:
        return read_image(self.image_path)

    @property
    def image_summary(self) -> str:
        height, width = self.rgb.shape[:2]
        return f"{height}×{width} image of {self.image_path.stat().st_size / 1e6:.1f} MB"

    def build_input_batch(self, batch_size: int) -> torch.Tensor:
        return torch.tensor(resize_bilinear(self.rgb, self.size)).repeat(batch_size, 1, 1, 1)

    def measure_seconds(self, jobs: Mapping[str, Job]) -> dict[str, float]:
        """Return each job's median time. The caller must warm up every job first."""
        if self.options.runs:
            return measure_interleaved_medians(jobs, self.device, self.options.runs, seconds=0)
        return measure_interleaved_medians(
            jobs, self.device, 10 if self.on_gpu else 5, seconds=len(jobs)
        )


@torch.no_grad()
def _calibrate_batch_norms(network: InferenceNetwork, pixels: torch.Tensor) -> None:
    """Raise each `running_var` to its input's mean square, or random weights overflow fp16."""

    def clamp_variance(norm: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        norm.running_var.clamp_(min=inputs[0].square().mean())

    norms = [
        module for module in network.modules() if getattr(module, "running_var", None) is not None
    ]
    hooks = [norm.register_forward_pre_hook(clamp_variance) for norm in norms]
    network(pixels)
    for hook in hooks:
        hook.remove()
