"""Capturing CUDA graphs."""

import threading
from collections.abc import Callable
from typing import Any

import torch

_CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time per process


class GraphRecorder:
    """Captures graphs that share one stream and one memory pool. Replay them in capture order."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], object]) -> None:
        """Run `function`, since cuDNN, cuBLAS and Triton must initialize outside a capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for _ in range(2):
                function()
        torch.cuda.current_stream().wait_stream(self.stream)

    def capture(self, function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        """Return the graph and the function's result, which each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a call by another thread, such as the loader's, would abort this.
        capture_context = torch.cuda.graph(
            graph, self.pool, self.stream, capture_error_mode="thread_local"
        )
        with _CAPTURE_LOCK, capture_context:
            return graph, function()
