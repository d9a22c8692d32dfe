"""Adapters that let fineseg's heads train with any of mmseg's losses.

mmseg's losses expect different inputs. Some apply a softmax, which is constant on one channel,
and some accept only one channel. A logit z and the pair (0, z) give the same probability, so the
logits are converted to the form that each loss expects.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.models import losses as mmseg_losses
from mmseg.models.losses.huasdorff_distance_loss import HuasdorffDisstanceLoss
from mmseg.models.losses.kldiv_loss import KLDivLoss
from mmseg.models.losses.lovasz_loss import lovasz_hinge
from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.errors import UserError
from fineseg.models.layers import ConfigType
from fineseg.models.losses import PyTorchFocalLoss, SoftLoss, to_one_hot
from fineseg.ops.masks import FOREGROUND_THRESHOLD_UINT8

BACKGROUND_LOGIT = -50.0


def replace_focal_loss(loss_cfg: Any) -> Any:
    if isinstance(loss_cfg, list | tuple):
        return [replace_focal_loss(cfg) for cfg in loss_cfg]
    is_focal = loss_cfg["type"] in ("FocalLoss", "mmseg.FocalLoss", mmseg_losses.FocalLoss)
    return {**loss_cfg, "type": PyTorchFocalLoss} if is_focal else loss_cfg


def build_losses(loss_cfg: ConfigType | Sequence[ConfigType]) -> nn.Module:
    """Build one loss or a `ModuleList` of losses, as mmseg builds `loss_decode`."""
    loss_cfg = replace_focal_loss(loss_cfg)
    if isinstance(loss_cfg, dict):
        return MODELS.build(loss_cfg)
    return nn.ModuleList(map(MODELS.build, loss_cfg))


def to_module_list(modules: Any) -> list[Any]:
    """Return `modules` as a list. mmseg stores None, a single module or a `ModuleList`."""
    if isinstance(modules, nn.ModuleList):
        return list(modules)
    return [] if modules is None else [modules]


def check_loss(loss: nn.Module, head: nn.Module, channels: int) -> None:
    """Raise `UserError` if `apply_loss` cannot adapt `loss` to `channels` channels of logits."""
    message_prefix = f"{type(loss).__name__} cannot train {type(head).__name__}"
    if isinstance(loss, KLDivLoss | mmseg_losses.SiLogLoss) or getattr(loss, "use_mask", False):
        raise UserError(
            f"{message_prefix}: its target is another network's output, a depth map or instance "
            "masks, not class labels. Use a loss such as CrossEntropyLoss or DiceLoss."
        )
    if channels > 2 and _expects_single_channel(loss):
        raise UserError(
            f"{message_prefix}: it supports only binary segmentation, but there are {channels} "
            "classes. Use a loss such as CrossEntropyLoss or DiceLoss."
        )


def check_mmseg_head(head: Any) -> None:
    """Raise `UserError` if `head` has one output channel and a loss or sampler that needs two.

    mmseg's heads pass the channel unchanged, so training would fail silently.
    """
    if getattr(head, "out_channels", None) != 1:
        return
    sampler = getattr(head, "sampler", None)
    for part in [*to_module_list(getattr(head, "loss_decode", None)), sampler]:
        if _uses_softmax(part) or getattr(part, "thresh", None) is not None:
            cause = "applies a softmax, which is always 1 on one channel"
        elif isinstance(part, mmseg_losses.DiceLoss):
            cause = "would treat that channel as the background"
        else:
            continue
        raise UserError(
            f"{type(head).__name__} has one output channel, but its {type(part).__name__} {cause}. "
            'Set num_classes=2 and out_channels=2, or use only dict(type="CrossEntropyLoss", '
            "use_sigmoid=True)."
        )


def apply_loss(
    loss: Any, logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> Tensor:
    """Compute `loss`. `target` is N×H×W: class indices, or values in [0, 1] for one channel."""
    if _uses_softmax(loss):
        logits, target = to_softmax_inputs(logits, target, ignore_index)
    elif _expects_single_channel(loss) and logits.shape[1] == 2:
        logits = logits[:, 1:] - logits[:, :1]

    if isinstance(loss, mmseg_losses.DiceLoss):  # it accepts no pixel weights
        return loss(*_to_dice_inputs(logits, target, ignore_index))
    if isinstance(loss, mmseg_losses.BoundaryLoss | mmseg_losses.OhemCrossEntropy):
        return loss(logits, binarize_soft_target(target, ignore_index))
    if isinstance(loss, mmseg_losses.LovaszLoss):
        return loss(logits, binarize_soft_target(target, ignore_index), ignore_index=ignore_index)
    if isinstance(loss, SoftLoss):
        target = target.to(logits.dtype)
    if isinstance(loss, mmseg_losses.CrossEntropyLoss) and _averages_over_valid_pixels(loss):
        # mmseg reads `avg_factor` on the host, and fails to class-weight it if pixels are ignored.
        valid_weight = target != ignore_index
        if loss.class_weight is not None:
            valid_weight = (
                logits.new_tensor(loss.class_weight).take(target * valid_weight) * valid_weight
            )
        return loss(
            logits, target, weight, avg_factor=valid_weight.sum(), ignore_index=ignore_index
        )
    return loss(logits, target, weight=weight, ignore_index=ignore_index)


def binarize_soft_target(target: Tensor, ignore_index: int) -> Tensor:
    if not target.is_floating_point():
        return target
    labels = (target > FOREGROUND_THRESHOLD_UINT8 / 255).long()
    return labels.masked_fill_(target == ignore_index, ignore_index)


def to_softmax_inputs(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return logits with one channel per class, and `target` as class indices."""
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    return logits, binarize_soft_target(target, ignore_index)


def _uses_softmax(loss: Any) -> bool:
    if isinstance(loss, mmseg_losses.CrossEntropyLoss | mmseg_losses.DiceLoss):
        return not loss.use_sigmoid
    if isinstance(loss, mmseg_losses.LovaszLoss):
        return loss.cls_criterion is not lovasz_hinge
    return isinstance(
        loss, mmseg_losses.TverskyLoss | mmseg_losses.OhemCrossEntropy | HuasdorffDisstanceLoss
    )


def _expects_single_channel(loss: Any) -> bool:
    is_hinge = isinstance(loss, mmseg_losses.LovaszLoss) and not _uses_softmax(loss)
    return is_hinge or isinstance(loss, SoftLoss | mmseg_losses.BoundaryLoss)


def _averages_over_valid_pixels(loss: Any) -> bool:
    excludes_ignored = loss.avg_non_ignore or loss.class_weight is not None
    return _uses_softmax(loss) and excludes_ignored and loss.reduction == "mean"


def _to_dice_inputs(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return masked logits and a one-hot target.

    Given class indices, `DiceLoss` treats a single channel as class 0 and ignored pixels as errors.
    """
    ignore_mask = target == ignore_index
    masked_logits = logits.masked_fill(ignore_mask[:, None], BACKGROUND_LOGIT)
    return masked_logits, to_one_hot(logits, target, ignore_mask)
