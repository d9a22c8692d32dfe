"""INT8 quantization, checked against the fp32 network on the user's images."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import QDQQuantizer, QuantType, create_calibrator

from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.errors import UserError
from fineseg.inference.backends.cpu import CpuBackend, prepare_input
from fineseg.inference.backends.selection import BackendSelector
from fineseg.inference.onnx import INPUT_NAME
from fineseg.inference.onnx.passes import (
    build_inference_graph,
    find_low_resolution_logits,
    get_attributes,
    get_producers,
    remove_unused_nodes,
)
from fineseg.io.files import compute_file_digest
from fineseg.io.image import load_image
from fineseg.io.listing import list_images
from fineseg.utils.progress import track_progress

logger = logging.getLogger(__name__)

WEIGHTED_OPS = ("Conv", "MatMul")
# The runtimes fuse these into an adjacent INT8 layer, so they are quantized too.
FUSIBLE_OPS = ("Add", "Relu", "MaxPool", "Concat")
MAX_QUANTIZATION_NOISE = 2.5  # typically about 1, and 3 to 5 with outlier input channels
MAX_IMAGE_CHANNELS = 4  # a convolution with this many input channels or fewer reads the image

MIN_IMAGES, MAX_IMAGES = 6, 36  # every third is for calibration, and the rest for validation
NATIVE_RESOLUTION_CROP_SIZE = 768  # native-resolution images are randomly cropped to this size
FLOAT_LAYER_FRACTIONS = (0, 0.2, 0.5)  # fractions of layers kept in fp32, tried in order
MIN_IOU = 0.95
# Keyed by `is_binary`. Multi-class gains and losses mostly cancel in the mean over classes.
MAX_AREA_DRIFT = {True: 0.01, False: 0.025}
MIN_CLASS_FRACTION = 0.001  # a rarer class has too few pixels for a reliable IoU


class Quantizer:
    """Calibrates on N×H×W×3 `inputs`, and then quantizes any subset of `layers`.

    `layers` holds weight names, most sensitive first. It excludes those of the `layer_count` layers
    whose noise exceeds `MAX_QUANTIZATION_NOISE`.
    """

    def __init__(self, model: ModelProto, inputs: Iterable[np.ndarray]) -> None:
        self.model = onnx.shape_inference.infer_shapes(model)
        for index, node in enumerate(self.model.graph.node):
            node.name = f"{node.op_type}_{index}"  # the quantizer selects nodes by name
        feeds = ({INPUT_NAME: pixels.astype(np.float32)} for pixels in inputs)
        with TemporaryDirectory() as temporary_directory:
            onnx.save(self.model, path := Path(temporary_directory, "network.onnx"))
            calibrator = create_calibrator(
                path,
                [*WEIGHTED_OPS, *FUSIBLE_OPS],
                str(path.with_stem("augmented")),
                # Average the per-image extremes, so that one outlier does not set a range.
                extra_options={"moving_average": True},
            )
            calibrator.collect_data(SimpleNamespace(get_next=lambda: next(feeds, None)))
            self.ranges = calibrator.compute_data()
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.weight_names = {  # node name -> weight name; a shared backbone repeats weights
            node.name: node.input[1]
            for node in self.model.graph.node
            if node.op_type in WEIGHTED_OPS and _is_dense(node, weights.get(node.input[1]))
        }
        noise: defaultdict[str, float] = defaultdict(float)
        for node in self.model.graph.node:
            if name := self.weight_names.get(node.name):
                weight = numpy_helper.to_array(weights[name])
                noise[name] = max(noise[name], self._estimate_noise(node, weight))
        quantizable = [name for name in noise if noise[name] <= MAX_QUANTIZATION_NOISE]
        self.layers = sorted(quantizable, key=lambda name: -noise[name])
        self.layer_count = len(noise)

    def __call__(self, layers: Collection[str]) -> ModelProto:
        nodes = [node for node, weight in self.weight_names.items() if weight in layers]
        quantizer = QDQQuantizer(
            copy.deepcopy(self.model),
            per_channel=True,
            # With 8-bit weights, accumulators overflow on CPUs without VNNI.
            reduce_range=True,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=copy.deepcopy(self.ranges),
            nodes_to_quantize=[*nodes, *self._find_fusible_nodes(nodes)],
            nodes_to_exclude=[],
            op_types_to_quantize=[*WEIGHTED_OPS, *FUSIBLE_OPS],
            extra_options={"OpTypesToExcludeOutputQuantization": WEIGHTED_OPS},
        )
        model = quantizer.quantize_model()
        quantizer.model.topological_sort()
        remove_unused_nodes(model.graph)
        del model.graph.value_info[:]
        return model

    def _estimate_noise(self, node: NodeProto, weight: np.ndarray) -> float:
        """Estimate the output noise from quantizing the layer's input, relative to its range."""
        if node.op_type == "Conv" and weight.shape[1] <= MAX_IMAGE_CHANNELS:
            return np.inf  # edge filters are too sensitive to weight rounding
        input_range, output_range = (
            np.ptp(self.ranges[name].range_value) for name in (node.input[0], *node.output)
        )
        out_channels = len(weight) if node.op_type == "Conv" else weight.shape[-1]
        return float(
            input_range * np.linalg.norm(weight) / np.sqrt(out_channels) / max(output_range, 1e-9)
        )

    def _find_fusible_nodes(self, layers: Collection[str]) -> list[str]:
        """Return the nodes that reach `layers` only through `FUSIBLE_OPS`."""
        selected, consumed = set(layers), set()
        producers = get_producers(self.model.graph)
        for node in reversed(self.model.graph.node):
            sources = {producers[name].name for name in node.input if name in producers}
            # Quantize only residual Adds: OpenVINO miscomputes other INT8 Adds with dynamic sizes.
            is_fusible = node.op_type in FUSIBLE_OPS and (
                node.op_type != "Add"
                or any(source.startswith("Conv") for source in sources & {*layers})
            )
            if node.name in layers or (is_fusible and node.output[0] in consumed):
                selected.add(node.name)
                consumed.update(node.input)
        return sorted(selected.difference(layers))


