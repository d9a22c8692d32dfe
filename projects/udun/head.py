"""UDUN's three decoders and their losses."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from fineseg.errors import UserError
from fineseg.models.decode_head import MultiScaleDecodeHead
from fineseg.models.layers import (
    BATCH_NORM,
    ConfigType,
    ConvBNReLU,
    checkpoint_activations,
    init_kaiming,
    resize,
    resize_like,
    upcast_to_float32,
)
from udun.labels import stack_soft_labels
from udun.neck import DecoderInputs


class UDUNOutputs(NamedTuple):
    mask: Tensor
    trunk: Tensor
    structure: Tensor


@MODELS.register_module()
class UDUNHead(MultiScaleDecodeHead):
    """Predicts a binary mask with the trunk, structure and union decoders.

    Args:
        trunk_decoder: The trunk decoder's config.
        structure_decoder: The structure decoder's config.
        union_decoder: The union decoder's config.
        loss_side: The loss or losses on the trunk and structure outputs.
        trunk_channels: The channel count of the trunk features.
        structure_channels: The channel count of the structure features.
        detail_channels: The channel count of HR0, or None if the neck omits it.
        norm_cfg: The normalization layer's config.
        in_index: The indices of the feature maps to use, or None for all.
        recompute: Use activation checkpointing: more computation, and about 30% less memory.
        **kwargs: Passed to `BaseDecodeHead`. `loss_decode` supervises the mask.
    """

    def __init__(
        self,
        trunk_decoder: ConfigType,
        structure_decoder: ConfigType,
        union_decoder: ConfigType,
        loss_side: ConfigType | Sequence[ConfigType],
        trunk_channels: int = 64,
        structure_channels: int = 32,
        detail_channels: int | None = 16,
        norm_cfg: ConfigType = BATCH_NORM,
        in_index: Sequence[int] | None = None,
        recompute: bool = False,
        **kwargs: Any,
    ) -> None:
        channels = detail_channels or structure_channels
        num_classes, out_channels = kwargs.pop("num_classes", 2), kwargs.pop("out_channels", 1)
        if num_classes > 2 or out_channels != 1:
            raise UserError(
                "UDUNHead supports only binary segmentation with one output channel. Omit "
                "`num_classes` and `out_channels` or, for more classes, use a head such as MPDHead."
            )
        super().__init__(
            None,
            channels,
            in_index,
            num_classes=num_classes,
            out_channels=1,
            norm_cfg=norm_cfg,
            **kwargs,
        )
        decoder_kwargs = {
            "trunk_channels": trunk_channels,
            "channels": structure_channels,
            "detail_channels": detail_channels,
            "norm_cfg": norm_cfg,
        }
        self.trunk = MODELS.build(
            {**trunk_decoder, "channels": trunk_channels, "norm_cfg": norm_cfg}
        )
        self.structure = MODELS.build({**structure_decoder, **decoder_kwargs})
        self.union = MODELS.build({**union_decoder, **decoder_kwargs})
        self.refine = ConvBNReLU(channels, channels, 3, norm_cfg)
        self.conv_seg = _build_classifier(channels)
        self.trunk_seg = _build_classifier(trunk_channels)
        self.structure_seg = _build_classifier(channels)
        self.loss_side = self.build_side_losses(loss_side)
        self.recompute, self.has_detail = recompute, bool(detail_channels)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._decode(inputs).mask

    def compute_all_logits(self, inputs: Sequence[Tensor]) -> UDUNOutputs:
        """Return the logits of the mask and of the two training-only side outputs."""
        mask, trunk, structure = self._decode(inputs)
        return UDUNOutputs(mask, self.trunk_seg(trunk), self.structure_seg(structure))

    def _decode(self, inputs: Sequence[Tensor]) -> UDUNOutputs:
        features = DecoderInputs.from_feature_maps(self._transform_inputs(inputs), self.has_detail)
        trunk = self.trunk(features.trunk)
        structure = self.structure(features, trunk)
        mask = self.cls_seg(self.refine(self.union(trunk, structure)))
        return UDUNOutputs(mask, trunk[-1], structure[-1])

    def loss(
        self, inputs: Sequence[Tensor], samples: Sequence[SegDataSample], train_cfg: ConfigType
    ) -> dict[str, Tensor]:
        with checkpoint_activations(self) if self.recompute else nullcontext():
            logits = UDUNOutputs(*map(upcast_to_float32, self.compute_all_logits(inputs)))
        labels = UDUNOutputs(*stack_soft_labels(samples, self.ignore_index).split(1, dim=1))
        ignore_mask = self._stack_batch_gt(samples) == self.ignore_index

        def resize_target(label: Tensor, size: Sequence[int]) -> Tensor:
            resized_ignore_mask = resize(ignore_mask.float(), size) > 0
            return resize(label, size).masked_fill(resized_ignore_mask, self.ignore_index)[:, 0]

        def compute_branch_loss(side_logits: Tensor, label: Tensor) -> Tensor:
            return self.compute_side_loss(
                self.loss_side, side_logits, resize_target(label, side_logits.shape[2:])
            )

        return {
            **self.compute_decode_losses(
                resize_like(logits.mask, ignore_mask),
                resize_target(labels.mask, ignore_mask.shape[2:]),
            ),
            "loss_trunk": compute_branch_loss(logits.trunk, labels.trunk),
            "loss_structure": compute_branch_loss(
                resize_like(logits.structure, ignore_mask), labels.structure
            ),
        }

    def class_layers(self) -> list[nn.Module]:
        return [self.conv_seg, self.trunk_seg, self.structure_seg]

    def as_published(self) -> nn.Module:
        head = copy.deepcopy(self)
        head.__class__, head.recompute = PublishedHead, False
        return head


class PublishedHead(UDUNHead):
    """A `UDUNHead` that also computes the side outputs at inference, like the authors' code."""

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.compute_all_logits(inputs).mask


def _build_classifier(channels: int) -> nn.Conv2d:
    return init_kaiming(nn.Conv2d(channels, 1, 3, padding=1))
