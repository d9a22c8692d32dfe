"""Seeded random masks and predictions that cover edge cases, from 1×1 up."""

import cv2
import numpy as np

# Around a bitmap's 64-bit word size, and above wF's MAX_DISTANCE of 100.
SIDE_LENGTHS = (1, 2, 3, 5, 9, 17, 40, 63, 64, 65, 128, 150, 270)


def generate_smooth_noise(rng, shape):
    cells = rng.integers(2, 14, 2)
    return cv2.resize(rng.normal(size=cells), shape[::-1], interpolation=cv2.INTER_CUBIC)


def generate_mask(rng, shape):
    kind = rng.integers(8)
    if kind == 0:
        return rng.random(shape) < rng.choice([0, 0.001, 0.1, 0.5, 0.7, 0.97, 1])
    if kind == 1:  # nested rings and thin lines
        return np.sin(generate_smooth_noise(rng, shape) * rng.uniform(2, 12)) > rng.uniform(-1, 1)
    if kind == 2:
        mask = np.zeros(shape, bool)
        for _ in range(rng.integers(1, 7)):
            (top, bottom), (left, right) = (sorted(rng.integers(0, side, 2)) for side in shape)
            mask[top : bottom + 1, left : right + 1] ^= True
        return mask
    speckle = rng.choice([0, 0, 0.1, 0.4]) * rng.normal(size=shape)
    return generate_smooth_noise(rng, shape) + speckle > rng.uniform(-1, 1.5)


def generate_masks(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield generate_mask(rng, tuple(rng.choice(SIDE_LENGTHS, 2).tolist()))


def generate_mask_pairs(seed, count):
    """Yield (prediction, target) pairs of uint8."""
    rng = np.random.default_rng([seed, 1])
    for target in generate_masks(seed, count):
        shape, kind = target.shape, rng.integers(6)
        if kind == 0:
            probability = np.full(shape, rng.random())
        elif kind == 1:
            probability = rng.random(shape)
        elif kind == 2:
            probability = generate_mask(rng, shape).astype(float)
        else:
            shifted = np.roll(target, rng.integers(-4, 5, 2), (0, 1)).astype(float)
            probability = cv2.GaussianBlur(shifted, (0, 0), rng.uniform(0.3, 3))
            probability = np.clip(
                probability + rng.choice([0, 0.5]) * generate_smooth_noise(rng, shape), 0, 1
            )
        low, high = sorted(rng.integers(0, 256, 2)) if rng.random() < 0.4 else (0, 255)
        yield np.rint(low + probability * (high - low)).astype(np.uint8), target * np.uint8(255)


def unpack_bitmap(bitmap, width):
    """Invert `pack_mask`."""
    packed = bitmap[1:-1, 1:].view(np.uint8)
    return np.unpackbits(packed, axis=1, count=width, bitorder="little").view(np.bool_)
