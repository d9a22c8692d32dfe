"""ONNX graph rewrites for the CPU backends."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx.parser
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.inference.onnx import INPUT_NAME, OUTPUT_NAME
from fineseg.inference.onnx.graph import InferenceGraph

NCHW_TO_NHWC, NHWC_TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
ELEMENTWISE_OPS = ("Add", "Mul", "Div", "Erf", "Relu", "QuantizeLinear", "DequantizeLinear")


def parse_nodes(text: str) -> list[NodeProto]:
    """Parse nodes from ONNX's text syntax."""
    return list(onnx.parser.parse_graph(f"nodes () => () {{ {text} }}").node)


def format_int64_constant(*values: int) -> str:
    """Return a `Constant` node in ONNX's text syntax."""
    return f"Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> ()"


def set_repeated_field(field: Any, items: Iterable[Any]) -> None:
    """Replace the items of a repeated field, which protobuf does not allow assigning."""
    items = list(items)
    del field[:]
    field.extend(items)


def get_producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }


def is_bilinear_resize(node: NodeProto) -> bool:
    """Return True for a linear `Resize` with explicit sizes for all four axes."""
    if node.op_type != "Resize" or len(node.input) != 4:
        return False
    attributes = get_attributes(node)
    return attributes.get("mode") == b"linear" and not any(
        map(attributes.get, ("antialias", "axes"))
    )


