"""Conversion of a segmentor for inference: Conv-BN fusion and built-in input normalization."""

import copy
import inspect
from annotationlib import Format
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.models.backbones import EXAMPLE_INPUT_SIZE

_STANDARD_NORM_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward)


def fuse_conv_bn[Model: nn.Module](model: Model, run_example: Callable[[Model], object]) -> Model:
    """Return a channels-last copy of `model` with each BatchNorm fused into its convolution.

    `run_example` calls a model on an example input. The fusible pairs are found by tracing that
    call, so any architecture works. A module's `deploy()` can return a faster equivalent module.
    """
    model = convert_modules(copy.deepcopy(model).eval().requires_grad_(False), "deploy")
    model.eval().requires_grad_(False)
    for conv, norm in _find_fusible_pairs(model, run_example):
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps,
            norm.weight, norm.bias,
        )  # fmt: skip
        replacement = nn.Sequential(norm.drop, norm.act) if _is_norm_act(norm) else nn.Identity()
        replace_module(model, norm, replacement.eval())
    return to_channels_last(model)


def convert_modules(model: nn.Module, method_name: str) -> Any:
    """Replace each module, children first, with the result of its method `method_name`."""

    @cache  # a module with two parents stays shared
    def convert(module: nn.Module) -> nn.Module:
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = convert(child)
        replacement = (
            getattr(module, method_name)() if _has_conversion_method(module, method_name) else None
        )
        return replacement if isinstance(replacement, nn.Module) else module

    converted = convert(model)
    convert.cache_clear()  # a reference cycle would keep the model until garbage collection
    return converted


def to_channels_last[Model: nn.Module](model: Model) -> Model:
    convs = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not any(map(_is_unsafe_in_channels_last, convs)):
        for conv in convs:
            conv.weight.data = conv.weight.data.to(memory_format=torch.channels_last)
    return model


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    for parent in model.modules():
        for name, child in parent._modules.items():
            if child is old:
                parent._modules[name] = new


def encode_decode(model: Any, images: Tensor) -> Tensor:
    size = images.shape[2:]
    return model.encode_decode(images, [{"img_shape": size, "ori_shape": size}])


def fuse_segmentor(model: Any) -> Any:
    """Return a fused copy of `model` for inference, without the auxiliary head."""
    example = next(model.parameters()).new_zeros(1, 3, EXAMPLE_INPUT_SIZE, EXAMPLE_INPUT_SIZE)
    fused = fuse_conv_bn(model, lambda module: encode_decode(module, example))
    fused.auxiliary_head = None
    return fused


class InferenceNetwork(nn.Module):
    """Maps N×H×W×3 RGB values in [0, 255] to logits, with one channel for a binary model."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, metadata: ModelMetadata) -> None:
        super().__init__()
        self.model: Any = model
        self.description = metadata
        preprocessing = metadata.preprocessing
        self.register_buffer("mean", torch.tensor(preprocessing.mean).float()[:, None, None])
        self.register_buffer("std", torch.tensor(preprocessing.std).float()[:, None, None])
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        logits = encode_decode(self.model, self.normalize(pixels))
        if self.description.is_binary and self.model.out_channels == 2:
            return logits[:, 1:] - logits[:, :1]
        return logits

    def normalize(self, pixels: Tensor) -> Tensor:
        images = pixels.float().permute(0, 3, 1, 2)  # the result is channels-last
        if self.description.preprocessing.channel_order != "RGB":
            images = images.flip(1)
        return ((images - self.mean) / self.std).to(next(self.model.parameters()).dtype)


def _has_conversion_method(module: nn.Module, method_name: str) -> bool:
    """Return True if `method_name` is a method without parameters.

    Other libraries use the same names for flags, layers and methods with parameters.
    """
    method = getattr(module, method_name, None)
    if not inspect.ismethod(method):
        return False
    # Format.STRING, because an annotation may name a type that is imported only for type checking.
    return not inspect.signature(method, annotation_format=Format.STRING).parameters


def _is_unsafe_in_channels_last(conv: nn.Conv2d) -> bool:
    """On a CPU, torch 2.14's backward pass of a narrow, strided 1×1 conv corrupts the heap."""
    is_strided_1x1 = conv.kernel_size == (1, 1) and conv.stride != (1, 1)
    return is_strided_1x1 and conv.in_channels < 16 and conv.weight.requires_grad


class _TensorUseCounter(TorchFunctionMode):
    """Counts the operations that read each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[int] = Counter()
        self.tracked_tensors: dict[int, Tensor] = {}  # the references prevent reuse of the ids

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(True for _ in _iter_tensors(result)):  # a shape query does not count as a use
            self.count_uses([args, kwargs])
        return result

    def count_uses(self, values: object) -> None:
        self.counts.update(id(x) for x in _iter_tensors(values) if id(x) in self.tracked_tensors)


def _iter_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_tensors(item)


def _find_fusible_pairs[Model: nn.Module](
    model: Model, run_example: Callable[[Model], object]
) -> list[tuple[Any, Any]]:
    """Return the (conv, BN) pairs where, in every call, only the BN uses the conv's output."""
    use_counter = _TensorUseCounter()
    outputs: defaultdict[nn.Module, list[int]] = defaultdict(list)
    inputs: defaultdict[nn.Module, list[int]] = defaultdict(list)

    def record_call(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, _BatchNorm):
            inputs[module].append(id(args[0]))
            use_counter.tracked_tensors[id(args[0])] = args[0]
        else:
            outputs[module].append(id(output))
            use_counter.tracked_tensors[id(output)] = output

    hooks = [
        module.register_forward_hook(record_call)
        for module in model.modules()
        if _is_fusible(module)
    ]
    with torch.no_grad(), use_counter:
        use_counter.count_uses(run_example(model))
    for hook in hooks:
        hook.remove()
    norm_by_input_ids = {tuple(ids): norm for norm, ids in inputs.items()}
    return [
        (conv, norm_by_input_ids[tuple(ids)])
        for conv, ids in outputs.items()
        if tuple(ids) in norm_by_input_ids and all(use_counter.counts[key] == 1 for key in ids)
    ]


def _is_norm_act(module: nn.Module) -> bool:
    """timm's `BatchNormAct2d` applies its `drop` and `act` after the normalization."""
    cls = type(module)
    return (cls.__module__, cls.__name__) == ("timm.layers.norm_act", "BatchNormAct2d")


def _is_fusible(module: nn.Module) -> bool:
    """Subclasses with an unknown `forward`, such as weight standardization, are not fusible."""
    if isinstance(module, _BatchNorm):
        has_standard_forward = type(module).forward in _STANDARD_NORM_FORWARDS
        return (has_standard_forward or _is_norm_act(module)) and module.running_mean is not None
    # mmcv's wrapper only adds support for empty tensors.
    return type(module) is nn.Conv2d or (
        type(module).__module__ == "mmcv.cnn.bricks.wrappers" and (isinstance(module, nn.Conv2d))
    )
