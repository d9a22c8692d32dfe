"""A graph pass that fuses sums and narrow convolutions with adjacent nodes into Triton kernels.

A node is fused only if it has one user, so nothing is computed twice. Wide convolutions stay in
cuDNN, but their bias moves to the next kernel, since torch would add it in a separate pass.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten

from fineseg.ops.kernels.launching import MAX_ELEMENTS, SumTerm, add, convolve

aten = torch.ops.aten
MAX_CHANNELS = {1: 64, 3: 32}  # by kernel size
_SUM_OPS = (aten.add.Tensor, aten.sub.Tensor)


def trace_function(function: Callable[[Tensor], Any], example: Tensor) -> GraphModule:
    """Trace `function` for the shape of `example`, without in-place ops, so nodes can move."""
    with torch.no_grad():
        return make_fx(torch.func.functionalize(lambda x: function(x)))(example)


def fuse_graph(traced: GraphModule) -> GraphModule:
    graph = traced.graph
    for node in reversed(list(graph.nodes)):
        if node.users and _is_feature_map(node) and (call := _PatternMatcher(node).match_call()):
            with graph.inserting_after(node):
                fused = graph.call_function(*call)
            fused.meta = node.meta
            node.replace_all_uses_with(fused)
        if node.op == "call_function" and not node.users and not node.is_impure():
            graph.erase_node(node)
    traced.recompile()
    return traced


class _PatternMatcher:
    """Matches the subgraph that ends at `root` against the kernels."""

    def __init__(self, root: Node) -> None:
        self.root = root

    def match_call(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]] | None:
        shape, operand = tuple(_get_example_value(self.root).shape), _get_first_operand(self.root)
        final_relu = self.can_fuse(self.root, aten.relu.default) and self.is_sum(operand)
        terms = self.collect_terms(operand if final_relu else self.root)
        if conv_term := self.find_convolution(terms):
            source, weight, bias = conv_term.source.args[:3]
            inputs = self.collect_terms(source)
            # Leave the sum to the previous convolution's epilogue, which computes it once. A
            # prologue would compute it for each tap.
            if self.find_convolution(inputs):
                inputs = [SumTerm(source)]
            residuals = [self.extract_bias(term) for term in terms if term is not conv_term]
            inputs = [self.extract_bias(term) for term in inputs]
            return convolve, (shape, inputs, weight, bias, conv_term.relu, residuals, final_relu)
        terms = [self.extract_bias(term) for term in terms]
        if terms[0].source is self.root:
            return None
        return add, (shape, terms, final_relu)

    def can_fuse(self, node: Any, *targets: Any) -> bool:
        if not (_is_feature_map(node) and node.target in targets and not node.kwargs):
            return False
        user, *other_users = node.users
        return node is self.root or (not other_users and user.args.count(node) == 1)

    def is_sum(self, node: Any) -> bool:
        return self.can_fuse(node, *_SUM_OPS) and all(
            _has_same_shape_and_dtype(operand, node) for operand in node.args
        )

    def collect_terms(self, node: Any, negated: bool = False) -> list[SumTerm]:
        if self.is_sum(node):
            is_subtraction = node.target is aten.sub.Tensor
            return [
                *self.collect_terms(node.args[0], negated),
                *self.collect_terms(node.args[1], negated != is_subtraction),
            ]
        node, gate = self.split_gate(node)
        relu = self.can_fuse(node, aten.relu.default) and not self.is_sum(_get_first_operand(node))
        if relu:
            node = _get_first_operand(node)
        return [SumTerm(self.strip_resize(node), None, relu, gate, negated)]

    def split_gate(self, node: Any) -> tuple[Node, Node | None]:
        if self.can_fuse(node, aten.mul.Tensor):
            for gate, gated in (node.args, node.args[::-1]):
                if self.can_fuse(gate, aten.sigmoid.default) and _has_same_shape_and_dtype(
                    gated, node
                ):
                    value = _get_example_value(node)
                    gate_shape = (len(value), 1, *value.shape[2:])
                    is_single_channel = _get_example_value(gate).shape == gate_shape
                    if is_single_channel and _get_example_value(gate).dtype == value.dtype:
                        return gated, self.strip_resize(_get_first_operand(gate))
        return node, None

    def strip_resize(self, node: Any) -> Node:
        if self.can_fuse(node, aten.upsample_bilinear2d.default):
            source, _, align_corners, *scales = node.args
            if not align_corners and not any(scales) and _is_feature_map(source):
                return source
        return node

    def find_convolution(self, terms: list[SumTerm]) -> SumTerm | None:
        """Return a term whose convolution can add the other terms in its epilogue."""
        size = _get_example_value(self.root).shape[2:]
        for term in terms:
            is_plain = (
                term.gate is None
                and not term.negated
                and _get_example_value(term.source).shape[2:] == size
            )
            if (
                is_plain
                and self.is_convolution(term.source)
                and _is_narrow_convolution(term.source)
            ):
                return term
        return None

    def is_convolution(self, node: Any) -> bool:
        return self.can_fuse(node, aten.convolution.default)

    def extract_bias(self, term: SumTerm) -> SumTerm:
        """Move the bias of a wide convolution at `term.source` into the term."""
        conv = term.source
        if not self.is_convolution(conv) or _is_narrow_convolution(conv) or conv.args[2] is None:
            return term
        bias = conv.args[2]
        if conv is self.root:  # the root is replaced, so the replacement must read a copy
            with conv.graph.inserting_before(conv):
                conv = conv.graph.node_copy(conv)
        conv.update_arg(2, None)
        return term._replace(source=conv, bias=bias)


def _is_narrow_convolution(conv: Any) -> bool:
    source, weight, _, stride, padding, dilation, transposed, _, groups = conv.args
    out_channels, in_channels, height, width = _get_example_value(weight).shape
    keeps_size = height == width and set(padding) == {height // 2} and {*stride, *dilation} == {1}
    is_standard = keeps_size and not transposed and groups == 1 and _is_feature_map(source)
    return is_standard and max(in_channels, out_channels) <= MAX_CHANNELS.get(height, 0)


def _is_feature_map(node: Any) -> bool:
    """Require channels-last: the kernels write it, and a later view may depend on the layout."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return (
        isinstance(value, Tensor)
        and value.ndim == 4
        and value.dtype in (torch.float16, torch.float32)
        and 0 < value.numel() < MAX_ELEMENTS
        and value.is_contiguous(memory_format=torch.channels_last)
    )


