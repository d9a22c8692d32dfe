"""CPU and rank counts, thread pools, and the garbage collector's settings."""

import atexit
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_LAUNCHER_ENV_VARS = {
    "pytorch": ("RANK", "WORLD_SIZE"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
}


def get_cpu_count() -> int:
    """Return the number of cores available to this process, which a scheduler may limit."""
    return os.process_cpu_count() or 1


def is_main_rank(launcher: str) -> bool:
    """Return True on rank 0. Reads the environment, so it needs no process group."""
    return launcher == "none" or os.environ.get(_LAUNCHER_ENV_VARS[launcher][0], "0") == "0"


def get_launcher_world_size(launcher: str) -> int:
    return 1 if launcher == "none" else int(os.environ.get(_LAUNCHER_ENV_VARS[launcher][1], 1))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Like `map`, but in `workers` threads, prefetching at most two items per worker."""
    with ThreadPoolExecutor(workers) as pool:
        # `buffersize` excludes the item being awaited. Closing the iterator cancels pending items.
        yield from pool.map(function, items, buffersize=2 * workers - 1)


@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Raise the garbage collector's threshold, and skip the collection at exit.

    Importing Numba creates many objects and no garbage. Scanning them for cycles would take over a
    third of a short run.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
