"""The PyTorch backends: fp32 on a CPU, and fp16 with CUDA graphs on a GPU."""

import copy
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from fineseg.errors import UserError
from fineseg.inference.backends.cpu import UnsupportedModelError, prepare_input
from fineseg.inference.postprocess import Logits, NonFiniteOutputError
from fineseg.models.deploy import InferenceNetwork
from fineseg.models.layers import resize
from fineseg.models.postprocess import compute_confidence, postprocess_logits, to_probabilities
from fineseg.ops.cuda_graphs import GraphRecorder
from fineseg.utils.devices import describe_device
from fineseg.utils.profiling import OperatorCounter

TensorFunction = Callable[[Tensor], Any]
TRITON_ENV_VAR = "FINESEG_TRITON"
BYTES_PER_BATCH_PIXEL = 2000  # GPU memory: about four times what the largest fineseg network uses
MAX_GRAPHS = 4  # each holds its own activations; further input sizes run eagerly


class TorchRuntime:
    precision, streams = "fp32", 1

    def __init__(self, network: InferenceNetwork, compiled: bool = False) -> None:
        self.name = "torch.compile" if compiled else "PyTorch"
        is_dynamic = not network.description.fixed_size
        self.network = compile_frozen(network, is_dynamic) if compiled else network

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray) -> Logits:
        return Logits(self.network(torch.tensor(pixels))[0].numpy())


def compile_frozen(function: Callable[[Tensor], Any], dynamic: bool) -> Callable[[Tensor], Any]:
    """Compile `function` with constant weights. The first call may take minutes."""
    from torch._dynamo.exc import TorchDynamoException
    from torch._inductor import config

    compiled = torch.compile(function, dynamic=dynamic)

    def run(pixels: Tensor) -> Any:
        try:
            with config.patch(freezing=True):  # a new input size triggers recompilation
                return compiled(pixels)
        except TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedModelError(
                f"torch.compile failed: {cause}. Use another --engine."
            ) from error

    return run


class CapturedGraph:
    """A CUDA graph of `function` for one input shape. Each call overwrites the last output."""

    def __init__(self, function: TensorFunction, example: Tensor) -> None:
        self.function = function  # the graph holds only the addresses of its weights
        self.input, recorder = example.clone(), GraphRecorder()
        recorder.warm_up(partial(function, self.input))
        self.graph, self.output = recorder.capture(partial(function, self.input))

    def __call__(self, x: Tensor) -> Any:
        self.input.copy_(x)
        self.graph.replay()
        return self.output


class CudaGraphCache:
    """Captures `function` as a CUDA graph per input shape, unless it synchronizes with the host.

    If given, `compiled` is a faster equivalent that runs instead of `function`.
    """

    def __init__(
        self, function: TensorFunction, triton: bool = False, compiled: TensorFunction | None = None
    ) -> None:
        self.eager, self.function, self.triton = function, compiled or function, triton
        self.graphs_by_shape: dict[torch.Size, TensorFunction] = {}

    def __call__(self, x: Tensor) -> Any:
        if x.shape not in self.graphs_by_shape and len(self.graphs_by_shape) < MAX_GRAPHS:
            self.graphs_by_shape[x.shape] = self._capture_graph(x)
        return self.graphs_by_shape.get(x.shape, self.function)(x)

    def _capture_graph(self, x: Tensor) -> TensorFunction:
        if requires_host_sync(self.eager, x):
            return self.function
        if not self.triton:
            return CapturedGraph(self.function, x)
        from fineseg.ops.kernels.fusion import fuse_graph, trace_function

        return CapturedGraph(fuse_graph(trace_function(self.function, x)), x)


def requires_host_sync(function: TensorFunction, x: Tensor) -> bool:
    """Return True if `function` reads tensor values on the host or copies between devices.

    For example, mmseg's sliding-window inference does.
    """
    with OperatorCounter() as counter:
        function(x)
    return bool(counter.synchronizations)


def convert_to_fp16(network: InferenceNetwork, device: torch.device) -> InferenceNetwork:
    fp16_network = copy.deepcopy(network)
    for module in fp16_network.model.modules():  # the input mean and std stay in fp32
        if not isinstance(module, _BatchNorm):  # `running_var` may overflow fp16
            module._apply(lambda x: x.half() if x.is_floating_point() else x, recurse=False)
    return fp16_network.to(device)


def can_use_triton(device: str) -> bool:
    """Return True if Triton is installed and `device` has compute capability 8.0 or higher.

    On an older GPU the kernels compile without tensor cores, and are slower than cuDNN.
    """
    return bool(find_spec("triton")) and torch.cuda.get_device_capability(device) >= (8, 0)


