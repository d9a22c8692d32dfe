"""Decoded training samples, in memory that a loader's workers share."""

import mmap
import multiprocessing
import pickle
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform, RandomResize
from mmseg.datasets.transforms import RandomCrop, Resize

from fineseg.datasets.transforms import (
    LoadLabels,
    LoadMask,
    LoadPhoto,
    RandomTrim,
    ResultsDict,
    SoftResize,
)

DEFAULT_CACHE_MIB = 1024
ALIGNMENT = 64  # bytes
# Exact types, since a subclass may be random or may write to its input.
_LOADERS = (LoadPhoto, LoadMask, LoadLabels)
_READ_ONLY_TRANSFORMS = (RandomCrop, RandomTrim, RandomResize, Resize, SoftResize)


class SharedCache:
    """Holds one picklable value for each index, up to `capacity` bytes in total.

    Processes that fork from its creator share it. Nothing is evicted: an epoch visits every
    sample once, so no other choice of samples would have more hits. Memory is committed as
    values are stored.
    """

    def __init__(self, length: int, capacity: int) -> None:
        self.memory, self.lock = mmap.mmap(-1, capacity), multiprocessing.Lock()
        # The used byte count, and then the offset and size of each value's header.
        table = np.frombuffer(mmap.mmap(-1, 16 * (length + 1)), np.int64).reshape(-1, 2)
        self.used_bytes, self.headers = table[0, :1], table[1:]

    def get(self, index: int) -> Any:
        """Return the value, with read-only views of the shared memory as its arrays, or None."""
        with self.lock:
            offset, size = self.headers[index].tolist()
        if not size:
            return None
        memory = memoryview(self.memory).toreadonly()
        content, spans = pickle.loads(memory[offset : offset + size])
        return pickle.loads(content, buffers=[memory[start:end] for start, end in spans])

    def put(self, index: int, value: Any) -> None:
        """Store `value`, unless the index has one or the cache is full."""
        buffers: list[pickle.PickleBuffer] = []
        content = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        chunks = [buffer.raw() for buffer in buffers]
        with self.lock:
            end, spans = int(self.used_bytes[0]), []
            for chunk in chunks:
                start = -(-end // ALIGNMENT) * ALIGNMENT
                spans.append((start, end := start + len(chunk)))
            header = pickle.dumps((content, spans))
            if self.headers[index, 1] or end + len(header) > len(self.memory):
                return
            for chunk, span in zip(chunks, spans, strict=True):
                self.memory[slice(*span)] = chunk
            self.memory[end : end + len(header)] = header
            self.headers[index], self.used_bytes[0] = (end, len(header)), end + len(header)


class CachedLoad(BaseTransform):
    """Runs `loaders` once for each `sample_idx`, and `transforms` on every call.

    The transforms read the shared arrays in place, so a crop never copies the whole image.
    """

    def __init__(
        self, loaders: Sequence[Callable], transforms: Sequence[Callable], cache: SharedCache
    ) -> None:
        self.loaders, self.transforms, self.cache = loaders, transforms, cache

    def transform(self, results: ResultsDict) -> ResultsDict:
        if loaded := self.cache.get(results["sample_idx"]):
            results |= loaded
        else:
            inputs = {key: value for key, value in results.items() if key != "seg_fields"}
            for load in self.loaders:
                results = load(results)
            loaded = {key: value for key, value in results.items() if inputs.get(key) is not value}
            self.cache.put(results["sample_idx"], loaded)
        for transform in self.transforms:
            results = transform(results)
        for key in ("img", *results["seg_fields"]):
            results[key] = np.require(results[key], requirements="W")
        return results


def cache_decoded_samples(dataset: Any, capacity: int) -> None:
    """Replace the loading transforms at the start of `dataset`'s pipeline with a `CachedLoad`."""
    steps = getattr(getattr(dataset, "pipeline", None), "transforms", [])
    loaders = list(takewhile(lambda step: type(step) in _LOADERS, steps))
    if loaders and capacity:
        rest = steps[len(loaders) :]
        transforms = list(takewhile(lambda step: type(step) in _READ_ONLY_TRANSFORMS, rest))
        cached = CachedLoad(loaders, transforms, SharedCache(len(dataset), capacity))
        steps[: len(loaders) + len(transforms)] = [cached]
