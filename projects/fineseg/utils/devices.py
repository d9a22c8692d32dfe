"""Device selection. A device is resolved once, and passed on as "cpu" or "cuda:N"."""

import re
from importlib.util import find_spec
from pathlib import Path

from fineseg.errors import UserError

CPU = "cpu"
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "C:/")


def resolve_device(requested: str | None = None) -> str:
    """Return `requested`, or by default the current GPU or the CPU. Imports torch lazily."""
    if requested == CPU:
        return CPU
    gpu_count = _count_usable_gpus()
    if requested is None and not gpu_count:
        return CPU
    if requested in (None, "cuda") and gpu_count:
        import torch

        # Include the index, since a bare "cuda" means GPU 0 in other threads.
        return f"cuda:{torch.cuda.current_device()}"
    choices = [CPU]
    if gpu_count:
        choices += ["cuda", *(f"cuda:{index}" for index in range(gpu_count))]
    if requested is None or requested not in choices:
        raise UserError(
            f"There is no device {requested!r} here. Choose from: {', '.join(choices)}."
        )
    return requested


def is_gpu(device: str) -> bool:
    return device != CPU


def describe_device(device: str) -> str:
    """Return the name of `device` for log messages."""
    if not is_gpu(device):
        return "the CPU"
    import torch

    return f"{device} ({torch.cuda.get_device_name(device)})"


def is_out_of_memory(error: BaseException) -> bool:
    """Match by message, since torch, cuDNN, cuBLAS and OpenCV share no exception class."""
    pattern = "out of memory|can't allocate memory|ALLOC_FAILED|Insufficient memory"
    return isinstance(error, MemoryError) or bool(re.search(pattern, str(error)))


def _count_usable_gpus() -> int:
    if not any(Path(path).exists() for path in _GPU_DRIVERS) or not find_spec("torch"):
        return 0
    import torch

    # `device_count` alone also counts GPUs whose driver is too old for this torch.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
