"""The structure decoder: the object's edges and thin parts."""

from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.models.layers import ConfigType, ConvBNReLU, UpsampleConvBNReLU, resize_like
from udun.neck import NUM_STRUCTURE_FEATURES, DecoderInputs
from udun.trunk import NUM_TRUNK_OUTPUTS


@MODELS.register_module()
class StructureDecoder(nn.Module):
    """Computes D1..D5, and D6 if HR0 is present.

    Args:
        trunk_channels: The channel count of the trunk features.
        channels: The channel count of the structure features.
        detail_channels: The channel count of HR0, or None without HR0.
        norm_cfg: The normalization layer's config.
        filtering: Subtract the trunk features from the three coarsest feature maps (Table 7).
        refine: Apply a 3×3 block after each sum. With both False, there is no decoder (Table 3).
    """

    def __init__(
        self,
        trunk_channels: int,
        channels: int,
        detail_channels: int | None,
        norm_cfg: ConfigType,
        filtering: bool = True,
        refine: bool = True,
    ) -> None:
        super().__init__()

        def build_step(step_channels: int) -> nn.Module:
            return (
                ConvBNReLU(step_channels, step_channels, 3, norm_cfg) if refine else nn.Identity()
            )

        self.filters = nn.ModuleList(
            UpsampleConvBNReLU(trunk_channels, channels, norm_cfg)
            for _ in range(NUM_TRUNK_OUTPUTS if filtering else 0)
        )
        self.steps = nn.ModuleList(build_step(channels) for _ in range(NUM_STRUCTURE_FEATURES))
        if detail_channels:
            self.narrow = UpsampleConvBNReLU(channels, detail_channels, norm_cfg)
            self.detail_step = build_step(detail_channels)

    def forward(self, features: DecoderInputs, trunk: list[Tensor]) -> list[Tensor]:
        feature_maps = list(features.structure)
        for i, project_trunk in enumerate(self.filters):
            feature_maps[i] = feature_maps[i] - project_trunk(trunk[i], like=feature_maps[i])

        decoded: list[Tensor] = []
        for step, feature in zip(self.steps, feature_maps, strict=True):
            decoded.append(
                step(resize_like(decoded[-1], feature) + feature if decoded else feature)
            )
        if (detail := features.detail) is not None:
            decoded.append(self.detail_step(self.narrow(decoded[-1], like=detail) + detail))
        return decoded
