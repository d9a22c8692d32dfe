"""A 1×1 classifier on resized and concatenated feature maps, computed without concatenation."""

from collections.abc import Sequence

from torch import Tensor, nn

from fineseg.models.layers import resize_like
from mpdnet.published import ConcatClassifiers


class MultiScaleClassifier(nn.Module):
    """Classifies each feature map, then resizes and sums: a linear map commutes with resizing.

    Each of the `paths` has separate weights and `num_classes` output channels.
    """

    def __init__(self, in_channels: Sequence[int], paths: int, num_classes: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Conv2d(channels, paths * num_classes, 1, groups=paths, bias=index == 0)
            for index, channels in enumerate(in_channels)
        )
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        logits, *coarser_logits = (conv(x) for conv, x in zip(self.levels, features, strict=True))
        for coarse in coarser_logits:
            logits = logits + resize_like(coarse, logits)
        return logits

    def as_published(self) -> nn.Module:
        return ConcatClassifiers(list(self.levels))
