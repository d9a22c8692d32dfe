"""The base class of fineseg's decode heads, and its pixel sampler."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses import CrossEntropyLoss
from mmseg.structures import OHEMPixelSampler
from torch import Tensor, nn

from fineseg.errors import UserError
from fineseg.models.layers import ConfigType
from fineseg.models.loss_adapters import (
    apply_loss,
    binarize_soft_target,
    build_losses,
    check_loss,
    replace_focal_loss,
    to_module_list,
    to_softmax_inputs,
)
from fineseg.ops.masks import DEFAULT_THRESHOLD


class StaticOHEMSampler(OHEMPixelSampler):
    """Selects the same pixels as mmseg's sampler, without a host-device synchronization.

    `MultiScaleDecodeHead` builds this instead of `OHEMPixelSampler`.
    """

    @torch.no_grad()
    def sample(self, seg_logit: Tensor, seg_label: Tensor) -> Tensor:
        """Return N×H×W weights of 0 and 1, for N×C×H×W logits and N×1×H×W labels."""
        labels, ignore_index = seg_label[:, 0].long(), self.context.ignore_index
        ignore_mask, kept_count = labels == ignore_index, self.min_kept * len(labels)
        if self.thresh is None:
            losses: Any = sum(
                loss(seg_logit, labels, ignore_index=ignore_index, reduction_override="none")
                for loss in to_module_list(self.context.loss_decode)
            )
            losses = losses.masked_fill(ignore_mask, -torch.inf).flatten()
            hardest_indices = losses.topk(min(kept_count, len(losses)), sorted=False).indices
            selected = torch.zeros_like(losses).scatter_(0, hardest_indices, 1).view(labels.shape)
            return selected.masked_fill_(ignore_mask, 0).to(seg_logit.dtype)

        indices = labels.masked_fill(ignore_mask, 0)[:, None]
        probability = (
            seg_logit.softmax(1).gather(1, indices)[:, 0].masked_fill(ignore_mask, torch.inf)
        )
        count = min(kept_count + 1, probability.numel())
        smallest = probability.flatten().topk(count, largest=False, sorted=False).values
        # The probability of rank `kept_count`, or the largest if fewer pixels are valid.
        threshold = smallest.nan_to_num(posinf=0).amax().clamp(min=self.thresh)
        return (probability < threshold).to(seg_logit.dtype)


class MultiScaleDecodeHead(BaseDecodeHead):
    """A head that takes several feature maps and returns logits without upsampling them.

    The segmentor then resizes the logits once, directly to the image size.

    Args:
        in_channels: The channel count of each selected feature map.
        channels: The input channel count of `conv_seg`.
        in_index: The indices of the feature maps to use, or None for all.
        **kwargs: Passed to mmseg's `BaseDecodeHead`.
    """

    sampler: Any

    def __init__(
        self,
        in_channels: Sequence[int] | None,
        channels: int,
        in_index: Sequence[int] | None,
        **kwargs: Any,
    ) -> None:
        if "loss_decode" in kwargs:
            kwargs["loss_decode"] = replace_focal_loss(kwargs["loss_decode"])
        if (kwargs.get("sampler") or {}).get("type") == "OHEMPixelSampler":
            kwargs["sampler"] = {**kwargs["sampler"], "type": StaticOHEMSampler}
        defaults = {"init_cfg": None, "dropout_ratio": 0, "threshold": DEFAULT_THRESHOLD}
        super().__init__(in_channels, channels, in_index=in_index, **{**defaults, **kwargs})
        losses = to_module_list(self.loss_decode)
        for loss in losses:
            check_loss(loss, self, self.out_channels)
        is_cross_entropy = all(isinstance(loss, CrossEntropyLoss) for loss in losses)
        if self.sampler and not (is_cross_entropy and self.out_channels > 1):
            # Without `thresh`, OHEM ranks pixels by `context.loss_decode`, which must be a
            # per-pixel softmax loss.
            ranking_loss = CrossEntropyLoss(reduction="none")
            self.sampler.context = SimpleNamespace(
                loss_decode=ranking_loss, ignore_index=self.ignore_index
            )

    def _init_inputs(self, in_channels: Any, in_index: Any, input_transform: Any) -> None:
        if isinstance(in_index, int) or input_transform not in (None, "multiple_select"):
            raise UserError(
                f"{type(self).__name__} takes several feature maps of different sizes. Pass "
                "`in_index` as a list, and omit `input_transform`."
            )
        self.in_channels, self.input_transform = in_channels, "multiple_select"

    def _transform_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(inputs) if self.in_index is None else super()._transform_inputs(inputs)

    def apply_dropout(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [x if self.dropout is None else self.dropout(x) for x in features]

    def predict(
        self, inputs: Any, batch_img_metas: Sequence[ConfigType], test_cfg: ConfigType
    ) -> Tensor:
        logits = self(inputs)
        # Sliding windows and padding are both in input pixels, so they need resized logits.
        if (test_cfg or {}).get("mode") == "slide" or "pad_shape" in batch_img_metas[0]:
            return self.predict_by_feat(logits, batch_img_metas)
        return logits

    def build_side_losses(self, loss_cfg: ConfigType | Sequence[ConfigType]) -> nn.Module:
        """Build the losses of a training-only output that has `out_channels` channels."""
        losses = build_losses(loss_cfg)
        for loss in to_module_list(losses):
            check_loss(loss, self, self.out_channels)
        return losses

    def compute_side_loss(self, losses: nn.Module, logits: Tensor, target: Tensor) -> Tensor:
        terms = [
            apply_loss(loss, logits, target, None, self.ignore_index)
            for loss in to_module_list(losses)
        ]
        return torch.stack([term.mean() for term in terms]).sum()

    def compute_decode_losses(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return each `loss_decode` term by name, and `acc_seg`, for an N×H×W `target`."""
        weight = None
        if self.sampler:
            class_logits, labels = to_softmax_inputs(logits.detach(), target, self.ignore_index)
            weight = self.sampler.sample(class_logits, labels[:, None])
        losses: dict[str, Tensor] = {}
        for loss in to_module_list(self.loss_decode):
            value = apply_loss(loss, logits, target, weight, self.ignore_index)
            losses[loss.loss_name] = losses.get(loss.loss_name, 0) + value
        return {**losses, "acc_seg": self._compute_accuracy(logits.detach(), target)}

    def _compute_accuracy(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the pixel accuracy in percent.

        mmseg's `accuracy` treats a single channel as class 0, and synchronizes with the GPU.
        """
        if logits.shape[1] == 1:
            predicted = logits[:, 0].sigmoid() > self.threshold
        else:
            predicted = logits.max(1).indices
        labels = binarize_soft_target(target, self.ignore_index)
        valid_mask = labels != self.ignore_index
        return 100 * ((predicted == labels) & valid_mask).sum() / valid_mask.sum().clamp(min=1)
