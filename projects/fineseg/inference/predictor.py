"""`Predictor` and `Prediction`: the Python API for inference."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np

from fineseg.checkpoint.metadata import TTA_SCALES, ModelMetadata
from fineseg.errors import UserError
from fineseg.inference.backends import Backend, BatchBackend
from fineseg.io.decoding import read_image_size
from fineseg.io.files import StrPath
from fineseg.io.image import DecodedImage, ImageSource, load_image, validate_value_range
from fineseg.io.output_writer import OutputWriter
from fineseg.ops.masks import (
    Window,
    check_threshold,
    limit_logits_size,
    predict_tiled,
    threshold_probability,
)
from fineseg.utils.concurrency import map_in_threads
from fineseg.visualization.matting import (
    FULL_WINDOW,
    Background,
    composite_on_background,
    find_foreground_window,
    parse_background,
    render_cutout,
)
from fineseg.visualization.overlay import render_overlay
from fineseg.visualization.regions import Region, find_regions

if TYPE_CHECKING:
    from torch import Tensor

type ImageInput = ImageSource | DecodedImage | Tensor

CHANNEL_COUNTS = (1, 3, 4)  # grayscale, RGB and RGBA
MAX_PREFETCH_PIXELS = 2**22  # per image, since several batches are in memory at once


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The prediction for one image. A `threshold` of None selects the one stored in the weights.

    Attributes:
        image: The decoded input.
        map: H×W uint8 probabilities from 0 to 255 for a binary model, and otherwise class indices.
        description: The model's metadata.
        confidence: The probability of each pixel's class from 0 to 255, if it was computed.
        predictor: Computes `probabilities` on demand.
    """

    image: DecodedImage
    map: np.ndarray
    description: ModelMetadata
    confidence: np.ndarray | None = None
    predictor: Predictor | None = None

    def __repr__(self) -> str:
        height, width = self.map.shape
        return f"Prediction(height={height}, width={width}, {_format_classes(self.description)})"

    @cached_property
    def probabilities(self) -> np.ndarray:
        """C×H×W float32 that sum to 1 over C, in the order of `description.classes`.

        For a binary model C is 2: the background, and then the foreground. Logits are not
        retained, so the first access runs the network again on `image`.
        """
        if self.predictor is None:
            raise UserError("This prediction has no predictor. Create it with Predictor.predict.")
        values = self.predictor.compute_probabilities(self.image.rgb, self.map.shape)
        return np.concatenate([1 - values, values]) if self.description.is_binary else values

    def mask(self, threshold: float | None = None) -> np.ndarray:
        """Return an H×W mask: 0 and 255 for a binary model, and otherwise class indices."""
        if threshold is None and not self.description.is_binary:
            return self.map
        return self._compute_foreground_mask(threshold).view(np.uint8) * np.uint8(255)

    def overlay(self) -> np.ndarray:
        """Return the RGB image with the prediction blended over it."""
        return render_overlay(self.image, self.map, self.description)

    def cutout(
        self,
        background: str | Background | None = None,
        crop: bool = False,
        threshold: float | None = None,
    ) -> np.ndarray:
        """Cut out the foreground. Requires a binary model.

        Args:
            background: A color, an image path or "blur". The default is transparent.
            crop: Crop to the bounding box of the foreground.
            threshold: The foreground probability for `crop`.

        Returns:
            An RGBA array, or an RGB array if `background` is given.
        """
        require_binary_model(self.description, "A cutout")
        window = FULL_WINDOW
        if crop:
            window = find_foreground_window(self.map, self._compute_foreground_mask(threshold))
        if background is None:
            return np.ascontiguousarray(render_cutout(self.image, self.map)[window])
        if not isinstance(background, Background):
            background = parse_background(str(background))
        return composite_on_background(self.image, self.map, background, window)

    def regions(self, threshold: float | None = None) -> list[Region]:
        """Return the connected components of `mask(threshold)`, largest first."""
        mask, names = self.mask(threshold), get_region_classes(self.description)
        if self.description.is_binary:
            regions = list(find_regions(mask > 0, 1, names[1], self.map))
        else:
            # Each class occurs in the first column or at a horizontal transition.
            present_classes = {
                *mask[:, 0].tolist(),
                *np.unique(mask[:, 1:][mask[:, 1:] != mask[:, :-1]]),
            }
            regions = [
                region
                for class_id, name in names.items()
                if class_id in present_classes
                for region in find_regions(mask == class_id, class_id, name, self.confidence)
            ]
        return sorted(regions, key=lambda region: -region.area)

    def save(
        self,
        path: StrPath,
        kind: str | None = None,
        *,
        threshold: float | None = None,
        background: str | None = None,
        crop: bool = False,
        overwrite: bool = False,
    ) -> Path:
        """Write the image that `fineseg predict --save KIND` writes with the same options.

        Args:
            path: A `.png` file. A cutout or an overlay may also be `.jpg` or `.webp`.
            kind: "mask", "soft", "cutout" or "overlay". As in the command, the default is "cutout"
                for a binary model, and otherwise "overlay".
            threshold: The foreground probability for a mask and for `crop`.
            background: As in `cutout`.
            crop: As in `cutout`.
            overwrite: Replace an existing file even if fineseg did not write it. The input image
                and the `background` image are never replaced.

        Returns:
            The path of the file.

        Raises:
            UserError: If the options do not apply to `kind`, or `path` may not be replaced.
        """
        from fineseg.inference.writers import build_file_spec  # circular import

        path = Path(path).expanduser()
        spec = build_file_spec(path, self.description, kind, background, crop, threshold)
        writer = OutputWriter(overwrite, inputs=[self.image.path, background])
        writer.write_bytes(path, spec.encode(self))
        return path

    def _compute_foreground_mask(self, threshold: float | None) -> np.ndarray:
        require_binary_model(self.description, "A threshold")
        if threshold is None:
            threshold = self.description.threshold
        check_threshold(threshold)
        return threshold_probability(self.map, threshold)


