"""Measuring time, memory, multiply-adds and dispatched operators."""

import platform
import statistics
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from fineseg.utils.concurrency import get_cpu_count
from fineseg.utils.devices import is_gpu

Job = Callable[[], object]
Device = str | torch.device

_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NO_KERNEL_OPS = {
    "_unsafe_view",
    "promote_types",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def describe_hardware(device: Device) -> str:
    if is_gpu(str(device)):
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{get_cpu_count()} cores of {names[0] if names else platform.machine()}"


def measure_median_seconds(job: Job, device: Device, runs: int = 5, seconds: float = 1) -> float:
    """Return the median duration of `job`, after one warm-up call."""
    job()
    return measure_interleaved_medians({"": job}, device, runs, seconds)[""]


def measure_interleaved_medians(
    jobs: Mapping[str, Job], device: Device, runs: int, seconds: float
) -> dict[str, float]:
    """Return each job's median seconds, interleaved for at least `runs` rounds and `seconds`."""

    def read_clock() -> float:
        if is_gpu(str(device)):
            torch.cuda.synchronize(device)
        return time.perf_counter()

    times: dict[str, list[float]] = {name: [] for name in jobs}
    round_count, end = 0, read_clock() + seconds
    while jobs and (round_count < runs or read_clock() < end):
        round_count += 1
        for name, job in jobs.items():
            start = read_clock()
            job()
            times[name].append(read_clock() - start)
    return {name: statistics.median(durations) for name, durations in times.items()}


def count_multiply_adds(job: Job) -> int:
    """Count the multiply-adds of convolutions and matrix products, as both papers do."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        job()
    return counter.get_total_flops() // 2


def measure_peak_bytes(job: Job, device: Device) -> int:
    """Return the peak memory of the tensors that `job` allocates."""
    if is_gpu(str(device)):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    with _PeakMemoryTracker() as tracker:
        job()
    return tracker.peak


class _PeakMemoryTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_storages = _collect_storages([args, kwargs])
        for address, storage in _collect_storages(result).items():
            if address not in input_storages and address not in self.sizes:
                self.sizes[address] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, address, None)
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def _collect_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = [tensor for tensor in tree_flatten(values)[0] if isinstance(tensor, torch.Tensor)]
    return {
        storage.data_ptr(): storage for storage in (tensor.untyped_storage() for tensor in tensors)
    }


class OperatorCounter(TorchDispatchMode):
    """A context manager that counts dispatched operators, which approximate GPU kernel launches.

    Attributes:
        operators: Calls by name, without views and allocations.
        synchronizations: Calls that read a value, have a data-dependent shape, or copy between
            devices. Each one blocks the host on a GPU, and cannot be part of a CUDA graph.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        self.synchronizations: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not (func.is_view or name in _NO_KERNEL_OPS or func.namespace in ("profiler", "prim")):
            self.operators[name] += 1
        devices = {leaf.device for leaf in tree_leaves([args, result]) if isinstance(leaf, Tensor)}
        is_upload = name == "lift_fresh"  # `torch.tensor`, from Python values
        if is_upload or len(devices) > 1 or _SYNCHRONIZING_TAGS.intersection(func.tags):
            self.synchronizations[name] += 1
        return result
