"""The union decoder: merges trunk and structure features into the mask feature, coarse to fine."""

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.models.layers import (
    ConfigType,
    ConvBNReLU,
    UpsampleConvBNReLU,
    init_kaiming,
    resize_like,
)
from udun.published import UpsampleFirstMaskStep
from udun.trunk import NUM_TRUNK_OUTPUTS


@MODELS.register_module()
class GatedAggregation(nn.Module):
    """Gates `structure` by `guide`: TSA with a trunk feature, MSA with the mask feature.

    Only 1×1 convolutions use `guide`, so it does not have to be upsampled first.

    Args:
        guide_channels: The channel count of `guide`.
        channels: The channel count of `structure` and of the output.
        norm_cfg: The normalization layer's config.
    """

    def __init__(self, guide_channels: int, channels: int, norm_cfg: ConfigType) -> None:
        super().__init__()
        self.gate = init_kaiming(nn.Conv2d(guide_channels, 1, 1))
        self.gated = ConvBNReLU(channels, channels, 3, norm_cfg)
        self.residual = ConvBNReLU(channels, channels, 3, norm_cfg)
        self.guide = UpsampleConvBNReLU(guide_channels, channels, norm_cfg)
        self.merge = ConvBNReLU(channels, channels, 3, norm_cfg)

    def forward(self, guide: Tensor, structure: Tensor) -> Tensor:
        attention = resize_like(self.gate(guide), structure).sigmoid()
        refined = self.residual(self.gated(attention * structure) + structure)
        return self.merge(refined + self.guide(guide, like=structure))


@MODELS.register_module()
class AddAggregation(nn.Module):
    """A sum instead of TSA (Table 4).

    Args:
        guide_channels: The channel count of `guide`.
        channels: The channel count of `structure` and of the output.
        norm_cfg: The normalization layer's config.
    """

    def __init__(self, guide_channels: int, channels: int, norm_cfg: ConfigType) -> None:
        super().__init__()
        self.guide = UpsampleConvBNReLU(guide_channels, channels, norm_cfg)
        self.merge = ConvBNReLU(channels, channels, 3, norm_cfg)

    def forward(self, guide: Tensor, structure: Tensor) -> Tensor:
        return self.merge(self.guide(guide, like=structure) + structure)


@MODELS.register_module()
class ConcatAggregation(nn.Module):
    """A concatenation instead of TSA (Table 4).

    Args:
        guide_channels: The channel count of `guide`.
        channels: The channel count of `structure` and of the output.
        norm_cfg: The normalization layer's config.
    """

    def __init__(self, guide_channels: int, channels: int, norm_cfg: ConfigType) -> None:
        super().__init__()
        self.merge = ConvBNReLU(guide_channels + channels, channels, 3, norm_cfg)

    def forward(self, guide: Tensor, structure: Tensor) -> Tensor:
        return self.merge(torch.cat([resize_like(guide, structure), structure], 1))


class MaskStep(nn.Module):
    """Upsamples the mask feature to the size of `structure`, and adds the `aggregate` output."""

    def __init__(
        self, aggregate: nn.Module, in_channels: int, out_channels: int, norm_cfg: ConfigType
    ) -> None:
        super().__init__()
        self.aggregate = aggregate
        self.narrow = (
            nn.Identity()
            if in_channels == out_channels
            else ConvBNReLU(in_channels, out_channels, 3, norm_cfg)
        )
        self.merge = ConvBNReLU(out_channels, out_channels, 3, norm_cfg)

    def forward(self, mask: Tensor, guide: Tensor, structure: Tensor) -> Tensor:
        return self.merge(
            self.narrow(resize_like(mask, structure)) + self.aggregate(guide, structure)
        )

    def as_published(self) -> nn.Module:
        return UpsampleFirstMaskStep(self)


@MODELS.register_module()
class UnionDecoder(nn.Module):
    """Computes the mask feature with three TSA steps, then two MSA steps (three with HR0).

    Args:
        trunk_channels: The channel count of the trunk features.
        channels: The channel count of the structure features.
        detail_channels: The channel count of HR0, or None without HR0.
        norm_cfg: The normalization layer's config.
        tsa: The config of the module that aggregates a trunk and a structure feature.
    """

    def __init__(
        self,
        trunk_channels: int,
        channels: int,
        detail_channels: int | None,
        norm_cfg: ConfigType,
        tsa: ConfigType = {"type": "GatedAggregation"},  # noqa: B006
    ) -> None:
        super().__init__()
        tsa_kwargs = {"guide_channels": trunk_channels, "channels": channels, "norm_cfg": norm_cfg}
        self.first, *tsas = (MODELS.build({**tsa, **tsa_kwargs}) for _ in range(NUM_TRUNK_OUTPUTS))
        steps = [MaskStep(aggregate, channels, channels, norm_cfg) for aggregate in tsas]
        for out_channels in filter(None, (channels, channels, detail_channels)):
            msa = GatedAggregation(channels, out_channels, norm_cfg)
            steps.append(MaskStep(msa, channels, out_channels, norm_cfg))
        self.steps = nn.ModuleList(steps)

    def forward(self, trunk: list[Tensor], structure: list[Tensor]) -> Tensor:
        mask = self.first(trunk[0], structure[0])
        for index, step in enumerate(self.steps, 1):
            guide = trunk[index] if index < len(trunk) else mask
            mask = step(mask, guide, structure[index])
        return mask