def get_region_classes(description: ModelMetadata) -> dict[int, str]:
    """Return the class names by index, excluding the background, which has no regions."""
    from fineseg.data.formats.base import is_background  # imported lazily for start-up time

    if description.is_binary:
        return {1: description.classes[-1]}
    names = dict(enumerate(description.classes))
    return {index: name for index, name in names.items() if index or not is_background(name)}


def require_binary_model(
    description: ModelMetadata, feature: str, hint: str = "Use mask(), overlay() or regions()."
) -> None:
    if not description.is_binary:
        raise UserError(
            f"{feature} requires a binary model, but this one has {len(description.classes)} "
            f"classes. {hint}"
        )


class Predictor:
    """A loaded model. Thread-safe.

    An image is a path, encoded bytes, a binary file object, a PIL image, or an H×W×3 array in
    **RGB** order. It may also be a C×H×W or H×W×C tensor, of uint8 or of floats from 0 to 1. Every
    result has the size of the image after EXIF orientation.

    A pickled predictor holds the path and the arguments of `load`, and not the weights. Its copy
    loads that file on first use, once per process.

    Args:
        engine: The backend that runs the network.
        description: The model's metadata.
        value_range: The values of black and white in high-bit-depth images. The default is stored
            in `description`.
        tta: Average the probabilities over scales and horizontal flips.
        reload_engine: A picklable function that recreates `engine`.
    """

    def __init__(
        self,
        engine: Backend,
        description: ModelMetadata,
        value_range: Sequence[float] | None = None,
        tta: bool = False,
        reload_engine: Callable[[], Backend] | None = None,
    ) -> None:
        self.engine, self.description, self.tta = engine, description, tta
        self._reload_engine = reload_engine
        if tta and not engine.is_scalable:
            logging.getLogger(__name__).warning(
                "The ONNX graph has a fixed input size, so TTA uses flips but no scales."
            )
        if value_range is None:
            value_range = description.preprocessing.value_range
        self.value_range = None if value_range is None else validate_value_range(value_range)

    @cached_property
    def engine(self) -> Backend:
        """The backend. The constructor sets it, so this getter runs only after unpickling."""
        assert self._reload_engine is not None
        return self._reload_engine()

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()
        if self._reload_engine:
            state.pop("engine", None)
        return state

    def __repr__(self) -> str:
        return f"Predictor({_format_classes(self.description)}, tta={self.tta})"

    def __call__(self, image: ImageInput) -> np.ndarray:
        """Return `Prediction.map` for `image`: probabilities from 0 to 255, or class indices."""
        return self.predict(image, confidence=False).map

    def cutout(
        self,
        image: ImageInput,
        background: str | None = None,
        crop: bool = False,
        threshold: float | None = None,
    ) -> np.ndarray:
        """See `Prediction.cutout`."""
        return self.predict(image).cutout(background, crop, threshold)

    def regions(self, image: ImageInput, threshold: float | None = None) -> list[Region]:
        """See `Prediction.regions`."""
        return self.predict(image).regions(threshold)

    def predict(self, image: ImageInput, confidence: bool = True) -> Prediction:
        """Run the network on one image.

        Args:
            image: Any input that the class docstring lists.
            confidence: Compute the confidence of a multi-class model, which its regions report.
                Disabling this is slightly faster.

        Returns:
            The prediction, from which masks, overlays, cutouts and regions are derived.
        """
        decoded = self._load_image(image)
        rgb, description = decoded.rgb, self.description
        size, with_confidence = rgb.shape[:2], confidence and not description.is_binary
        confidence_map = None
        if self.tta:
            from fineseg.inference.postprocess import Logits  # a minimal install has no OpenCV

            averaged_size = limit_logits_size(size, len(description.classes))
            logits = Logits.from_probabilities(self.compute_probabilities(rgb, averaged_size))
            result = logits.to_prediction(size, description)
            if with_confidence:
                confidence_map = logits.compute_confidence(size, description.align_corners)
        elif description.preprocessing.size is None:
            result = predict_tiled(
                lambda window: self.engine(rgb[window]), size, description.is_binary
            )
        elif with_confidence:
            result, confidence_map = self.engine.predict_with_confidence(rgb)
        else:
            result = self.engine(rgb)
        return Prediction(decoded, result, description, confidence_map, self)

    def compute_probabilities(self, rgb: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """Return C×H×W float32 at `size`, where C is 1 for a binary model."""
        if not self.tta:
            return self._predict_view(rgb, size, 1)
        views = list(product(TTA_SCALES if self.engine.is_scalable else [1], (1, -1)))
        total: Any = 0
        for scale, column_step in views:
            flipped = np.ascontiguousarray(rgb[:, ::column_step])
            total += self._predict_view(flipped, size, scale)[..., ::column_step]
        total /= len(views)
        return total

    def _predict_view(self, rgb: np.ndarray, size: Sequence[int], scale: float) -> np.ndarray:
        from fineseg.inference.postprocess import Logits, resize_bilinear

        preprocessing = self.description.preprocessing
        if preprocessing.size is not None:
            return self.engine.compute_probabilities(rgb, size, scale)
        height, width = rgb.shape[:2]
        scaled = resize_bilinear(rgb, preprocessing.get_input_size(height, width, scale))

        def predict_tile(window: Window) -> np.ndarray:
            return self.engine.compute_probabilities(scaled[window], scaled[window].shape[:2])

        blended = predict_tiled(predict_tile, scaled.shape[:2], blend=True)
        if blended.shape[1:] == tuple(size):
            return blended
        logits = Logits.from_probabilities(blended)
        return logits.to_probabilities(size, self.description.align_corners)

    @property
    def batch_size(self) -> int:
        """The number of images of one input size that `predict_batch` runs at once."""
        is_single_pass = self.description.preprocessing.size is not None and not self.tta
        if is_single_pass and isinstance(self.engine, BatchBackend):
            return self.engine.batch_size
        return 1

    def predict_batch(
        self, images: Iterable[ImageInput], confidence: bool = True
    ) -> list[Prediction]:
        """Predict several images. A GPU runs those of one input size in batches.

        Args:
            images: Images of any sizes, an N×H×W×3 array, or an N×C×H×W tensor.
            confidence: As in `predict`.

        Returns:
            One prediction per image, in input order.
        """
        is_one_array = (isinstance(images, np.ndarray) or _is_tensor(images)) and images.ndim != 4
        if is_one_array or isinstance(images, str | bytes) or not isinstance(images, Iterable):
            raise UserError("predict_batch takes a list of images. For one image, call predict.")
        if self.batch_size == 1:
            return [self.predict(image, confidence) for image in images]
        assert isinstance(self.engine, BatchBackend)
        decoded_images = [self._load_image(image) for image in images]
        description = self.description
        with_confidence = confidence and not description.is_binary
        results = self.engine.predict_batch(
            [image.rgb for image in decoded_images], with_confidence
        )
        return [
            Prediction(
                image, outputs[0], description, outputs[1] if with_confidence else None, self
            )
            for image, outputs in zip(decoded_images, results, strict=True)
        ]

    def _load_image(self, image: ImageInput) -> DecodedImage:
        if isinstance(image, DecodedImage):
            return image
        return load_image(_convert_tensor(image) if _is_tensor(image) else image, self.value_range)


def prefetch_predictions(
    predictor: Predictor,
    paths: Iterable[Path],
    workers: int,
    confidence: bool = False,
    is_needed: Callable[[Path], bool] = lambda path: True,
) -> Iterator[Prediction | None]:
    """Yield a prediction for each path, or None if the caller must predict it individually.

    None is yielded if the backend does not batch, for a large or unneeded image, and after an
    error. The caller's own prediction then raises that error for the one file that causes it.
    """
    if predictor.batch_size == 1:
        return (None for _ in paths)

    def read_image(path: Path) -> DecodedImage | None:
        with suppress(UserError, OSError, MemoryError):
            if is_needed(path) and math.prod(read_image_size(path)) <= MAX_PREFETCH_PIXELS:
                return load_image(path, predictor.value_range)
        return None

    def predict_batch(images: tuple[DecodedImage | None, ...]) -> list[Prediction | None]:
        with suppress(UserError, RuntimeError, MemoryError):
            predictions = iter(predictor.predict_batch(filter(None, images), confidence))
            return [next(predictions) if image else None for image in images]
        return [None] * len(images)

    images = map_in_threads(read_image, paths, workers)
    batches = batched(images, predictor.batch_size)  # noqa: B911 (the last batch may be shorter)
    return chain.from_iterable(map_in_threads(predict_batch, batches, predictor.engine.in_flight))


def _format_classes(description: ModelMetadata) -> str:
    return "binary=True" if description.is_binary else f"num_classes={len(description.classes)}"


def _is_tensor(value: object) -> TypeIs[Tensor]:
    torch = sys.modules.get("torch")  # no tensor exists unless the caller has imported torch
    return isinstance(value, getattr(torch, "Tensor", ()))


def _convert_tensor(tensor: Tensor) -> np.ndarray:
    """Return an H×W×C uint8 array."""
    import torch

    shape = tuple(tensor.shape)
    channel_axes = [axis for axis in (0, 2) if len(shape) == 3 and shape[axis] in CHANNEL_COUNTS]
    if not channel_axes or 0 in shape:
        raise UserError(
            f"A tensor of shape {shape} is not an image. Expected C×H×W or H×W×C with 1, 3 or 4 "
            "channels. Pass an N×C×H×W batch to predict_batch."
        )
    if len(channel_axes) > 1:
        raise UserError(
            f"A tensor of shape {shape} may be C×H×W or H×W×C. Pass an H×W×C NumPy array instead."
        )
    tensor = tensor.detach().movedim(channel_axes[0], 2)
    if tensor.is_floating_point():
        scaled = (tensor.float() * 255).round_()
        if not (scaled.min() >= 0 and scaled.max() <= 255):  # also true for NaN
            raise UserError(
                f"A float tensor must have values from 0 to 1, but has {tensor.min().item():g} to "
                f"{tensor.max().item():g}. Pass the image without mean and std normalization."
            )
        tensor = scaled.byte()
    if tensor.dtype != torch.uint8:
        raise UserError(f"Expected a tensor of uint8 or of floats from 0 to 1, not {tensor.dtype}.")
    return tensor.cpu().numpy()
