"""Running a training step's forward pass and losses compiled, or as CUDA graphs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.registry import HOOKS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from fineseg.engine.hooks.logging import log_to_console
from fineseg.errors import UserError
from fineseg.models.data_preprocessor import LABEL_FIELDS
from fineseg.models.layers import ConfigType, preserve_buffers
from fineseg.models.segmentor import Segmentor
from fineseg.ops.cuda_graphs import GraphRecorder
from fineseg.utils.profiling import OperatorCounter
from fineseg.utils.stack import KNOWN_PACKAGES

Losses = dict[str, Any]
LossFunction = Callable[[Tensor, list[SegDataSample]], Losses]

TRIAL_BATCH_SIZE = 2  # the minimum for BatchNorm on a 1×1 feature map
# A graph keeps its activations' memory, so validation and other batch shapes need as much again.
MAX_GRAPH_MEMORY_FRACTION = 0.4
CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")  # of `torch.compile`


def compile_loss(model: nn.Module, **options: Any) -> LossFunction:
    """Compile `model`'s forward pass and losses. `options` are passed to `torch.compile`."""

    def compute_losses(images: Tensor, data_samples: list[SegDataSample]) -> Losses:
        return EncoderDecoder.loss(model, images, data_samples)

    return torch.compile(compute_losses, **{"dynamic": False, **options})


def stack_labels(data_samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
    return {
        name: torch.stack([sample.get(name).data for sample in data_samples])
        for name in sorted(data_samples[0].keys())
    }


class TensorLoss(nn.Module):
    """Maps batched images and labels to a vector of losses, in the order of `loss_names`.

    It runs under the autocast state that was active when it was built, and the samples that it
    passes to `function` have no metainfo.
    """

    def __init__(self, model: nn.Module, function: LossFunction, device_type: str) -> None:
        super().__init__()
        self.model, self.function = model, function
        self.autocast: dict[str, Any] = {
            "device_type": device_type,
            "dtype": torch.get_autocast_dtype(device_type),
            "enabled": torch.is_autocast_enabled(device_type),
            "cache_enabled": False,  # a cached weight cast would be missing from a captured graph
        }
        self.loss_names: list[str] = []

    def forward(self, images: Tensor, labels: dict[str, Tensor]) -> Tensor:
        data_samples = [
            SegDataSample(**{name: PixelData(data=batch[index]) for name, batch in labels.items()})
            for index in range(len(images))
        ]
        with torch.autocast(**self.autocast):
            losses = self.function(images, data_samples)
        self.loss_names = list(losses)
        return torch.stack([value.mean().float() for value in losses.values()])


def can_capture(loss: TensorLoss, images: Tensor, labels: dict[str, Tensor]) -> bool:
    """Return True if forward and backward need no host synchronization and no sample metainfo."""
    parameters = [parameter for parameter in loss.parameters() if parameter.requires_grad]
    with (
        preserve_buffers(loss),
        torch.autocast(images.device.type, enabled=False),
        OperatorCounter() as counter,
    ):
        try:
            torch.autograd.grad(loss(images, labels).sum(), parameters, allow_unused=True)
        except AttributeError, KeyError:
            return False
    return not counter.synchronizations


class CapturedLoss:
    """A `TensorLoss` as one CUDA graph for each pass, for inputs of the example's shapes.

    `torch.cuda.make_graphed_callables` captures in a mode that a loader's pinning thread can
    abort, and returns gradients that the next replay overwrites.
    """

    def __init__(self, loss: TensorLoss, images: Tensor, labels: dict[str, Tensor]) -> None:
        self.loss = loss
        self.images = images.clone()
        self.labels = {name: tensor.clone() for name, tensor in labels.items()}
        parameters = {
            name: tensor for name, tensor in loss.named_parameters() if tensor.requires_grad
        }
        # Aliases, since autograd ties the parameters themselves to the stream of their first use.
        aliases: dict[str, Tensor] = {
            name: nn.Parameter(tensor.detach()) for name, tensor in parameters.items()
        }

        def forward() -> Tensor:
            return torch.func.functional_call(loss, aliases, (self.images, self.labels))

        def backward(losses: Tensor, weights: Tensor) -> Sequence[Tensor | None]:
            return torch.autograd.grad(losses, list(aliases.values()), weights, allow_unused=True)

        def run_forward_backward() -> None:
            losses = forward()
            backward(losses, torch.ones_like(losses))

        recorder = GraphRecorder()
        with torch.autocast(images.device.type, enabled=False):
            with preserve_buffers(loss):
                recorder.warm_up(run_forward_backward)
            self.forward_graph, losses = recorder.capture(forward)
            self.loss_gradients = torch.empty_like(losses)
            self.backward_graph, gradients = recorder.capture(
                lambda: backward(losses, self.loss_gradients)
            )
        self.losses = losses.detach()
        pairs = zip(parameters.values(), gradients, strict=True)
        self.parameters, self.gradients = zip(
            *(pair for pair in pairs if pair[1] is not None), strict=True
        )

    def __call__(self, images: Tensor, data_samples: list[SegDataSample]) -> Losses:
        self.images.copy_(images)
        for name, labels in self.labels.items():
            torch.stack([sample.get(name).data for sample in data_samples], out=labels)
        losses = _Replay.apply(self, *self.parameters)
        return dict(zip(self.loss.loss_names, losses.unbind(), strict=True))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: CapturedLoss, *parameters: Tensor) -> Tensor:
        ctx.captured = captured
        captured.forward_graph.replay()
        return captured.losses.clone()

    @staticmethod
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.captured.loss_gradients.copy_(loss_gradients)
        ctx.captured.backward_graph.replay()
        # Copies, so that gradients can accumulate over several replays.
        return None, *torch._foreach_mul(ctx.captured.gradients, 1)


