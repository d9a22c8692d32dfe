"""Compiling loops with Numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call, with `nogil` and an on-disk cache.

    The cache is next to the source or, if that is read-only, in the user's cache directory. Numba
    invalidates it only when the function's own file changes, so a kernel must not use kernels or
    constants from another fineseg module: they would become stale. A test enforces this.
    """
    try:
        return njit(function, nogil=True, cache=True)
    except RuntimeError:  # no writable cache directory, as in a read-only container
        return njit(function, nogil=True)
