"""Morphology and skeletonization of bit-packed masks.

A bitmap is a 2-D uint64 array, with the leftmost pixel in a word's lowest bit and one word of zero
padding on every side. A position is a bit offset from the start of that array.

The thinning rules are those of `skimage.morphology.skeletonize` (scikit-image, BSD-3-Clause), which
differ from textbook Zhang-Suen. Two passes alternate, and each deletes its pixels simultaneously.
"""

import numpy as np

from fineseg.utils.jit import kernel

WORD_BITS = 64

TILE_HEIGHT = 32  # in rows; a tile is one word wide
THINNING_PASS_COUNT = 2


def pack_mask(mask: np.ndarray) -> np.ndarray:
    height, width = mask.shape
    bitmap = np.zeros((height + 2, -(-width // WORD_BITS) + 2), np.uint64)
    packed = np.packbits(mask, axis=1, bitorder="little")
    bitmap[1:-1, 1:].view(np.uint8)[:, : packed.shape[1]] = packed
    return bitmap


def create_full(height: int, width: int) -> np.ndarray:
    return pack_mask(np.ones((1, width), np.bool_)).repeat([1, height, 1], axis=0)


def crop_rows(bitmap: np.ndarray, rows: slice) -> np.ndarray:
    cropped = bitmap[rows.start : rows.stop + 2].copy()
    cropped[0] = cropped[-1] = 0
    return cropped


def get_row_stride(bitmap: np.ndarray) -> int:
    """Return the number of bits per row, including the padding."""
    return bitmap.shape[1] * WORD_BITS


def to_coordinates(positions: np.ndarray, bitmap: np.ndarray) -> np.ndarray:
    """Convert `positions` to an N×2 array of (x, y)."""
    y, x = np.divmod(positions, get_row_stride(bitmap))
    return np.column_stack([x - WORD_BITS, y - 1])


@kernel
def dilate_cross(bitmap: np.ndarray, mask: np.ndarray, iterations: int) -> np.ndarray:
    """Dilate by the 3×3 cross and intersect with `mask`, `iterations` times."""
    row_words = bitmap.shape[1]
    one, last_bit = np.uint64(1), np.uint64(WORD_BITS - 1)
    source, target = bitmap.copy().ravel(), np.zeros(bitmap.size, np.uint64)
    mask_words = mask.ravel()[row_words:]
    for _ in range(iterations):
        left, center, right = source[row_words - 1 :], source[row_words:], source[row_words + 1 :]
        below, dilated = source[2 * row_words :], target[row_words:]
        for i in range(len(below)):
            horizontal = (
                center[i] << one | left[i] >> last_bit | center[i] >> one | right[i] << last_bit
            )
            dilated[i] = (center[i] | horizontal | source[i] | below[i]) & mask_words[i]
        source, target = target, source
    return source.reshape(bitmap.shape)


@kernel
def count_bits(bitmap: np.ndarray) -> int:
    """Count the set bits. LLVM compiles the inner loop to one popcount instruction."""
    total = 0
    for word in bitmap.ravel():
        while word:
            word &= word - np.uint64(1)
            total += 1
    return total


@kernel
def erode_square(bitmap: np.ndarray, radius: int) -> np.ndarray:
    """Erode by a square, with zero padding. Each step doubles the eroded run length."""
    kernel_size, stride = 2 * radius + 1, bitmap.shape[1] * WORD_BITS
    eroded, buffer = bitmap.copy().ravel(), np.empty(bitmap.size, np.uint64)
    for step in (stride, 1):
        run_length = 1
        while run_length < kernel_size:
            shift = min(run_length, kernel_size - run_length)
            if not _shift_bits(eroded, shift * step, eroded, buffer):
                return buffer.reshape(bitmap.shape)
            eroded, buffer, run_length = buffer, eroded, run_length + shift
    # Move each result from the square's top left corner to its center.
    _shift_bits(eroded, -radius * (stride + 1), bitmap.ravel(), buffer)
    return buffer.reshape(bitmap.shape)


@kernel
def dilate_disk(bitmap: np.ndarray, radius: int) -> np.ndarray:
    """Dilate by OpenCV's ellipse. The result may have bits set in the padding.

    Rows are merged from the disk's center outward, with horizontal dilations in between.
    """
    height, row_words = bitmap.shape
    one, last_bit = np.uint64(1), np.uint64(WORD_BITS - 1)
    margin = radius // WORD_BITS + 1  # prevents overflow into the next row
    padded_words = row_words + margin
    padded = np.zeros((height + 2 * radius, padded_words), np.uint64)
    padded[radius : radius + height, :row_words] = bitmap
    source, size = padded.ravel(), height * padded_words
    dilated, buffer = np.zeros(size + 2, np.uint64), np.zeros(size + 2, np.uint64)
    half_width = radius
    for dy in range(radius + 1):
        while half_width > round(np.sqrt(radius * radius - dy * dy)):
            left, center, right, target = dilated, dilated[1:], dilated[2:], buffer[1:]
            for i in range(size):
                horizontal = (
                    center[i] << one | left[i] >> last_bit | center[i] >> one | right[i] << last_bit
                )
                target[i] = center[i] | horizontal
            dilated, buffer, half_width = buffer, dilated, half_width - 1
        above = source[(radius - dy) * padded_words :]
        below = source[(radius + dy) * padded_words :]
        target = dilated[1:]
        for i in range(size):
            target[i] |= above[i] | below[i]
    return dilated[1:-1].reshape(height, padded_words)[:, :row_words]


def skeletonize(bitmap: np.ndarray) -> np.ndarray:
    """Return the skeleton of `bitmap`. It works on the transpose, so that tiles are contiguous."""
    height, width = bitmap.shape
    tiles_per_column = -(-height // TILE_HEIGHT) + 1  # the first tile is empty
    columns = np.zeros((width, tiles_per_column * TILE_HEIGHT), np.uint64)
    columns[:, TILE_HEIGHT : TILE_HEIGHT + height] = bitmap.T
    _thin_tiles(columns.ravel(), tiles_per_column)
    return np.ascontiguousarray(columns[:, TILE_HEIGHT : TILE_HEIGHT + height].T)


@kernel
def _shift_bits(words: np.ndarray, shift: int, mask: np.ndarray, output: np.ndarray) -> bool:
    """Set `output[p] = words[p + shift] & mask[p]` for each bit p. Return True if any is set."""
    word_shift, bit_shift = shift // WORD_BITS, np.uint64(shift % WORD_BITS)
    one, carry_shift, any_set = np.uint64(1), np.uint64(WORD_BITS - 1) - bit_shift, np.uint64(0)
    first = max(-word_shift, 0)
    target, mask_words = output[first:], mask[first:]
    low, high = words[first + word_shift :], words[first + word_shift + 1 :]
    size = min(len(target), len(high))
    for i in range(size):
        word = (low[i] >> bit_shift | high[i] << carry_shift << one) & mask_words[i]
        target[i] = word
        any_set |= word
    output[:first] = target[size:] = 0
    return any_set != 0


@kernel
def _thin_tiles(words: np.ndarray, tiles_per_column: int) -> None:
    """Thin `words` in place. A tile is skipped once its `remaining_passes` reaches 0."""
    remaining_passes = np.zeros(len(words) // TILE_HEIGHT, np.uint8)
    for index in range(len(words)):
        if words[index]:
            remaining_passes[index // TILE_HEIGHT] = THINNING_PASS_COUNT
    deletions, active = np.empty_like(words), np.empty(len(remaining_passes), np.int64)
    active_count, is_first_pass = 1, True
    while active_count:
        active_count = 0
        # Skip the two padding columns.
        for tile in range(tiles_per_column, len(remaining_passes) - tiles_per_column):
            if remaining_passes[np.uint64(tile)]:
                remaining_passes[tile] -= 1
                _find_deletable_pixels(
                    words,
                    tile * TILE_HEIGHT,
                    tiles_per_column * TILE_HEIGHT,
                    is_first_pass,
                    deletions,
                    active_count * TILE_HEIGHT,
                )
                active[active_count] = tile
                active_count += 1
        for slot in range(active_count):
            start, offset = np.uint64(active[slot] * TILE_HEIGHT), np.uint64(slot * TILE_HEIGHT)
            deleted = np.uint64(0)
            for y in range(np.uint64(TILE_HEIGHT)):
                words[start + y] ^= deletions[offset + y]
                deleted |= deletions[offset + y]
            if deleted:  # reactivate this tile and those adjacent to a deleted pixel
                above = deletions[offset] != 0
                below = deletions[offset + np.uint64(TILE_HEIGHT - 1)] != 0
                left, right = deleted & np.uint64(1) != 0, deleted >> np.uint64(63) != 0
                for column in range(0 - left, 1 + right):
                    for row in range(0 - above, 1 + below):
                        remaining_passes[active[slot] + column * tiles_per_column + row] = (
                            THINNING_PASS_COUNT
                        )
        is_first_pass = not is_first_pass


@kernel
def _find_deletable_pixels(
    words: np.ndarray,
    start: int,
    stride: int,
    is_first_pass: bool,
    deletions: np.ndarray,
    offset: int,
) -> None:
    """Write one tile's pixels to `deletions`. Unsigned indices skip Numba's wraparound check."""
    top, output_start = np.uint64(start - 1), np.uint64(offset)
    for y in range(np.uint64(TILE_HEIGHT)):
        nw, n, ne = _load_row_neighbors(words, top + y, np.uint64(stride))
        w, center, e = _load_row_neighbors(words, top + y + np.uint64(1), np.uint64(stride))
        sw, s, se = _load_row_neighbors(words, top + y + np.uint64(2), np.uint64(stride))
        # One line per combination of the 4-neighbors, with its condition on the diagonals.
        if is_first_pass:
            rules = (
                n & ~e & ~s & ~w & ~se & ~sw & (nw | ne)
                | ~n & e & ~s & ~w & ~nw & ~sw & ne
                | ~n & ~e & s & ~w & ~nw & ~ne & se & sw
                | ~n & ~e & ~s & w & ~ne & ~se & nw & sw
                | n & e & ~s & ~w & ~sw & (~se | ne)
                | ~n & e & s & ~w & ~nw & ~(se ^ (ne | sw))
                | ~n & ~e & s & w & ~ne & (~se & ~sw | sw & (nw | se))
                | n & ~e & ~s & w & ~se
                | n & e & ~s & w & nw & ne & ~(se & sw)
                | n & ~e & s & w & nw & sw & ~(ne & se)
            )
        else:
            rules = (
                n & ~e & ~s & ~w & ~se & ~sw & nw & ne
                | ~n & e & ~s & ~w & ~nw & ~sw & se
                | ~n & ~e & s & ~w & ~nw & ~ne & sw
                | ~n & ~e & ~s & w & ~ne & ~se & sw
                | n & e & ~s & ~w & ~sw & (~nw & ~ne | ne & (nw | se))
                | ~n & e & s & ~w & ~nw & (~ne | se | sw)
                | ~n & ~e & s & w & ~ne & (~nw | sw)
                | n & ~e & ~s & w & ~se & ~(nw ^ (ne | sw))
                | n & e & s & ~w & ne & se & ~(nw & sw)
                | ~n & e & s & w & se & sw & ~(nw & ne)
            )
        deletions[output_start + y] = center & rules


@kernel
def _load_row_neighbors(words: np.ndarray, index: np.uint64, stride: np.uint64) -> tuple:
    """Return (left neighbors, pixels, right neighbors) for `words[index]`."""
    one, last_bit, word = np.uint64(1), np.uint64(63), words[index]
    left, right = words[index - stride], words[index + stride]
    return word << one | left >> last_bit, word, word >> one | right << last_bit
