"""ONNX export: one file of standard operators, from a uint8 image to a prediction of its size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fineseg.errors import UserError
from fineseg.inference.backends.cpu import UnsupportedModelError
from fineseg.inference.backends.selection import BackendSelector
from fineseg.inference.postprocess import NonFiniteOutputError
from fineseg.io.files import StrPath
from fineseg.io.output_writer import OutputWriter
from fineseg.utils.stack import import_stack

if TYPE_CHECKING:
    from fineseg.models.deploy import InferenceNetwork

PARITY_CHECK_SIZE = (301, 237)
PARITY_TOLERANCE = 1 / 255  # the upper bound of `ExportResult.difference`


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`.

    Attributes:
        path: The ONNX file.
        difference: Between the fp32 graph and PyTorch on a test image: the maximum difference in
            probability for a binary model, or the fraction of pixels whose class differs.
    """

    path: Path
    difference: float


def export(
    weights: StrPath,
    output: StrPath,
    size: Sequence[int] | None = None,
    overwrite: bool = False,
    int8: StrPath | None = None,
    *,
    imports: Sequence[str] = (),
) -> ExportResult:
    """Export weights as an ONNX file that agrees with PyTorch, as `fineseg export` does.

    Args:
        weights: A .safetensors or .pth file.
        output: The .onnx file to write.
        size: A fixed input height and width, for TensorRT. By default any size is accepted.
        overwrite: Replace `output` even if fineseg did not write it.
        int8: A directory of typical images. If given, the graph is calibrated on them and
            quantized, and its agreement with fp32 is logged.
        imports: Modules that register the model's custom components.

    Returns:
        The file's path, and its difference from PyTorch.

    Raises:
        UserError: If `output` may not be replaced, the model cannot be exported, or the graph
            disagrees with PyTorch. Nothing is written then.
    """
    writer = OutputWriter(overwrite, inputs=[weights])
    writer.check([output])
    if Path(output).suffix != ".onnx":
        raise UserError(f"{output} must end in .onnx: `predict` detects the format by its suffix.")
    import_stack(imports)
    selector = BackendSelector("onnxruntime")
    from fineseg.checkpoint.io import load_model
    from fineseg.inference.onnx import tracing  # after `BackendSelector` has checked for ONNX
    from fineseg.inference.onnx.quantization import quantize_to_int8, select_calibration_images
    from fineseg.inference.onnx.wrapping import add_pre_and_postprocessing
    from fineseg.models.deploy import InferenceNetwork, fuse_segmentor

    calibration_paths = None if int8 is None else select_calibration_images(Path(int8))
    model, metadata = load_model(weights)
    network = InferenceNetwork(fuse_segmentor(model), metadata)
    thread_config = selector.get_thread_config(metadata)
    traced_size = metadata.preprocessing.get_input_size(*size) if size else None
    try:
        graph, _ = tracing.export_with_parity_check(
            network, tracing.get_exporters(), [traced_size], thread_config
        )
    except NonFiniteOutputError as error:
        raise UserError(f"{weights}: {error}") from error
    except UnsupportedModelError as error:
        hint = "Predict from the weights file." if size else "A fixed --size may help."
        raise UserError(f"{error} {hint}") from error
    content = add_pre_and_postprocessing(graph, metadata, size).SerializeToString()
    difference = _measure_export_error(
        content,
        InferenceNetwork(model, metadata),
        size or PARITY_CHECK_SIZE,
        thread_config.threads,
    )
    if not difference < PARITY_TOLERANCE:
        raise UserError(
            f"The export of {weights} differs from PyTorch by {difference:.2g}, so it was not "
            "written. Predict from the weights file."
        )
    if calibration_paths:
        quantized = quantize_to_int8(graph, metadata, traced_size, calibration_paths)
        content = add_pre_and_postprocessing(quantized, metadata, size).SerializeToString()
    writer.write_bytes(output, content)
    return ExportResult(Path(output), difference)


def _measure_export_error(
    content: bytes, network: InferenceNetwork, size: Sequence[int], threads: int
) -> float:
    """Return `ExportResult.difference` between the ONNX model `content` and unfused `network`."""
    import torch
    import torch.nn.functional as F

    from fineseg.inference.backends.onnx_runtime import OnnxSession
    from fineseg.inference.onnx.graph import generate_probe_image
    from fineseg.models.layers import resize
    from fineseg.ops.masks import limit_logits_size

    image, metadata = generate_probe_image(size)[None], network.description
    actual = OnnxSession(content, threads)(image)[0]
    inputs = torch.tensor(image).float().permute(0, 3, 1, 2)
    inputs = resize(inputs, metadata.preprocessing.get_input_size(*size))
    with torch.no_grad():
        logits = network(inputs.permute(0, 2, 3, 1))
    if metadata.is_binary:
        expected = resize(logits, size, metadata.align_corners)[:, 0].sigmoid()
        return float(np.abs(actual - expected.numpy()).max())
    logits = resize(logits, limit_logits_size(size, logits.shape[1]), metadata.align_corners)
    expected = F.interpolate(logits.argmax(1, keepdim=True).float(), size, mode="nearest-exact")
    return float((actual != expected[:, 0].numpy()).mean())
