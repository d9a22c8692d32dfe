"""MPDNet's classifiers: one for each path, and a final one on the paths' logits."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from fineseg.models.decode_head import MultiScaleDecodeHead
from fineseg.models.layers import ConfigType, resize_like, upcast_to_float32
from mpdnet.classifier import MultiScaleClassifier


@MODELS.register_module()
class MPDHead(MultiScaleDecodeHead):
    """Classifies each path's feature maps, then combines the paths' logits with a 1×1 conv.

    Args:
        num_classes: The number of classes.
        loss_path: The loss or losses on each path's logits. Its `loss_weight` is α.
        paths: The number of paths.
        channels: The channel count of one path.
        in_channels: Each feature map's channel count. The default is `paths * channels`.
        in_index: The indices of the feature maps to use.
        **kwargs: Passed to `BaseDecodeHead`. `loss_decode` supervises the final logits.
    """

    conv_seg: Any
    classifier: Any

    def __init__(
        self,
        num_classes: int,
        loss_path: ConfigType | Sequence[ConfigType],
        paths: int = 4,
        channels: int = 64,
        in_channels: Sequence[int] | None = None,
        in_index: Sequence[int] = (0, 1, 2, 3),
        **kwargs: Any,
    ) -> None:
        in_channels = in_channels or [paths * channels] * np.size(in_index)
        K = kwargs.get("out_channels") or num_classes
        super().__init__(in_channels, paths * K, in_index, num_classes=num_classes, **kwargs)
        self.paths = paths
        self.classifier = MultiScaleClassifier(in_channels, paths, K)
        self.loss_path = self.build_side_losses(loss_path)
        # Initialize as the sum of the paths. A mean or small weights would shrink every gradient.
        with torch.no_grad():
            self.conv_seg.weight.copy_(torch.eye(K).repeat(1, paths)[..., None, None])
            self.conv_seg.bias.zero_()

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.conv_seg(self._compute_path_logits(inputs))

    def _compute_path_logits(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.classifier(self.apply_dropout(self._transform_inputs(inputs)))

    def loss(
        self, inputs: Sequence[Tensor], samples: Sequence[SegDataSample], train_cfg: ConfigType
    ) -> dict[str, Tensor]:
        labels = self._stack_batch_gt(samples)
        path_logits = self._compute_path_logits(inputs)
        logits = resize_like(upcast_to_float32(self.conv_seg(path_logits)), labels)
        coarse_labels = resize_labels_like(labels, path_logits)
        path_losses = [
            self.compute_side_loss(self.loss_path, upcast_to_float32(chunk), coarse_labels)
            for chunk in path_logits.chunk(self.paths, 1)
        ]
        return {
            **self.compute_decode_losses(logits, labels[:, 0].long()),
            "loss_paths": torch.stack(path_losses).sum(),
        }

    def class_layers(self) -> list[nn.Module]:
        return [self.classifier, self.conv_seg]

    def deploy(self) -> nn.Module:
        """Return a copy with both classifiers fused, so that only K channels are resized."""
        P, K = self.paths, self.out_channels
        final_weight = self.conv_seg.weight.reshape(K, P, K)
        head = copy.deepcopy(self)
        for conv in head.classifier.levels:
            weight = torch.einsum("kpj,pjc->kpc", final_weight, conv.weight.reshape(P, K, -1))
            conv.weight = nn.Parameter(weight.reshape(K, -1, 1, 1))
            conv.out_channels, conv.groups = K, 1
            if conv.bias is not None:
                conv.bias = nn.Parameter(final_weight.flatten(1) @ conv.bias + self.conv_seg.bias)
        head.conv_seg = nn.Identity()
        return head


def resize_labels_like(labels: Tensor, logits: Tensor) -> Tensor:
    """Resize N×1×H×W `labels` to N×h×w, sampling at the pixel centers of `logits`."""
    return F.interpolate(labels.float(), logits.shape[2:], mode="nearest-exact")[:, 0].long()