def add_logit_offsets(model: ModelProto, offsets: np.ndarray, align_corners: bool) -> None:
    """Add C×1×1 `offsets` to the low-resolution logits, in place."""
    graph = model.graph
    logits, _ = find_low_resolution_logits(graph, align_corners)
    index = next(index for index, node in enumerate(graph.node) if logits in node.output)
    graph.node[index].output[0] = "before_offsets"
    graph.initializer.append(numpy_helper.from_array(offsets, "offsets"))
    graph.node.insert(index + 1, helper.make_node("Add", ["before_offsets", "offsets"], [logits]))


class MaskAgreement:
    """Accumulates IoU and area drift over images, ignoring out-of-range expected indices.

    Each metric is that of the foreground, or the mean over the classes that cover more than
    `min_class_fraction` of the pixels. It is NaN if there is no such class.
    """

    def __init__(self, metadata: ModelMetadata, min_class_fraction: float = 0) -> None:
        self.is_binary, self.min_class_fraction = metadata.is_binary, min_class_fraction
        class_count = 2 if self.is_binary else len(metadata.classes)
        self.intersections, self.unions, self.area_changes = np.zeros((3, class_count), np.int64)

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        class_count = len(self.intersections)
        actual, expected = actual[expected < class_count], expected[expected < class_count]
        intersections, actual_areas, expected_areas = (
            np.bincount(indices, minlength=class_count)
            for indices in (actual[actual == expected], actual, expected)
        )
        self.intersections += intersections
        self.unions += actual_areas + expected_areas - intersections
        self.area_changes += np.abs(actual_areas - expected_areas)

    def compute_iou(self) -> float:
        return self._compute_mean_ratio(self.intersections)

    def compute_area_drift(self) -> float:
        """Return the per-image absolute area change over the union. Edge noise mostly cancels."""
        return self._compute_mean_ratio(self.area_changes)

    def _compute_mean_ratio(self, counts: np.ndarray) -> float:
        is_included = self.unions > self.min_class_fraction * self.unions.sum()
        if self.is_binary:
            is_included = np.array([False, self.unions[1] > 0])
        if is_included.any():
            return float(np.mean(counts[is_included] / self.unions[is_included]))
        return np.nan