def is_triton_enabled(device: str) -> bool:
    is_requested = os.environ.get(TRITON_ENV_VAR) == "1"
    if is_requested and not can_use_triton(device):
        raise UserError(
            f"{TRITON_ENV_VAR}=1 needs the triton package and a GPU of compute capability 8 or "
            "more. Unset it."
        )
    return is_requested


class CudaBackend:
    precision = "fp16"
    in_flight = 2  # one image is preprocessed while the other runs
    batch_size = 8
    is_scalable = True

    def __init__(
        self, network: InferenceNetwork, device: str, compiled: bool, triton: bool
    ) -> None:
        self.description, self.device = network.description, torch.device(device)
        self.triton = triton and not compiled
        name = "torch.compile" if compiled else "PyTorch"
        self.summary = f"{name} in fp16 on {describe_device(device)}"
        self.lock = threading.Lock()
        self.max_batch_pixels = torch.cuda.mem_get_info(self.device)[0] // BYTES_PER_BATCH_PIXEL
        with self._acquire_device():
            self.fp32_network, fp16_network = network, convert_to_fp16(network, self.device)
            compiled_network = (
                compile_frozen(fp16_network, not self.description.fixed_size) if compiled else None
            )
            self.logits = CudaGraphCache(fp16_network, self.triton, compiled_network)

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        return self.predict_batch([rgb], with_confidence=False)[0][0]

    def predict_with_confidence(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        class_indices, confidence = self.predict_batch([rgb], with_confidence=True)[0]
        return class_indices, confidence

    def compute_probabilities(
        self, rgb: np.ndarray, size: Sequence[int], scale: float = 1
    ) -> np.ndarray:
        pixels = prepare_input(rgb, self.description, scale)
        with self._acquire_device():
            uploaded = torch.tensor(pixels, device=self.device)
            logits = self.logits(uploaded)
            if not logits.isfinite().all():
                logits = self._run_in_fp32(uploaded)
            logits = resize(logits.float(), size, self.description.align_corners)
            return to_probabilities(logits)[0].cpu().numpy()

    def predict_batch(
        self, images: Sequence[np.ndarray], with_confidence: bool
    ) -> list[list[np.ndarray]]:
        indices_by_size = defaultdict(list)
        for index, rgb in enumerate(images):
            size = self.description.preprocessing.get_input_size(*rgb.shape[:2])
            indices_by_size[size].append(index)
        results: dict[int, list[np.ndarray]] = {}
        for size, indices in indices_by_size.items():
            fits_in_memory = self.batch_size * math.prod(size) <= self.max_batch_pixels
            while indices:
                # Only full batches and single images, since each batch size needs its own graph.
                count = self.batch_size if fits_in_memory and len(indices) >= self.batch_size else 1
                batch, indices = indices[:count], indices[count:]
                outputs = self._run_batch([images[index] for index in batch], with_confidence)
                results.update(zip(batch, outputs, strict=True))
        return [results[index] for index in range(len(images))]

    def _run_batch(self, images: list[np.ndarray], with_confidence: bool) -> list[list[np.ndarray]]:
        # Resize on the calling thread, so that only a few megabytes per image are uploaded.
        pixels = np.concatenate([prepare_input(rgb, self.description) for rgb in images])

        def postprocess(logits: Tensor, rgb: np.ndarray) -> list[Tensor]:
            outputs = [
                postprocess_logits(logits[None], rgb.shape[:2], self.description, self.triton)
            ]
            if with_confidence:
                outputs.append(compute_confidence(logits[None], rgb.shape[:2], self.description))
            return outputs

        with self._acquire_device():
            uploaded = torch.from_numpy(pixels).to(self.device)
            logits = self.logits(uploaded)
            is_finite = logits.isfinite().flatten(1).all(1)
            results = [postprocess(*pair) for pair in zip(logits, images, strict=True)]
            # Read `is_finite` last, so that the GPU never waits for the host.
            for index in np.flatnonzero(~is_finite.cpu().numpy()).tolist():
                fp32_logits = self._run_in_fp32(uploaded[index : index + 1])[0]
                results[index] = postprocess(fp32_logits, images[index])
            return [[output[0].cpu().numpy() for output in outputs] for outputs in results]

    def _run_in_fp32(self, pixels: Tensor) -> Tensor:
        """Rerun an input that overflows fp16. The fp32 weights move to the GPU on first use."""
        logits = self.fp32_network.to(self.device)(pixels)
        if not logits.isfinite().all():
            raise NonFiniteOutputError
        return logits

    @contextmanager
    def _acquire_device(self) -> Iterator[None]:
        # A tensor created in the caller's inference mode cannot be modified outside it.
        with (
            self.lock,
            torch.cuda.device(self.device),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
