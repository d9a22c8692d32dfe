"""The trunk decoder, which locates the object. It returns three features: T32, T43 and T54."""

from itertools import accumulate

from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.models.layers import ConfigType, ConvBNReLU, UpsampleConvBNReLU, resize_like

NUM_TRUNK_OUTPUTS = 3


class Fusion(nn.Module):
    def __init__(self, channels: int, norm_cfg: ConfigType) -> None:
        super().__init__()
        self.coarse = UpsampleConvBNReLU(channels, channels, norm_cfg)
        self.fine = ConvBNReLU(channels, channels, 1, norm_cfg)
        self.merge = ConvBNReLU(channels, channels, 3, norm_cfg)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.merge(self.coarse(coarse, like=fine) + self.fine(fine))


@MODELS.register_module()
class TrunkDecoder(nn.Module):
    """Ten fusion blocks in four rows. Each row fuses adjacent features of the previous row.

    Args:
        channels: The channel count of the trunk features.
        norm_cfg: The normalization layer's config.
    """

    def __init__(self, channels: int, norm_cfg: ConfigType) -> None:
        super().__init__()
        self.rows = nn.ModuleList(
            nn.ModuleList(Fusion(channels, norm_cfg) for _ in range(count))
            for count in (4, 3, 2, 1)
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        coarsest_of_row = []
        for row in self.rows.children():
            features = [fuse(*features[i : i + 2]) for i, fuse in enumerate(row.children())]
            coarsest_of_row.append(features[0])
        return coarsest_of_row[-NUM_TRUNK_OUTPUTS:]


@MODELS.register_module()
class SummedTrunk(nn.Module):
    """The ablation without a trunk decoder (Table 3): features are upsampled and summed.

    Args:
        channels: Unused.
        norm_cfg: Unused.
    """

    def __init__(self, channels: int, norm_cfg: ConfigType) -> None:
        super().__init__()

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        sums = accumulate(features, lambda coarse, fine: resize_like(coarse, fine) + fine)
        return list(sums)[-NUM_TRUNK_OUTPUTS:]