def select_calibration_images(directory: Path) -> list[Path]:
    """Sample images evenly, without duplicates that could leak from calibration to validation."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Pass typical images to --int8.")
    paths = list_images(directory)
    sampled = paths[:: math.ceil(len(paths) / MAX_IMAGES) or 1]
    images = list({compute_file_digest(path): path for path in sampled}.values())
    if len(images) < MIN_IMAGES:
        raise UserError(
            f"{directory} contains {len(images)} distinct images, but --int8 requires at least "
            f"{MIN_IMAGES}. Pass the directory that directly contains them, such as train/im."
        )
    return images


def quantize_to_int8(
    model: ModelProto,
    metadata: ModelMetadata,
    traced_size: Sequence[int] | None,
    image_paths: Sequence[Path],
) -> ModelProto:
    """Quantize the network graph `model`, keeping as few layers in fp32 as accuracy allows."""
    sized_metadata = metadata.with_input_size(traced_size) if traced_size else metadata
    inputs = [
        _load_calibration_input(path, sized_metadata, seed) for seed, path in enumerate(image_paths)
    ]

    def compute_logits(graph: ModelProto, engine: str, progress_label: str) -> list[np.ndarray]:
        backend = BackendSelector(engine, "cpu").build_from_graph(
            build_inference_graph(graph, metadata, traced_size)
        )
        assert isinstance(backend, CpuBackend)
        return [
            backend.runtime(pixels).require_finite().values
            for pixels in track_progress(inputs, progress_label, unit="image")
        ]

    expected = compute_logits(model, "onnxruntime", "Running fp32")
    if metadata.is_binary and not any(
        _compute_class_indices(values, metadata).any() for values in expected
    ):
        raise UserError(
            "The model predicts no foreground in the --int8 images. Use typical images."
        )
    quantizer = Quantizer(model, inputs[::3])
    validation_indices = [index for index in range(len(inputs)) if index % 3]
    logger.info(
        f"Calibrated on {len(inputs) - len(validation_indices)} images. "
        f"On {len(validation_indices)} others, compared with fp32:"
    )
    max_drift = MAX_AREA_DRIFT[metadata.is_binary]
    for float_fraction in FLOAT_LAYER_FRACTIONS:
        layers = quantizer.layers[round(float_fraction * len(quantizer.layers)) :]
        if not layers:
            break
        quantized = quantizer(layers)
        actual = compute_logits(quantized, "auto", "Running INT8")
        offsets = _compute_bias_correction(actual[::3], expected[::3], metadata)
        agreement = MaskAgreement(metadata, MIN_CLASS_FRACTION)
        for index in validation_indices:
            agreement.add(
                _compute_class_indices(actual[index] + offsets, metadata),
                _compute_class_indices(expected[index], metadata),
            )
        logger.info(
            f"  with {len(layers)} of {quantizer.layer_count} layers in INT8, the masks agree at "
            f"{agreement.compute_iou():.1%} IoU, and their areas change by "
            f"{agreement.compute_area_drift():.2%}"
        )
        if agreement.compute_iou() >= MIN_IOU and agreement.compute_area_drift() <= max_drift:
            add_logit_offsets(quantized, offsets, metadata.align_corners)
            return quantized
    raise UserError(
        "INT8 changes this model's masks too much, so nothing was written. They must agree at "
        f"{MIN_IOU:.0%} IoU, and their areas within {max_drift:.1%}. Export without --int8, or "
        "use a longer trained model or a ResNet backbone."
    )


def _is_dense(node: NodeProto, weight: TensorProto | None) -> bool:
    """Exclude depthwise convolutions, which gain no speed from INT8 and lose most accuracy."""
    return weight is not None and (get_attributes(node).get("group", 1) == 1 or weight.dims[1] > 1)


def _load_calibration_input(path: Path, metadata: ModelMetadata, seed: int) -> np.ndarray:
    rgb = load_image(path, metadata.preprocessing.value_range).rgb
    if metadata.preprocessing.size is None:
        max_offset = np.maximum(np.array(rgb.shape[:2]) - NATIVE_RESOLUTION_CROP_SIZE, 0)
        top, left = np.random.default_rng(seed).integers(max_offset + 1)
        rgb = rgb[
            top : top + NATIVE_RESOLUTION_CROP_SIZE, left : left + NATIVE_RESOLUTION_CROP_SIZE
        ]
    return prepare_input(rgb, metadata).copy()  # a view would retain the full image


def _add_threshold_channel(logits: np.ndarray, metadata: ModelMetadata) -> np.ndarray:
    """For a binary model, prepend the threshold's logit, so that argmax applies the threshold."""
    if not metadata.is_binary:
        return logits
    threshold = np.clip(metadata.threshold, 1e-6, 1 - 1e-6)
    return np.concatenate([np.full_like(logits, np.log(threshold / (1 - threshold))), logits])


def _compute_class_indices(logits: np.ndarray, metadata: ModelMetadata) -> np.ndarray:
    return _add_threshold_channel(logits, metadata).argmax(0)


def _compute_bias_correction(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], metadata: ModelMetadata
) -> np.ndarray:
    """Return the mean INT8 error of each class's logit, weighted toward uncertain pixels."""
    weighted_error, total_weight = np.zeros((2, len(expected[0]), 1, 1))
    for int8_logits, fp32_logits in zip(actual, expected, strict=True):
        class_logits = _add_threshold_channel(fp32_logits, metadata)
        exponentials = np.exp(class_logits - class_logits.max(0))
        probability = (exponentials / exponentials.sum(0))[-len(fp32_logits) :]
        weight, error = (probability * (1 - probability)) ** 2, fp32_logits - int8_logits
        if not metadata.is_binary:  # softmax is invariant to a common shift
            error -= (probability * error).sum(0)
        weighted_error += (weight * error).sum((1, 2), keepdims=True)
        total_weight += weight.sum((1, 2), keepdims=True)
    return (weighted_error / (total_weight + 1)).astype(np.float32)
