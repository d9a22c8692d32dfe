"""Host-side launchers of the Triton kernels, as functions of N×C×H×W tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fineseg.ops.kernels import programs
from fineseg.ops.masks import get_index_dtype

MAX_ELEMENTS = 2**31  # the kernels use int32 offsets
MIN_DOT_SIZE = 16  # the minimum matrix side of `tl.dot`
TILE_ROWS, TILE_COLUMNS = 8, 16  # the pixels that one program computes
SUM_BLOCK_SIZE = 2048  # values that one program sums


class SumTerm(NamedTuple):
    """±relu(resize(source) + bias) · sigmoid(resize(gate)). Only `source` is required."""

    source: Any
    bias: Any = None
    relu: Any = False
    gate: Any = None
    negated: Any = False


class _FeatureMapArgument(NamedTuple):
    """Output row y reads row `y * step_y + shift_y`. The steps are None without resizing."""

    data: Tensor
    height: int
    width: int
    step_y: float | None = None
    shift_y: float | None = None
    step_x: float | None = None
    shift_x: float | None = None


def add(shape: Sequence[int], terms: Sequence[SumTerm], relu: bool = False) -> Tensor:
    """Return the sum of `terms`, resized to `shape`."""
    output = _allocate_output(shape, terms[0].source)
    block = min(SUM_BLOCK_SIZE // TILE_COLUMNS, triton.next_power_of_2(shape[1]))
    rows = min(TILE_ROWS, SUM_BLOCK_SIZE // TILE_COLUMNS // block)
    programs.add[_count_tiles(shape, rows), triton.cdiv(shape[1], block)](
        _to_kernel_argument(output, shape),
        _to_kernel_terms(terms, shape),
        relu,
        shape[1],
        block,
        rows,
        TILE_COLUMNS,
    )
    return output


def convolve(
    shape: Sequence[int],
    inputs: Sequence[SumTerm],
    weight: Tensor,
    bias: Tensor | None,
    relu: bool = False,
    residuals: Sequence[SumTerm] = (),
    final_relu: bool = False,
) -> Tensor:
    """Return final_relu(relu(conv(Σ inputs) + bias) + Σ residuals), with "same" zero padding."""
    output = _allocate_output(shape, weight)
    out_channels, in_channels, kernel_size, _ = weight.shape
    blocks = [
        max(MIN_DOT_SIZE, triton.next_power_of_2(count)) for count in (in_channels, out_channels)
    ]
    programs.convolve[(_count_tiles(shape, TILE_ROWS),)](
        _to_kernel_argument(output, shape),
        _to_kernel_terms(inputs, shape),
        weight.contiguous(memory_format=torch.channels_last),
        bias,
        _to_kernel_terms(residuals, shape),
        *(
            relu,
            final_relu,
            kernel_size,
            in_channels,
            out_channels,
            *blocks,
            TILE_ROWS,
            TILE_COLUMNS,
        ),
        num_warps=4 if max(blocks) == MIN_DOT_SIZE else 8,  # avoids register spills
    )
    return output


def resize_and_argmax(logits: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Return the N×H×W argmax of `logits` resized to `size`, without materializing them."""
    shape, class_count = (len(logits), 1, *size), logits.shape[1]
    label_map = logits.new_empty(shape, dtype=getattr(torch, get_index_dtype(class_count)))
    programs.argmax[(_count_tiles(shape, TILE_ROWS),)](
        _to_kernel_argument(label_map, shape),
        _to_kernel_argument(logits, shape, align_corners),
        class_count,
        TILE_ROWS,
        TILE_COLUMNS,
    )
    return label_map[:, 0]


def _allocate_output(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _count_tiles(shape: Sequence[int], rows: int) -> int:
    return shape[0] * triton.cdiv(shape[2], rows) * triton.cdiv(shape[3], TILE_COLUMNS)


def _to_kernel_terms(terms: Sequence[SumTerm], shape: Sequence[int]) -> tuple[SumTerm, ...]:
    return tuple(
        SumTerm(
            _to_kernel_argument(term.source, shape),
            term.bias,
            tl.constexpr(term.relu),
            None if term.gate is None else _to_kernel_argument(term.gate, shape),
            tl.constexpr(term.negated),
        )
        for term in terms
    )


def _to_kernel_argument(
    x: Tensor, shape: Sequence[int], align_corners: bool = False
) -> _FeatureMapArgument:
    def compute_step_and_shift(source_length: int, target_length: int) -> tuple[float, float]:
        if align_corners:
            return (source_length - 1) / max(target_length - 1, 1), 0.0
        return source_length / target_length, (source_length / target_length - 1) / 2

    x, (height, width) = x.contiguous(memory_format=torch.channels_last), x.shape[2:]
    if (height, width) == tuple(shape[2:]):
        return _FeatureMapArgument(x, height, width)
    return _FeatureMapArgument(
        x,
        height,
        width,
        *compute_step_and_shift(height, shape[2]),
        *compute_step_and_shift(width, shape[3]),
    )