def _has_same_shape_and_dtype(node: Any, reference: Node) -> bool:
    if not _is_feature_map(node):
        return False
    value, expected = _get_example_value(node), _get_example_value(reference)
    return value.shape == expected.shape and value.dtype == expected.dtype


def _get_example_value(node: Node) -> Tensor:
    return node.meta["val"]


def _get_first_operand(node: Node) -> Any:
    return node.args[0] if node.args else None


class MemoryTraffic(NamedTuple):
    launches: int
    bytes_moved: int

    def to_json(self) -> dict[str, float]:
        return {"launches": self.launches, "bytes_moved": self.bytes_moved}


def count_traffic(traced: GraphModule) -> MemoryTraffic:
    """Estimate fp16 traffic, with one launch per op that reads and writes each tensor once.

    A convolution's bias counts as a second launch, as it is in torch.
    """
    launches = bytes_moved = 0
    for node in traced.graph.nodes:
        if node.op != "call_function" or _is_view_op(node.target):
            continue
        launches += 1
        bytes_moved += sum(map(_count_bytes, [node, *node.all_input_nodes]))
        if node.target is torch.ops.aten.convolution.default and node.args[2] is not None:
            launches += 1
            bytes_moved += 2 * _count_bytes(node)
    return MemoryTraffic(launches, bytes_moved)


def _is_view_op(target: Any) -> bool:
    return target is operator.getitem or getattr(target, "is_view", False)


def _count_bytes(node: Node) -> int:
    values = [value for value in tree_flatten(node.meta.get("val"))[0] if torch.is_tensor(value)]
    return sum(
        value.numel() * (2 if value.is_floating_point() else value.element_size())
        for value in values
    )
