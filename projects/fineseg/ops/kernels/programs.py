"""Triton device code. Tensors are channels-last, and all arithmetic except `tl.dot` is in fp32.

A program computes a block of pixels by a block of channels. `coordinates` is the tuple (batch
index, y, x, in bounds) of those pixels. `launching` describes the other arguments.
"""

# ruff: noqa: ANN001, ANN201, ANN202 (Triton gives annotations a meaning of its own)
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _relu(x):
    return tl.where(x < 0, 0.0, x)  # unlike `maximum`, this propagates NaN from an overflow


@triton.jit
def _find_neighbors(index, step, shift, length):
    position = tl.maximum(index * step + shift, 0.0)
    low = tl.minimum(position.to(tl.int32), length - 1)
    return low, tl.minimum(low + 1, length - 1), position - low


@triton.jit
def _load_pixels(source, batch, y, x, channel, mask, CHANNELS: tl.constexpr):
    pixel = (batch * source.height + y) * source.width + x
    return tl.load(source.data + pixel * CHANNELS + channel, mask, other=0.0).to(tl.float32)


@triton.jit
def _sample_bilinear(source, coordinates, channel, CHANNELS: tl.constexpr):
    batch, y, x, in_bounds = coordinates
    mask = in_bounds & (channel < CHANNELS)
    if source.step_y is None:
        value = _load_pixels(source, batch, y, x, channel, mask, CHANNELS)
    else:
        top, bottom, y_weight = _find_neighbors(y, source.step_y, source.shift_y, source.height)
        left, right, x_weight = _find_neighbors(x, source.step_x, source.shift_x, source.width)
        upper = _load_pixels(source, batch, top, left, channel, mask, CHANNELS)
        upper += x_weight * (
            _load_pixels(source, batch, top, right, channel, mask, CHANNELS) - upper
        )
        lower = _load_pixels(source, batch, bottom, left, channel, mask, CHANNELS)
        lower += x_weight * (
            _load_pixels(source, batch, bottom, right, channel, mask, CHANNELS) - lower
        )
        value = upper + y_weight * (lower - upper)
    return value


@triton.jit
def _evaluate_term(term, coordinates, channel, CHANNELS: tl.constexpr):
    value = _sample_bilinear(term.source, coordinates, channel, CHANNELS)
    if term.bias is not None:
        value += tl.load(term.bias + channel, channel < CHANNELS, other=0.0).to(tl.float32)
    if term.relu:
        value = _relu(value)
    if term.gate is not None:
        value *= 1 / (
            1 + tl.exp(-_sample_bilinear(term.gate, coordinates, tl.full((1, 1), 0, tl.int32), 1))
        )
    if term.negated:
        value = -value
    return value


@triton.jit
def _sum_terms(terms, coordinates, channel, CHANNELS: tl.constexpr):
    total = _evaluate_term(terms[0], coordinates, channel, CHANNELS)
    for i in tl.static_range(1, len(terms)):
        total += _evaluate_term(terms[i], coordinates, channel, CHANNELS)
    return total


@triton.jit
def _get_tile_coordinates(height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tiles_x, tiles_y = (width + COLUMNS - 1) // COLUMNS, (height + ROWS - 1) // ROWS
    tile, pixel = tl.program_id(0), tl.arange(0, ROWS * COLUMNS)[:, None]
    y = tile // tiles_x % tiles_y * ROWS + pixel // COLUMNS
    x = tile % tiles_x * COLUMNS + pixel % COLUMNS
    return tile // (tiles_x * tiles_y), y, x, (y < height) & (x < width)


@triton.jit
def _store_pixels(output, value, coordinates, channel, CHANNELS: tl.constexpr):
    batch, y, x, in_bounds = coordinates
    pixel = (batch * output.height + y) * output.width + x
    tl.store(output.data + pixel * CHANNELS + channel, value, in_bounds & (channel < CHANNELS))


@triton.jit
def add(
    output,
    terms,
    RELU: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    coordinates = _get_tile_coordinates(output.height, output.width, ROWS, COLUMNS)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = _sum_terms(terms, coordinates, channel, CHANNELS)
    if RELU:
        total = _relu(total)
    _store_pixels(output, total, coordinates, channel, CHANNELS)


@triton.jit
def convolve(
    output,
    inputs,
    weight,
    bias,
    residuals,
    RELU: tl.constexpr,
    FINAL_RELU: tl.constexpr,
    KERNEL: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    IN_BLOCK: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Compute one matrix product per tap. The taps' loads overlap, so they hit the cache."""
    coordinates = _get_tile_coordinates(output.height, output.width, ROWS, COLUMNS)
    batch, y, x, _ = coordinates
    in_channel, out_channel = tl.arange(0, IN_BLOCK), tl.arange(0, OUT_BLOCK)[None, :]
    total = tl.full((ROWS * COLUMNS, OUT_BLOCK), 0, tl.float32)
    for tap in range(KERNEL * KERNEL):
        row, column = y + (tap // KERNEL - KERNEL // 2), x + (tap % KERNEL - KERNEL // 2)
        in_bounds = (row >= 0) & (row < output.height) & (column >= 0) & (column < output.width)
        values = _sum_terms(inputs, (batch, row, column, in_bounds), in_channel[None, :], IN)
        if inputs[0].bias is not None or len(inputs) > 1:  # zero the padding after any bias
            values = tl.where(in_bounds, values, 0.0)
        offsets = (out_channel * KERNEL * KERNEL + tap) * IN + in_channel[:, None]
        weights = tl.load(
            weight + offsets, (in_channel[:, None] < IN) & (out_channel < OUT), other=0.0
        )
        total = tl.dot(values.to(weights.dtype), weights, total)
    if bias is not None:
        total += tl.load(bias + out_channel, out_channel < OUT, other=0.0).to(tl.float32)
    if RELU:
        total = _relu(total)
    if len(residuals) > 0:
        total += _sum_terms(residuals, coordinates, out_channel, OUT)
    if FINAL_RELU:
        total = _relu(total)
    _store_pixels(output, total, coordinates, out_channel, OUT)


@triton.jit
def argmax(output, logits, CLASSES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    coordinates = _get_tile_coordinates(output.height, output.width, ROWS, COLUMNS)
    best = tl.full((ROWS * COLUMNS, 1), float("-inf"), tl.float32)
    labels = tl.full((ROWS * COLUMNS, 1), 0, tl.int32)
    for index in range(CLASSES):
        value = _sample_bilinear(logits, coordinates, index, CLASSES)
        labels = tl.where(value > best, index, labels)
        best = tl.maximum(value, best)
    _store_pixels(output, labels, coordinates, 0, 1)
