"""Layers that UDUN and MPDNet share, and activation checkpointing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

ConfigType = dict[str, Any]
BATCH_NORM: ConfigType = {"type": "BN"}


def resize(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    # While tracing, sizes that are equal for the example input may differ for another input.
    if not torch.jit.is_tracing() and tuple(x.shape[2:]) == tuple(size):
        return x
    # Autocast would upcast the largest feature maps of the network to fp32.
    with torch.autocast(x.device.type, enabled=False):
        return F.interpolate(x, tuple(size), mode="bilinear", align_corners=align_corners)


def resize_like(x: Tensor, like: Tensor) -> Tensor:
    return resize(x, like.shape[2:])


def pad_symmetric_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Mirror-pad the bottom and right of `x` until its height and width divide by `multiple`.

    Replicate padding would create streaks that resemble thin structures, and torch's reflect
    padding cannot exceed the input size.
    """
    x = x.permute(0, 2, 3, 1)
    for axis in (1, 2):
        length = x.shape[axis]
        indices = torch.arange(length + -length % multiple, device=x.device) % (2 * length)
        x = x.index_select(axis, torch.minimum(indices, 2 * length - 1 - indices))
    return x.permute(0, 3, 1, 2)


def upcast_to_float32(x: Tensor) -> Tensor:
    """Return `x` in at least fp32, so that no loss is reduced in half precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def init_kaiming(conv: nn.Conv2d) -> nn.Conv2d:
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


class ConvBNReLU(ConvModule):
    """A convolution with "same" padding, followed by normalization and ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        norm_cfg: ConfigType,
        dilation: int = 1,
        **conv_kwargs: int,
    ) -> None:
        padding = dilation * (kernel_size // 2)
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            padding=padding,
            dilation=dilation,
            norm_cfg=norm_cfg,
            **conv_kwargs,
        )

    def init_weights(self) -> None:
        init_kaiming(self.conv)

    def apply_norm(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm(x)


class UpsampleConvBNReLU(ConvBNReLU):
    """Upsampling and a 1×1 block. The convolution commutes with resizing, so it runs first."""

    def __init__(self, in_channels: int, out_channels: int, norm_cfg: ConfigType) -> None:
        super().__init__(in_channels, out_channels, 1, norm_cfg)

    def forward(self, x: Tensor, like: Tensor) -> Tensor:
        x = self.conv(x)
        if _is_affine(self.norm):  # an affine norm also commutes with resizing
            return self.activate(resize_like(self.apply_norm(x), like))
        return self.activate(self.norm(resize_like(x, like)))

    def as_published(self) -> nn.Module:
        return UpsampleThenConv(self)


class UpsampleThenConv(nn.Module):
    """An `UpsampleConvBNReLU` in the papers' order, with the convolution at the larger size."""

    def __init__(self, block: UpsampleConvBNReLU) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, like: Tensor) -> Tensor:
        return self.block(resize_like(x, like), like)


@contextmanager
def checkpoint_activations(module: nn.Module) -> Iterator[None]:
    """Make each `ConvModule` in `module` store only its inputs. Gradients are unchanged."""
    blocks = [submodule for submodule in module.modules() if isinstance(submodule, ConvModule)]
    for block in blocks:
        context_fn = partial(_create_checkpoint_contexts, block)
        block.forward = partial(
            checkpoint,
            block.forward,
            use_reentrant=False,
            context_fn=context_fn,
            preserve_rng_state=False,
        )
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


@contextmanager
def preserve_buffers(module: nn.Module) -> Iterator[None]:
    """Restore `module`'s buffers on exit, so that an extra pass does not update `running_mean`."""
    saved_buffers = [buffer.clone() for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(module.buffers(), saved_buffers, strict=True):
            buffer.copy_(value)


def _is_affine(norm: nn.Module | None) -> bool:
    """Return True if `norm` uses no input statistics, which would depend on the input size."""
    if isinstance(norm, _BatchNorm):
        return not norm.training and norm.running_mean is not None
    return norm is None or isinstance(norm, nn.Identity)


def _create_checkpoint_contexts(block: nn.Module) -> tuple[object, object]:
    return nullcontext(), preserve_buffers(block)