def fold_weight_transforms(graph: GraphProto) -> None:
    """Fold the `Identity` and `Transpose` nodes that the exporters apply to initializers."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        set_repeated_field(
            node.input, [weights[name].name if name in weights else name for name in node.input]
        )
        if node.op_type == "Identity" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
        elif node.op_type == "Transpose" and node.input[0] in weights:
            order = get_attributes(node).get("perm")
            if (name := f"{node.input[0]}_transposed{order}") not in weights:
                value = numpy_helper.to_array(weights[node.input[0]]).transpose(order)
                weights[name] = numpy_helper.from_array(value, name)
                graph.initializer.append(weights[name])
            weights[node.output[0]] = weights[name]
    remove_unused_nodes(graph)


def remove_unused_nodes(graph: GraphProto) -> None:
    """Remove the nodes and initializers that no graph output depends on."""
    import onnx_ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    model = onnx_ir.Model(onnx_ir.serde.deserialize_graph(graph), ir_version=onnx.IR_VERSION)
    RemoveUnusedNodesPass()(model)
    graph.CopyFrom(onnx_ir.to_proto(model.graph))


def convert_to_channels_first(model: ModelProto) -> None:
    """Rewrite channels-last blocks, such as ConvNeXt's, in NCHW layout.

    Each node after a transpose to NHWC gets an NCHW equivalent. If the equivalents reach the
    transpose back, they replace it, and unused nodes are removed. OpenVINO runs such blocks in a
    third less time, but ONNX Runtime would be slower.
    """
    graph, rewriter = model.graph, _ChannelsFirstRewriter(model)
    for node in graph.node:
        rewriter.add(node)
    set_repeated_field(graph.node, rewriter.nodes)
    remove_unused_nodes(graph)


def split_single_channel_resizes(graph: GraphProto) -> None:
    """Replace each bilinear resize of one channel by one resize per axis.

    OpenVINO vectorizes resizes over channels, so that 1 channel is slower than 32. With the other
    spatial axis transposed to the channel axis, the resize takes a tenth of the time.
    """
    producers = get_producers(graph)
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def is_single_channel(name: str) -> bool:
        if not (layer := producers.get(name)) or layer.op_type != "Conv":
            return False
        weight = layer.input[1]
        if weight in producers and producers[weight].op_type == "DequantizeLinear":
            weight = producers[weight].input[0]
        return weight in weights and weights[weight].dims[0] == 1

    nodes: list[NodeProto] = []
    for index, node in enumerate(graph.node):
        is_slow = is_bilinear_resize(node) and is_single_channel(node.input[0])
        nodes += _build_separable_resize(node, f"plane{index}_") if is_slow else [node]
    set_repeated_field(graph.node, nodes)


def build_inference_graph(
    model: ModelProto, metadata: ModelMetadata, traced_size: Sequence[int] | None
) -> InferenceGraph:
    model = copy.deepcopy(model)
    graph = model.graph
    logits, resize_sizes = find_low_resolution_logits(graph, metadata.align_corners)
    nodes = [
        helper.make_node("Cast", ["pixels"], [INPUT_NAME], to=TensorProto.FLOAT),
        *graph.node,
        # The runtimes store feature maps channels-last, so this output layout needs no copy.
        helper.make_node("Transpose", [logits], ["by_pixel"], perm=[0, 2, 3, 1]),
        *(
            helper.make_node("Identity", [size], [f"grid{i}"])
            for i, size in enumerate(resize_sizes)
        ),
    ]
    set_repeated_field(graph.node, nodes)
    make_value_info = helper.make_tensor_value_info
    shape = [1, *(traced_size or ("height", "width")), 3]
    set_repeated_field(graph.input, [make_value_info("pixels", TensorProto.UINT8, shape)])
    set_repeated_field(graph.output, [make_value_info("by_pixel", TensorProto.FLOAT, [None] * 4)])
    graph.output.extend(
        make_value_info(f"grid{i}", TensorProto.INT64, [None]) for i in range(len(resize_sizes))
    )
    remove_unused_nodes(graph)
    int8 = any(node.op_type == "QuantizeLinear" for node in graph.node)
    return InferenceGraph(model.SerializeToString(), metadata, traced_size, int8)


def find_low_resolution_logits(graph: GraphProto, align_corners: bool) -> tuple[str, list[str]]:
    """Return the name of the logits before the final resizes and crop, and those resizes' sizes.

    mmseg's heads upsample every class to the input size, which can cost as much as the network.
    """
    producers, name, resize_sizes = get_producers(graph), OUTPUT_NAME, []
    while (node := producers.get(name)) and node.op_type in ("Slice", "Identity"):
        name = node.input[0]
    while (node := producers.get(name)) and is_bilinear_resize(node):
        mode = get_attributes(node).get("coordinate_transformation_mode")
        if (mode == b"align_corners") != align_corners:
            break
        name = node.input[0]
        resize_sizes.append(node.input[3])
    return name if resize_sizes else OUTPUT_NAME, resize_sizes[::-1]


class _ChannelsFirstRewriter:
    def __init__(self, model: ModelProto) -> None:
        self.graph = model.graph
        self.opset = next(entry.version for entry in model.opset_import if not entry.domain)
        self.nodes: list[NodeProto] = []
        self.nchw_names: dict[str, str] = {}  # NHWC tensor name -> NCHW tensor name
        self.constants = {tensor.name: tensor for tensor in self.graph.initializer}
        self.reshaped: dict[str, str] = {}

    def add(self, node: NodeProto) -> None:
        op_type, attributes, output = node.op_type, get_attributes(node), node.output[0]
        nchw_input = self.nchw_names.get(node.input[0]) if node.input else None
        if nchw_input and op_type == "Transpose" and attributes.get("perm") == NHWC_TO_NCHW:
            self.nodes.append(helper.make_node("Identity", [nchw_input], [output]))
            return
        self.nodes.append(node)
        if op_type == "Constant" and "value" in attributes:
            self.constants[output] = attributes["value"]
        elif op_type == "Transpose" and attributes.get("perm") == NCHW_TO_NHWC:
            self.nchw_names[output] = node.input[0]
        elif nchw_input and op_type == "MatMul" and self._get_constant_rank(node.input[1]) == 2:
            self.nchw_names[output] = self._add_node(
                "Conv", nchw_input, self._reshape_constant(node.input[1])
            )
        elif op_type == "DequantizeLinear" and self._get_constant_rank(node.input[0]) == 2:
            matrix, *scales = node.input
            self.constants[output] = self.constants[matrix]
            self.reshaped[output] = self._add_node(
                op_type, self._reshape_constant(matrix), *scales, axis=0
            )
        elif (
            nchw_input and op_type == "LayerNormalization" and attributes.get("axis", -1) in (-1, 3)
        ):
            self.nchw_names[output] = self._add_layer_norm(nchw_input, node)
        elif op_type in ELEMENTWISE_OPS and self._has_convertible_inputs(node):
            inputs = [
                self.nchw_names.get(name) or self._reshape_constant(name) for name in node.input
            ]
            self.nchw_names[output] = self._add_node(op_type, *inputs)

    def _has_convertible_inputs(self, node: NodeProto) -> bool:
        other_inputs = [name for name in node.input if name not in self.nchw_names]
        return len(other_inputs) < len(node.input) and all(
            self._get_constant_rank(name) in (0, 1) for name in other_inputs
        )

    def _add_layer_norm(self, x: str, node: NodeProto) -> str:
        centered = self._add_node("Sub", x, self._add_channel_mean(x))
        variance = self._add_channel_mean(self._add_node("Mul", centered, centered))
        epsilon = self._add_constant(
            np.array(get_attributes(node).get("epsilon", 1e-5), np.float32)
        )
        x = self._add_node(
            "Div", centered, self._add_node("Sqrt", self._add_node("Add", variance, epsilon))
        )
        for op_type, name in zip(("Mul", "Add"), node.input[1:], strict=False):
            x = self._add_node(op_type, x, self._reshape_constant(name))
        return x

    def _add_channel_mean(self, x: str) -> str:
        if self.opset < 18:
            return self._add_node("ReduceMean", x, axes=[1])
        return self._add_node("ReduceMean", x, self._add_constant(np.array([1], np.int64)))

    def _get_constant_rank(self, name: str) -> int | None:
        return len(self.constants[name].dims) if name in self.constants else None

    def _reshape_constant(self, name: str) -> str:
        """Reshape a matrix to a 1×1 convolution weight, or a vector to C×1×1."""
        if name not in self.reshaped:
            value = numpy_helper.to_array(self.constants[name])
            self.reshaped[name] = self._add_constant(
                value.T[..., None, None] if value.ndim else value
            )
        return self.reshaped[name]

    def _add_constant(self, value: np.ndarray) -> str:
        name = f"channels_first_constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"channels_first_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name


def _build_separable_resize(resize: NodeProto, prefix: str) -> list[NodeProto]:
    nodes = parse_nodes(f"""
        rows = Transpose <perm = [0, 2, 1, 3]> (plane)
        rows_shape = Shape (rows)
        lengths = Concat <axis = 0> (rows_shape, size)
        at_wide = {format_int64_constant(0, 1, 2, 7)}
        wide_shape = Gather (lengths, at_wide)
        wide = Resize (rows, , , wide_shape)
        columns = Transpose <perm = [0, 3, 2, 1]> (wide)
        at_tall = {format_int64_constant(0, 7, 2, 6)}
        tall_shape = Gather (lengths, at_tall)
        tall = Resize (columns, , , tall_shape)
        resized = Transpose <perm = [0, 2, 3, 1]> (tall)
    """)
    external_names = {
        "": "",
        "plane": resize.input[0],
        "size": resize.input[3],
        "resized": resize.output[0],
    }
    for node in nodes:
        for names in (node.input, node.output):
            set_repeated_field(names, [external_names.get(name, prefix + name) for name in names])
        if node.op_type == "Resize":
            node.attribute.extend(resize.attribute)
    return nodes
