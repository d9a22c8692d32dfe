"""`InferenceGraph`, its on-disk cache, and helpers that the ONNX runtimes share."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.errors import UserError
from fineseg.inference.postprocess import Logits, Size, resize_bilinear
from fineseg.io.files import compute_file_digest, get_cache_dir, write_bytes
from fineseg.utils import stack

# Odd and even, wide and tall, so that one exposes a size or branch that tracing made constant.
PROBE_SIZES = ((161, 203), (256, 128))
FP32_TOLERANCE = 1e-3

MAX_CACHED_GRAPHS = 8


@dataclass(frozen=True)
class InferenceGraph:
    """An ONNX graph from 1×H×W×3 uint8 to 1×h×w×C logits, followed by `Logits.resize_sizes`."""

    content: Path | bytes  # a path is in the cache, where a runtime may add files
    description: ModelMetadata
    traced_size: Size | None = None  # the input size, if it was traced for only one
    int8: bool = False
    is_multiscale: bool = False  # TTA also runs it at sizes other than `description.fixed_size`

    @property
    def fixed_size(self) -> Size | None:
        """The input size, or None if it depends on the image."""
        return self.traced_size or (None if self.is_multiscale else self.description.fixed_size)

    def generate_probe_inputs(self) -> list[np.ndarray]:
        return [
            generate_probe_image(size)[None]
            for size in ([self.traced_size] if self.traced_size else PROBE_SIZES)
        ]


def generate_probe_image(size: Size) -> np.ndarray:
    """Return a deterministic test image of multi-scale luminance noise and weak color noise."""
    rng, image = np.random.default_rng(0), np.full((*size, 3), 120, np.float32)
    for grid_size, std in ((4, 35), (16, 18), (96, 9)):
        noise = rng.normal(0, std, (grid_size, grid_size, 1))
        noise = noise + rng.normal(0, std / 3, (grid_size, grid_size, 3))
        image += resize_bilinear(noise.astype(np.float32), size)
    return image.clip(0, 255).astype(np.uint8)


def parse_graph_outputs(outputs: Sequence[np.ndarray], pixels: np.ndarray) -> Logits:
    values, *resize_sizes = outputs
    sizes = [size[-2:].tolist() for size in resize_sizes]
    return Logits(values[0].transpose(2, 0, 1), sizes, pixels.shape[1:3] if resize_sizes else None)


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the L2 norm of the difference, divided by that of `expected`."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-9))


@contextmanager
def translate_runtime_errors() -> Iterator[None]:
    """Re-raise an ONNX Runtime or OpenVINO error as `MemoryError` or `RuntimeError`.

    ONNX Runtime's errors share no base class, and neither runtime raises `MemoryError`.
    """
    try:
        yield
    except Exception as cause:
        is_out_of_memory = re.search("Failed to allocate|bad.alloc", str(cause))
        error_type = (
            MemoryError if is_out_of_memory or isinstance(cause, MemoryError) else RuntimeError
        )
        raise error_type(str(cause).strip()) from cause


class GraphCacheEntry:
    """A cache directory, keyed by all of the graph's dependencies so that it is never stale.

    The key covers `stack.KNOWN_PACKAGES`: first-party packages by source, and others by version.
    """

    def __init__(self, weights: Path, native_resolution: bool) -> None:
        dependencies = compute_file_digest(weights), native_resolution, stack.get_stack_versions()
        key = hashlib.sha256(repr(dependencies).encode())
        for path in _list_source_files():
            key.update(path.read_bytes())
        self.directory = get_cache_dir() / "graphs" / key.hexdigest()
        self.graph_path = self.directory / "graph.onnx"
        self.info_path = self.directory / "facts.json"

    def open(self) -> InferenceGraph | None:
        with suppress(OSError, ValueError, KeyError, TypeError, UserError):  # missing or corrupt
            info = json.loads(self.info_path.read_bytes())
            description = ModelMetadata.from_json(info["description"], self.info_path)
            if self.graph_path.stat().st_size == info["bytes"]:
                with suppress(OSError):
                    self.directory.touch()  # for LRU eviction
                return InferenceGraph(self.graph_path, description, info["only_size"], info["int8"])
        return None

    def store(self, graph: InferenceGraph) -> InferenceGraph:
        """Cache `graph` and return its file-backed copy, or `graph` itself if writing fails."""
        assert isinstance(graph.content, bytes)
        info = {
            "description": graph.description.to_json(),
            "bytes": len(graph.content),
            "only_size": graph.traced_size,
            "int8": graph.int8,
        }
        if not (
            write_cache_file(self.graph_path, graph.content)
            and write_cache_file(self.info_path, json.dumps(info).encode())
        ):
            return graph
        with suppress(OSError):
            _prune_cache(self.directory.parent)
        return replace(graph, content=self.graph_path)


def write_cache_file(path: Path, content: bytes) -> bool:
    """Return True if `path` was written. A failed cache write is not an error."""
    with suppress(OSError):
        write_bytes(path, content)
        return True
    return False


def _prune_cache(cache_directory: Path) -> None:
    """Remove the least recently used entries, but no other files in `$FINESEG_CACHE`."""
    entries = cache_directory.glob("[0-9a-f]" * 64 + "*")
    for entry in sorted(entries, key=lambda path: -path.stat().st_mtime)[MAX_CACHED_GRAPHS:]:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _list_source_files() -> Iterator[Path]:
    for package in stack.FIRST_PARTY_PACKAGES:
        spec = find_spec(package)
        assert spec is not None and spec.origin is not None
        yield from sorted(Path(spec.origin).parent.rglob("*.py"))