def has_only_known_code(runner: Runner) -> bool:
    """Return True if every module and hook is from `KNOWN_PACKAGES`.

    Custom code may read the batch, or change Python state between iterations.
    """
    components: Iterable[object] = (*runner.segmentor.modules(), *runner.hooks)
    return all(
        type(component).__module__.partition(".")[0] in KNOWN_PACKAGES for component in components
    )


def uses_cuda_graph(requested: bool | None, compile_options: ConfigType | None) -> bool:
    """Default to True when compiling, unless the compile mode captures CUDA graphs itself."""
    if requested is not None:
        return requested
    return compile_options is not None and compile_options.get("mode") not in CUDA_GRAPH_MODES


class AcceleratedLoss:
    """Compiles or captures the loss for the shape of the first full batch. Others run eagerly.

    Args:
        compile_options: Arguments of `torch.compile`, or None for no compilation.
        cuda_graph: Whether to replay CUDA graphs, if the model and the GPU's memory allow it.
    """

    def __init__(
        self,
        model: nn.Module,
        batch_size: int,
        compile_options: ConfigType | None,
        cuda_graph: bool,
        log: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.model, self.batch_size, self.log = model, batch_size, log
        self.compile_options, self.cuda_graph = compile_options, cuda_graph
        self.eager: LossFunction = partial(EncoderDecoder.loss, model)
        self.function: LossFunction = self.eager
        self.shape: torch.Size | None = None

    def __call__(self, images: Tensor, data_samples: list[SegDataSample]) -> Losses:
        if self.shape is not None or len(images) < self.batch_size:
            function = self.function if images.shape == self.shape else self.eager
            return function(images, data_samples)
        self.shape = images.shape
        try:
            self._prepare(images, data_samples)
            return self.function(images, data_samples)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"torch.compile failed: {cause}. Train without --compile.") from error

    def _prepare(self, images: Tensor, data_samples: list[SegDataSample]) -> None:
        if self.compile_options is not None:
            self.log("Compiling the training step, which can take several minutes.")
            self.function = compile_loss(self.model, **self.compile_options)
        if not (self.cuda_graph and images.is_cuda):
            return
        if blocker := self._find_capture_blocker(images, data_samples):
            self.log(f"Training without a CUDA graph: {blocker}.")
        else:
            loss = TensorLoss(self.model, self.function, images.device.type)
            self.function = CapturedLoss(loss, images, stack_labels(data_samples))
            self.log("The forward and backward passes replay as CUDA graphs.")

    def _find_capture_blocker(self, images: Tensor, samples: list[SegDataSample]) -> str | None:
        if unknown_fields := set(samples[0].keys()) - set(LABEL_FIELDS):
            return f"the samples have the field {min(unknown_fields)}"
        loss, device = TensorLoss(self.model, self.eager, images.device.type), images.device
        trial_images = images[:TRIAL_BATCH_SIZE]
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            if not can_capture(loss, trial_images, stack_labels(samples[:TRIAL_BATCH_SIZE])):
                return "a layer or loss of this model reads values on the host"
        trial_bytes = torch.cuda.max_memory_allocated(device) - allocated
        torch.cuda.empty_cache()
        required_bytes = trial_bytes * len(images) / len(trial_images)
        if required_bytes > MAX_GRAPH_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
            return f"it needs {required_bytes / 2**30:.1f} GiB, too much of the free GPU memory"
        return None


@HOOKS.register_module()
class AccelerationHook(Hook):
    """Applies the config's `compile` and `cuda_graph` to a `Segmentor`."""

    def before_train(self, runner: Runner) -> None:
        self.loss_function: AcceleratedLoss | None = None
        options = runner.cfg.get("compile")
        options = dict(options) if isinstance(options, dict) else {} if options else None
        requested = runner.cfg.get("cuda_graph")
        is_safe = runner.world_size == 1 and (requested or has_only_known_code(runner))
        cuda_graph = is_safe and uses_cuda_graph(requested, options)
        if isinstance(runner.segmentor, Segmentor) and (options is not None or cuda_graph):
            loader = runner.train_dataloader
            batch_size = min(loader.batch_size or 1, len(loader.sampler))
            log = partial(log_to_console, runner.logger)
            self.loss_function = AcceleratedLoss(
                runner.segmentor, batch_size, options, cuda_graph, log
            )

    # The attribute is set only during a step, since other hooks deep-copy the model.
    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self.loss_function:
            runner.segmentor.loss_function = self.loss_function

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self.loss_function:
            runner.segmentor.loss_function = None

    def after_train(self, runner: Runner) -> None:
        self.loss_function = None  # frees the graphs' memory
