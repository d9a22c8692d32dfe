"""Exporting a PyTorch network to an ONNX graph, and checking that the two agree."""

import copy
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from itertools import product
from typing import Any

import onnx
import torch
from onnx import ModelProto
from torch import Tensor, nn

from fineseg.inference.backends.cpu import ThreadConfig, UnsupportedModelError
from fineseg.inference.backends.onnx_runtime import OnnxRuntime
from fineseg.inference.backends.pytorch import TorchRuntime
from fineseg.inference.onnx import INPUT_NAME, OUTPUT_NAME
from fineseg.inference.onnx.graph import (
    FP32_TOLERANCE,
    PROBE_SIZES,
    InferenceGraph,
    compute_relative_error,
    generate_probe_image,
)
from fineseg.inference.onnx.passes import build_inference_graph, fold_weight_transforms
from fineseg.inference.postprocess import Size
from fineseg.models.deploy import InferenceNetwork, replace_module

Exporter = Callable[[InferenceNetwork, Size | None], ModelProto]
EXAMPLE_SIZE = (323, 389)  # not a multiple of any stride, so every pad and resize is traced


class MatmulAdaptiveAvgPool2d(nn.Module):
    """Adaptive average pooling as two matrix products, which export with dynamic sizes."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns

    def forward(self, x: Tensor) -> Tensor:
        return (
            _build_pooling_matrix(self.rows, x.shape[2])
            @ x
            @ _build_pooling_matrix(self.columns, x.shape[3]).transpose(0, 1)
        )


def replace_adaptive_pooling[Model: nn.Module](model: Model) -> Model:
    """Return `model`, or a copy with adaptive pooling replaced. ONNX supports global pooling."""
    if not any(map(_get_pooling_output_size, model.modules())):
        return model
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        if size := _get_pooling_output_size(module):
            replace_module(model, module, MatmulAdaptiveAvgPool2d(*size).eval())
    return model


def export_with_dynamo(network: InferenceNetwork, size: Size | None) -> ModelProto:
    """Export with the dynamo exporter, which current torch supports."""
    dynamic_axes = dict.fromkeys(range(3), torch.export.Dim.AUTO)
    # torch.export would specialize a batch size of 1 as a constant.
    example = torch.zeros(1, *size, 3) if size else torch.zeros(2, *EXAMPLE_SIZE, 3)
    program = torch.onnx.export(
        network,
        (example,),
        input_names=[INPUT_NAME],
        output_names=[OUTPUT_NAME],
        dynamic_shapes=None if size else (dynamic_axes,),
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # stack traces, which contain local paths
        del node.metadata_props[:]
    return model


def export_with_torchscript(network: InferenceNetwork, size: Size | None) -> ModelProto:
    """Export with the legacy TorchScript exporter, which takes a fifth of the time."""
    dynamic_axes = {
        INPUT_NAME: {0: "batch", 1: "height", 2: "width"},
        OUTPUT_NAME: {0: "batch", 2: "h", 3: "w"},
    }
    buffer: Any = io.BytesIO()
    # The exporter enables its log on start, which prints the whole graph on failure.
    with network.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False)):
        torch.onnx.export(
            network,
            (torch.zeros(1, *(size or PROBE_SIZES[1][::-1]), 3),),
            buffer,
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_axes=None if size else dynamic_axes,
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def get_exporters() -> list[Exporter]:
    """Return the installed exporters, dynamo first."""
    if find_spec("onnxscript"):
        return [export_with_dynamo, export_with_torchscript]
    return [export_with_torchscript]


def export_network(network: InferenceNetwork, exporter: Exporter, size: Size | None) -> ModelProto:
    with _suppress_exporter_output(), torch.no_grad():
        model = exporter(replace_adaptive_pooling(network), size)
    del model.graph.value_info[:]  # shape annotations become stale when the graph is edited
    fold_weight_transforms(model.graph)
    return model


def build_verified_graph(network: InferenceNetwork, thread_config: ThreadConfig) -> InferenceGraph:
    """Export a graph for the CPU backends, trying the fastest exporter first."""
    sizes = dict.fromkeys([None, network.description.fixed_size])
    return export_with_parity_check(network, reversed(get_exporters()), sizes, thread_config)[1]


def export_with_parity_check(
    network: InferenceNetwork,
    exporters: Iterable[Exporter],
    sizes: Iterable[Size | None],
    thread_config: ThreadConfig,
) -> tuple[ModelProto, InferenceGraph]:
    """Return the first network graph that matches PyTorch, and its `InferenceGraph`.

    Each exporter is tried with each of `sizes`, where None means a dynamic input size.
    """
    reference, causes = TorchRuntime(network), []
    # ReLU in the ONNX runtimes maps NaN to 0, so only torch detects diverged weights.
    reference(generate_probe_image(PROBE_SIZES[1])[None]).require_finite()
    for exporter, size in product(exporters, sizes):
        try:
            model = export_network(network, exporter, size)
            graph = build_inference_graph(model, network.description, size)
            _check_parity(graph, reference, thread_config)
            return model, graph
        except MemoryError:
            raise
        except Exception as cause:  # the exporters' errors share no base class
            causes.append(cause)
    reason = re.split(r"\. |\n", str(causes[0].__cause__ or causes[0]).strip())[0].rstrip(".")
    raise UnsupportedModelError(f"Cannot export the model to ONNX: {reason}.") from causes[0]


def _build_pooling_matrix(count: int, length: int) -> Tensor:
    """Return averaging weights, where bin i overlaps i·length/count to (i+1)·length/count."""
    bins, pixels = torch.arange(count)[:, None], torch.arange(length)[None]
    is_in_bin = ((pixels + 1) * count > bins * length) & (pixels * count < (bins + 1) * length)
    return is_in_bin.float() / is_in_bin.float().sum(1, keepdim=True)


def _get_pooling_output_size(module: nn.Module) -> tuple[int, int] | None:
    if type(module) is not nn.AdaptiveAvgPool2d:
        return None
    size = module.output_size
    rows, columns = size if isinstance(size, tuple | list) else (size, size)
    return (rows, columns) if rows and columns and rows * columns > 1 else None


def _check_parity(
    graph: InferenceGraph, reference: TorchRuntime, thread_config: ThreadConfig
) -> None:
    runtime, align_corners = OnnxRuntime(graph, thread_config), graph.description.align_corners
    for pixels in graph.generate_probe_inputs():
        logits = runtime(pixels)
        actual = logits.to_full_resolution(align_corners)
        # With align_corners, OpenCV 4 rounds coordinates to 1/32 pixel.
        tolerance = 10 * FP32_TOLERANCE if logits.resize_sizes and align_corners else FP32_TOLERANCE
        if compute_relative_error(actual, reference(pixels).values) > tolerance:
            raise ValueError("its graph differs from PyTorch")


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Silence the exporters, which warn about their internals and print graphs on failure."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(sink), redirect_stderr(sink):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
