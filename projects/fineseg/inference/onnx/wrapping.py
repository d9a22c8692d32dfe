"""The preprocessing and postprocessing nodes of an exported ONNX file."""

import copy
from collections.abc import Sequence

from onnx import ModelProto, TensorProto, helper

from fineseg.checkpoint.metadata import METADATA_KEY, ModelMetadata
from fineseg.inference.onnx import INPUT_NAME, OUTPUT_NAME, WRAPPER_NODE_PREFIX
from fineseg.inference.onnx.passes import (
    format_int64_constant,
    parse_nodes,
    remove_unused_nodes,
    set_repeated_field,
)
from fineseg.ops import masks

DYNAMIC_AXES = ("batch", "height", "width")


def add_pre_and_postprocessing(
    model: ModelProto, metadata: ModelMetadata, size: Sequence[int] | None
) -> ModelProto:
    """Wrap `model` for one image of `size`, or for any batch and image size if `size` is None."""
    if metadata.is_binary:
        output_name, output_type = "probability", TensorProto.FLOAT
        postprocessing = parse_nodes(_format_probability_nodes(metadata))
    else:
        output_name, output_type = "class_id", TensorProto.INT32
        postprocessing = parse_nodes(_format_argmax_nodes(metadata, size))
    preprocessing = parse_nodes(_format_preprocessing_nodes(metadata))
    for node in (*preprocessing, *postprocessing):
        for names in (node.input, node.output):
            external_names = ("", "photo", INPUT_NAME, OUTPUT_NAME, output_name)
            set_repeated_field(
                names,
                [name if name in external_names else WRAPPER_NODE_PREFIX + name for name in names],
            )
        node.name = f"{WRAPPER_NODE_PREFIX}makes_{node.output[0]}"
    model = copy.deepcopy(model)
    graph, shape = model.graph, (1, *size) if size else DYNAMIC_AXES
    set_repeated_field(graph.node, [*preprocessing, *graph.node, *postprocessing])
    set_repeated_field(
        graph.input, [helper.make_tensor_value_info("photo", TensorProto.UINT8, [*shape, 3])]
    )
    set_repeated_field(
        graph.output, [helper.make_tensor_value_info(output_name, output_type, shape)]
    )
    remove_unused_nodes(graph)  # ONNX Runtime warns about unused nodes
    helper.set_model_props(model, {METADATA_KEY: metadata.to_json()})
    return model


def _format_preprocessing_nodes(metadata: ModelMetadata) -> str:
    text = f"""
        zero = {format_int64_constant(0)}
        one = {format_int64_constant(1)}
        two = {format_int64_constant(2)}
        three = {format_int64_constant(3)}
        shape = Shape (photo)
        batch = Slice (shape, zero, one)
        size = Slice (shape, one, three)
    """
    if (limits := metadata.preprocessing.size) is None:
        return f"{text} {INPUT_NAME} = Cast <to = {TensorProto.FLOAT}> (photo)"
    if metadata.fixed_size:
        text += f"fitted = {format_int64_constant(*metadata.fixed_size)}"
    else:  # `Preprocessing.get_input_size`, rounding half up in integers
        for reduction, limit in (("Max", max(limits)), ("Min", min(limits))):
            text += f"""
                side{reduction} = Reduce{reduction} (size)
                twice{reduction} = Mul (side{reduction}, two)
                limit{reduction} = {format_int64_constant(2 * limit)}
                scaled{reduction} = Mul (size, limit{reduction})
                rounded{reduction} = Add (scaled{reduction}, side{reduction})
                by{reduction} = Div (rounded{reduction}, twice{reduction})
            """
        text += "within = Min (byMax, byMin) fitted = Max (within, one)"
    return f"""{text}
        floats = Cast <to = {TensorProto.FLOAT}> (photo)
        input_shape = Concat <axis = 0> (batch, fitted, three)
        {INPUT_NAME} = Resize <mode = "linear"> (floats, , , input_shape)
    """


def _format_upsampling_nodes(metadata: ModelMetadata, channels: int, size: str) -> str:
    mode = "align_corners" if metadata.align_corners else "half_pixel"
    return f"""
        channels = {format_int64_constant(channels)}
        output_shape = Concat <axis = 0> (batch, channels, {size})
        enlarged = Resize <mode = "linear", coordinate_transformation_mode = "{mode}">
            ({OUTPUT_NAME}, , , output_shape)
    """


def _format_probability_nodes(metadata: ModelMetadata) -> str:
    return f"""{_format_upsampling_nodes(metadata, 1, "size")}
        plane = Squeeze (enlarged, one)
        probability = Sigmoid (plane)
    """


def _format_argmax_nodes(metadata: ModelMetadata, size: Sequence[int] | None) -> str:
    """Take the argmax at `masks.limit_logits_size`, and upsample it by nearest neighbor."""
    class_count = len(metadata.classes)
    if size:
        text = f"bounded = {format_int64_constant(*masks.limit_logits_size(size, class_count))}"
    else:
        text = f"""
            sides = Cast <to = {TensorProto.FLOAT}> (size)
            area = ReduceProd (sides)
            budget = Constant <value = float[1] {{{masks.MAX_LOGIT_ELEMENTS / class_count}}}> ()
            share = Div (budget, area)
            scale = Sqrt (share)
            scaled = Mul (sides, scale)
            floored = Cast <to = {TensorProto.INT64}> (scaled)
            no_larger = Min (floored, size)
            bounded = Max (no_larger, one)
        """
    text += f"""
        {_format_upsampling_nodes(metadata, class_count, "bounded")}
        winners = ArgMax <axis = 1, keepdims = 0> (enlarged)
        ids = Cast <to = {TensorProto.INT32}> (winners)
        first = Constant <value = int64 {{1}}> ()
        step = Constant <value = int64 {{2}}> ()
        twice = Mul (size, two)
    """
    for axis, source, target in ((2, "ids", "widened"), (1, "widened", "class_id")):
        text += f"""
            axis{axis} = Constant <value = int64 {{{axis - 1}}}> ()
            end{axis} = Gather (twice, axis{axis})
            length{axis} = Gather (bounded, axis{axis})
            centres{axis} = Range (first, end{axis}, step)
            stretched{axis} = Mul (centres{axis}, length{axis})
            nearest{axis} = Div (stretched{axis}, end{axis})
            {target} = Gather <axis = {axis}> ({source}, nearest{axis})
        """
    return text
