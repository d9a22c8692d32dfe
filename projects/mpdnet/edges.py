"""The training-only edge decoder and its labels."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from fineseg.models.decode_head import MultiScaleDecodeHead
from fineseg.models.layers import BATCH_NORM, ConfigType, upcast_to_float32
from mpdnet.classifier import MultiScaleClassifier
from mpdnet.head import resize_labels_like
from mpdnet.neck import NUM_STAGES, MultiPathNeck


def compute_edge_labels(labels: Tensor, width: int = 1, ignore_index: int = 255) -> Tensor:
    """Return 1 where another class is within `width` pixels, and 0 elsewhere.

    Pixels equal to `ignore_index` create no edges and keep that value.
    """
    ignore_mask = labels == ignore_index

    def compute_local_max(values: Tensor) -> Tensor:
        values = values.float().masked_fill(ignore_mask, float("-inf"))
        return F.max_pool2d(values, 2 * width + 1, stride=1, padding=width)

    signed_labels = labels.long()
    edges = compute_local_max(signed_labels) > -compute_local_max(-signed_labels)
    return edges.long().masked_fill(ignore_mask, ignore_index)


@MODELS.register_module()
class EdgeHead(MultiScaleDecodeHead):
    """An additional path that classifies pixels as edge or non-edge. Its `loss_weight` is β.

    Edge labels are computed from the augmented labels, at the logits' stride of 4.

    Args:
        in_channels: The channel counts of R1..R4.
        channels: The path's channel count.
        edge_width: The maximum distance of an edge pixel from another class, at stride 4.
        norm_cfg: The normalization layer's config.
        in_index: The indices of R1..R4 in the input feature maps.
        **kwargs: Passed to `BaseDecodeHead`.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int = 64,
        edge_width: int = 1,
        norm_cfg: ConfigType = BATCH_NORM,
        in_index: Sequence[int] = (-4, -3, -2, -1),
        **kwargs: Any,
    ) -> None:
        binary_kwargs = {"num_classes": 2, "out_channels": 2}
        super().__init__(
            in_channels, channels, in_index, norm_cfg=norm_cfg, **binary_kwargs, **kwargs
        )
        self.edge_width = edge_width
        self.path = MultiPathNeck(in_channels, paths=1, channels=channels, norm_cfg=norm_cfg)
        self.conv_seg: nn.Module = MultiScaleClassifier([channels] * NUM_STAGES, 1, 2)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        features = self.path(self._transform_inputs(inputs))[:NUM_STAGES]
        return self.conv_seg(self.apply_dropout(features))

    def class_layers(self) -> list[nn.Module]:
        return []  # the edge classifier does not depend on the classes

    def loss(
        self, inputs: Sequence[Tensor], samples: Sequence[SegDataSample], train_cfg: ConfigType
    ) -> dict[str, Tensor]:
        logits = upcast_to_float32(self(inputs))
        labels = resize_labels_like(self._stack_batch_gt(samples), logits)
        return self.compute_decode_losses(
            logits, compute_edge_labels(labels, self.edge_width, self.ignore_index)
        )
