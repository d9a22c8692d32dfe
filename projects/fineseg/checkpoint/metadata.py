"""The JSON metadata of a weights file. Reading it does not import torch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fineseg.errors import UserError
from fineseg.ops.masks import DEFAULT_THRESHOLD
from fineseg.utils.serialization import from_stored, stored_field, to_stored

FORMAT_VERSION = 2
METADATA_KEY = "fineseg"
MAX_INPUT_SIDE = 8192
TTA_SCALES = (0.75, 1, 1.25)  # of the input size; each is also run with a horizontal flip


@dataclass(frozen=True)
class Preprocessing:
    """The resizing and normalization of an input image.

    Args:
        size: Height and width, or None for native resolution.
        keep_ratio: Fit the image's long and short sides within `size`'s, as mmseg does.
        mean, std: On the 0 to 255 scale, in the network's `channel_order`.
        value_range: The pixel values that map to black and white in high-bit-depth images.
    """

    size: Sequence[int] | None = stored_field("size")
    keep_ratio: bool = stored_field("keep_ratio")
    mean: Sequence[float] = stored_field("mean")
    std: Sequence[float] = stored_field("std")
    channel_order: str = stored_field("channel_order", default="RGB")
    value_range: Sequence[float] | None = stored_field("value_range", default=None)

    def __post_init__(self) -> None:
        if self.size is not None and not all(0 < side <= MAX_INPUT_SIDE for side in self.size):
            raise ValueError(f"input size {self.size} is not within 1 to {MAX_INPUT_SIDE} pixels")

    def get_input_size(self, height: int, width: int, scale: float = 1) -> tuple[int, int]:
        """Return the network's input size for an image. `scale` is one of `TTA_SCALES`."""
        if self.size is not None:
            scaled_size = round(self.size[0] * scale), round(self.size[1] * scale)
            if not self.keep_ratio:
                return scaled_size
            scale = min(
                max(scaled_size) / max(height, width), min(scaled_size) / min(height, width)
            )
        return max(1, int(height * scale + 0.5)), max(1, int(width * scale + 0.5))


@dataclass(frozen=True)
class ModelMetadata:
    """The model config, preprocessing and classes that are stored with the weights."""

    model: dict[str, Any] = stored_field("model")
    preprocessing: Preprocessing = stored_field("preprocessing")
    classes: Sequence[str] = stored_field("classes")
    palette: Sequence[Sequence[int]] = stored_field("palette")
    is_binary: bool = stored_field("foreground")  # outputs a probability map, not class indices
    align_corners: bool = stored_field("align_corners", default=False)
    # Format 1 lacks the fields below and `value_range`, so their defaults apply.
    # The foreground probability threshold of a binary model.
    threshold: float = stored_field("threshold", default=DEFAULT_THRESHOLD)
    # The `LabelSchema` of the training `FolderDataset`, as JSON.
    label_schema: dict[str, Any] | None = stored_field("labelling", default=None)
    # Digests of the images in the "train" and "val" splits.
    split_digests: dict[str, str] | None = stored_field("photos", default=None)

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The input height and width, or None if they depend on the image."""
        is_variable = self.preprocessing.size is None or self.preprocessing.keep_ratio
        return None if is_variable else self.preprocessing.get_input_size(1, 1)

    def with_input_size(self, size: Sequence[int]) -> ModelMetadata:
        """Return a copy that resizes every image to `size`."""
        return replace(self, preprocessing=replace(self.preprocessing, size=size, keep_ratio=False))

    def with_native_resolution(self) -> ModelMetadata:
        """Return a copy that predicts in tiles, without resizing."""
        check_native_resolution_support(self.is_binary, self.model)
        model = {**self.model, "test_cfg": {"mode": "tiled"}}
        return replace(self, model=model, preprocessing=replace(self.preprocessing, size=None))

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **to_stored(self)})

    @classmethod
    def from_json(cls, text: str | None, source: Path) -> ModelMetadata:
        if text is None:
            raise UserError(
                f"{source} has no model metadata. Use a file that fineseg wrote, or "
                f"convert it: `fineseg convert {source.name} --model CONFIG -o FILE.safetensors`."
            )
        try:
            fields = json.loads(text)
            if (version := fields.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{source} has format {version}, from a newer fineseg. Upgrade fineseg."
                )
            preprocessing = from_stored(Preprocessing, fields["preprocessing"])
            return from_stored(cls, {**fields, "preprocessing": preprocessing})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{source} has corrupt metadata: {error!r}. Write or copy it again."
            ) from error

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], source: Path) -> ModelMetadata | None:
        """Parse a checkpoint's `meta`. Return None for a third-party checkpoint."""
        text = meta.get(METADATA_KEY)
        return cls.from_json(text, source) if text else None


def check_native_resolution_support(is_binary: bool, model: dict[str, Any]) -> None:
    if not is_binary or model["type"] != "Segmentor":
        raise UserError("--own-scale requires a binary model of type `Segmentor`, such as UDUN.")


def read_metadata_json(path: Path) -> str | None:
    """Return the metadata in a safetensors header, or None if it has none."""
    require_file(path)
    try:
        with safe_open(path, "np") as file:
            return (file.metadata() or {}).get(METADATA_KEY)
    except SafetensorError as error:
        raise UserError(
            f"{path} is not a valid safetensors file ({error}). Copy it again."
        ) from error


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(
            f"{path} is not a file. Pass a .safetensors or .pth file from a work directory."
        )
