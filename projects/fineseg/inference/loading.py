"""Loading weights as a `Predictor`."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fineseg.checkpoint.metadata import ModelMetadata, require_file
from fineseg.errors import UserError
from fineseg.inference.backends import Backend
from fineseg.inference.predictor import Predictor
from fineseg.io.files import StrPath
from fineseg.utils.devices import CPU
from fineseg.utils.stack import KNOWN_PACKAGES, check_stack, import_stack

if TYPE_CHECKING:
    from fineseg.inference.backends.selection import BackendSelector

_RELOAD_LOCK = threading.Lock()


def load(
    weights: StrPath,
    device: str | None = None,
    imports: Iterable[str] = (),
    expected_photos: int = 1,
    own_scale: bool = False,
    engine: str = "auto",
    threads: int | None = None,
    value_range: Sequence[float] | None = None,
    parallel: bool = False,
    tta: bool = False,
) -> Predictor:
    """Load a weights file, a training checkpoint or an exported ONNX file.

    Args:
        weights: A .safetensors, .pth or .onnx file.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        imports: Modules that register the model's custom components.
        expected_photos: With `parallel`, the approximate number of images.
        own_scale: Predict at native resolution, regardless of the training input size.
        engine: "auto", "openvino", "onnxruntime", "torch" or "compile". On a CPU, the first two may
            use bfloat16, and the others use fp32.
        threads: The number of CPU threads for the network. The default is one per core.
        value_range: The values of black and white in high-bit-depth images. The default is stored
            in the weights.
        parallel: Divide the cores among concurrent calls from several threads. This increases both
            throughput and latency.
        tta: Average the probabilities over 0.75, 1 and 1.25 times the input size, each with and
            without a horizontal flip. A graph with a fixed input size uses only the flip.

    Returns:
        The predictor.

    Raises:
        UserError: If the file cannot be loaded, or an argument is invalid.
    """
    path, imports = Path(weights).expanduser(), tuple(imports)
    require_file(path)
    is_exported = path.suffix == ".onnx"
    if is_exported and device not in (None, CPU):
        raise UserError(f"{path} runs on the CPU only. For {device}, use the .safetensors file.")
    if not is_exported:
        check_stack()
    elif not all(map(find_spec, ("onnx", "onnxruntime", "cv2"))):
        raise UserError(
            f'{path} needs extra packages. Run `pip install ".[onnx]"` in the checkout.'
        )
    from fineseg.inference.backends.selection import BackendSelector
    from fineseg.inference.postprocess import NonFiniteOutputError

    concurrent_images = expected_photos if parallel else 1
    selector = BackendSelector(
        engine, CPU if is_exported else device, threads, concurrent_images, tta
    )
    reload_engine = partial(
        _reload_backend,
        path.absolute(),
        _get_file_version(path),
        device=device,
        imports=imports,
        expected_photos=expected_photos,
        own_scale=own_scale,
        engine=engine,
        threads=threads,
        parallel=parallel,
        tta=tta,
    )
    try:
        if is_exported:
            loaded = _load_onnx_backend(path, own_scale, selector)
        else:
            loaded = _load_weights_backend(path, own_scale, selector, imports)
    except NonFiniteOutputError as error:
        raise UserError(f"{path}: {error}") from error
    return Predictor(*loaded, value_range, tta, reload_engine)


def _get_file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _reload_backend(path: Path, version: tuple[int, int], **options: Any) -> Backend:
    with _RELOAD_LOCK:
        return _load_cached_backend(path, version, **options)


@lru_cache(maxsize=1)  # a process pool unpickles the predictor again for each task
def _load_cached_backend(path: Path, version: tuple[int, int], **options: Any) -> Backend:
    if not path.is_file() or _get_file_version(path) != version:
        raise UserError(
            f"Cannot restore the pickled predictor: {path} was modified or removed after it was "
            "loaded. Call fineseg.load again."
        )
    return load(path, **options).engine


def _load_weights_backend(
    path: Path, native_resolution: bool, selector: BackendSelector, imports: Sequence[str]
) -> tuple[Backend, ModelMetadata]:
    from fineseg.inference.backends.cpu import UnsupportedModelError
    from fineseg.inference.onnx.graph import GraphCacheEntry

    cache = GraphCacheEntry(path, native_resolution) if selector.runtimes and not imports else None
    if cache and (graph := cache.open()):
        with suppress(UnsupportedModelError):  # a corrupt cache entry is rebuilt
            return selector.build_from_graph(graph), graph.description

    import_stack(imports)
    from fineseg.checkpoint.io import load_model
    from fineseg.models.deploy import InferenceNetwork, fuse_segmentor

    model, metadata = load_model(path, native_resolution)
    network = InferenceNetwork(fuse_segmentor(model), metadata)
    packages = {type(module).__module__.partition(".")[0] for module in network.modules()}
    if cache and packages <= KNOWN_PACKAGES:  # the cache key does not cover custom modules
        return selector.build_from_network(network, cache.store), metadata
    return selector.build_from_network(network), metadata


def _load_onnx_backend(
    path: Path, native_resolution: bool, selector: BackendSelector
) -> tuple[Backend, ModelMetadata]:
    from fineseg.inference.backends.selection import load_exported_model

    if not selector.runtimes:
        raise UserError(
            f"--engine {selector.backend_name} cannot run {path}. Use the .safetensors file."
        )
    backend, metadata = load_exported_model(path, selector)
    if native_resolution and metadata.preprocessing.size is not None:
        raise UserError(f"{path} resizes its input. For --own-scale, use the .safetensors file.")
    return backend, metadata
