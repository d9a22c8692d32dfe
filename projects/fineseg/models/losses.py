"""Losses. Subclasses of `SoftLoss` take one channel of logits and targets in [0, 1]."""

from functools import partial

import torch
import torch.nn.functional as F
from mmseg.models.losses.focal_loss import py_sigmoid_focal_loss
from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.errors import UserError
from fineseg.models.layers import upcast_to_float32


class SoftLoss(nn.Module):
    """A base class that takes mmseg's loss arguments and reduces in fp32 over valid pixels."""

    loss_name: str

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        logits, target = upcast_to_float32(logits), target.reshape(logits.shape)
        valid_mask = (target != ignore_index).to(logits.dtype)
        target = target * valid_mask
        if weight is not None:
            valid_mask = valid_mask * weight.reshape(logits.shape)
        return self.loss_weight * self.compute_loss(logits, target, valid_mask)

    def compute_loss(self, logits: Tensor, target: Tensor, valid_mask: Tensor) -> Tensor:
        raise NotImplementedError


@MODELS.register_module()
class SoftBCELoss(SoftLoss):
    """Binary cross-entropy with soft targets, averaged over valid pixels.

    Args:
        loss_weight: The multiplier of the loss.
    """

    loss_name = "loss_bce"

    def compute_loss(self, logits: Tensor, target: Tensor, valid_mask: Tensor) -> Tensor:
        total = F.binary_cross_entropy_with_logits(logits, target, valid_mask, reduction="sum")
        return total / valid_mask.sum().clamp(min=1)


@MODELS.register_module()
class SoftIoULoss(SoftLoss):
    """One minus each image's soft IoU, with 1 added to the numerator and the denominator.

    Args:
        loss_weight: The multiplier of the loss.
    """

    loss_name = "loss_iou"

    def compute_loss(self, logits: Tensor, target: Tensor, valid_mask: Tensor) -> Tensor:
        predicted = logits.sigmoid() * valid_mask
        intersection = (predicted * target).sum((2, 3))
        union = predicted.sum((2, 3)) + (target * valid_mask).sum((2, 3)) - intersection
        return (1 - (intersection + 1) / (union + 1)).mean()


@MODELS.register_module()
class ThinPartsLoss(SoftLoss):
    """Cross-entropy on foreground pixels whose neighborhood is less than half foreground.

    A missed thin structure has few pixels but takes many clicks to correct. The loss is almost 0
    for a solid object.

    Args:
        loss_weight: The multiplier of the loss.
        window: The side length of the neighborhood, in pixels.
    """

    loss_name = "loss_thin"

    def __init__(self, loss_weight: float = 1.0, window: int = 15) -> None:
        super().__init__(loss_weight)
        self.window = window

    def compute_loss(self, logits: Tensor, target: Tensor, valid_mask: Tensor) -> Tensor:
        window, padding = self.window, self.window // 2
        foreground_fraction = F.avg_pool2d(
            F.avg_pool2d(target, (window, 1), 1, (padding, 0)), (1, window), 1, (0, padding)
        )
        weight = target * (1 - 2 * foreground_fraction).clamp(min=0) * valid_mask
        total = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
        return total / target.sum().clamp(min=1)


@MODELS.register_module()
class CentreLineLoss(SoftLoss):
    """The missed centerline pixels of thin structures, as a fraction of the foreground area.

    A gap in a thin structure has few pixels but takes several clicks to correct. The loss is
    almost 0 for a solid object.

    Args:
        loss_weight: The multiplier of the loss.
        depth: The number of erosions. Structures up to 2 × `depth` pixels wide count.
    """

    loss_name = "loss_centre_lines"

    def __init__(self, loss_weight: float = 1.0, depth: int = 4) -> None:
        super().__init__(loss_weight)
        self.depth = depth

    def compute_loss(self, logits: Tensor, target: Tensor, valid_mask: Tensor) -> Tensor:
        missed = extract_centerlines(target, self.depth) * valid_mask * (-logits).sigmoid()
        return missed.sum() / target.sum().clamp(min=1)


class PyTorchFocalLoss(nn.Module):
    """mmseg's `FocalLoss` in plain PyTorch, which fineseg's heads build instead.

    mmseg's module misreads class indices on a CPU, and requires mmcv's compiled ops on a GPU.
    """

    def __init__(
        self,
        use_sigmoid: bool = True,
        gamma: float = 2.0,
        alpha: float | list[float] = 0.5,
        reduction: str = "mean",
        class_weight: list[float] | None = None,
        loss_weight: float = 1.0,
        loss_name: str = "loss_focal",
    ) -> None:
        super().__init__()
        if not use_sigmoid:
            raise UserError("FocalLoss supports only use_sigmoid=True. Omit `use_sigmoid`.")
        self.loss_weight, self.loss_name = loss_weight, loss_name
        self.loss_function = partial(
            py_sigmoid_focal_loss,
            gamma=gamma,
            alpha=alpha,
            class_weight=class_weight,
            reduction=reduction,
        )

    def forward(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        ignore_mask = target == ignore_index
        valid_mask = ~ignore_mask if weight is None else weight * ~ignore_mask
        tensors = logits, to_one_hot(logits, target, ignore_mask)
        flattened = (tensor.movedim(1, -1).flatten(0, -2) for tensor in tensors)
        return self.loss_weight * self.loss_function(
            *flattened, valid_mask=valid_mask.reshape(-1, 1)
        )


def to_one_hot(logits: Tensor, target: Tensor, ignore_mask: Tensor) -> Tensor:
    """Convert an N×H×W `target` to the shape of `logits`, with 0 where `ignore_mask` is True."""
    labels = target.masked_fill(ignore_mask, 0)
    if logits.shape[1] == 1:
        return labels[:, None].to(logits.dtype)
    one_hot = F.one_hot(labels, logits.shape[1]).movedim(-1, 1)
    return (one_hot * ~ignore_mask[:, None]).to(logits.dtype)


def extract_centerlines(mask: Tensor, depth: int) -> Tensor:
    """Return the skeleton of the parts of an N×1×H×W `mask` up to 2 × `depth` pixels wide.

    It is the union of the pixels that an opening removes from `mask` and from each erosion of it.
    """
    centerlines = torch.zeros_like(mask)
    for _ in range(depth):
        eroded = -_dilate(-mask)
        centerlines = torch.maximum(centerlines, mask - _dilate(eroded))
        mask = eroded
    return centerlines


def _dilate(mask: Tensor) -> Tensor:
    """Dilate with a 3×3 cross. A square would underestimate the width of diagonal lines."""
    return torch.maximum(
        F.max_pool2d(mask, (3, 1), 1, (1, 0)), F.max_pool2d(mask, (1, 3), 1, (0, 1))
    )
