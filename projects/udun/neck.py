"""The union encoder (DCM): reduces each feature map's channels and assigns it to a decoder."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.errors import UserError
from fineseg.models.layers import BATCH_NORM, ConfigType, ConvBNReLU, init_kaiming
from udun.backbone import FEATURE_NAMES

NUM_STRUCTURE_FEATURES = 5


class DecoderInputs(NamedTuple):
    """The neck's feature maps, grouped by the decoder that uses them."""

    trunk: list[Tensor]
    structure: list[Tensor]
    detail: Tensor | None

    @classmethod
    def from_feature_maps(cls, features: list[Tensor], has_detail: bool) -> DecoderInputs:
        features, detail = (features[:-1], features[-1]) if has_detail else (features, None)
        return cls(features[:-NUM_STRUCTURE_FEATURES], features[-NUM_STRUCTURE_FEATURES:], detail)


class ChannelReduction(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, norm_cfg: ConfigType) -> None:
        super().__init__()
        self.project: nn.Module = init_kaiming(nn.Conv2d(in_channels, out_channels, 1))
        self.block = ConvBNReLU(out_channels, out_channels, 3, norm_cfg)

    def forward(self, x: Tensor) -> Tensor:
        return self.block(self.project(x))


class ImageReduction(ChannelReduction):
    """Computes the 1×1 and 3×3 convs as one 3×3, which saves a full-resolution feature map.

    The 1×1's bias becomes the weight of a channel of ones, so that it is still 0 in the padding.
    """

    def forward(self, x: Tensor) -> Tensor:
        x = F.conv2d(
            AppendOnesChannel()(x), self._compute_merged_weight(), self.block.conv.bias, padding=1
        )
        return self.block.activate(self.block.apply_norm(x))

    def deploy(self) -> nn.Module:
        block = copy.deepcopy(self.block)
        block.conv.weight = nn.Parameter(self._compute_merged_weight())
        block.conv.in_channels = block.conv.weight.shape[1]
        return nn.Sequential(AppendOnesChannel(), block)

    def as_published(self) -> nn.Module:
        return nn.Sequential(self.project, self.block)

    def _compute_merged_weight(self) -> Tensor:
        projection = self.project
        assert isinstance(projection, nn.Conv2d) and projection.bias is not None
        affine = torch.cat([projection.weight.flatten(1), projection.bias[:, None]], 1)
        weight = torch.einsum("omyx,mi->oiyx", self.block.conv.weight, affine)
        return weight.contiguous(memory_format=torch.channels_last)


class AppendOnesChannel(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 0, 1), value=1.0)


@MODELS.register_module()
class UnionEncoder(BaseModule):
    """Returns `trunk_levels`, `structure_levels` and HR0, each with reduced channels.

    The defaults are the paper's DCM, where the trunk uses the deepest features of both input sizes.

    Args:
        in_channels: The channel count of each of the `FEATURE_NAMES`, in order or by name.
        trunk_levels: The names of the trunk decoder's feature maps, from coarse to fine.
        structure_levels: The names of the structure decoder's feature maps, from coarse to fine.
        trunk_channels: The output channel count of `trunk_levels`.
        structure_channels: The output channel count of `structure_levels`.
        detail_channels: The output channel count of HR0, or None to omit HR0.
        norm_cfg: The normalization layer's config.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        in_channels: Sequence[int] | Mapping[str, int],
        trunk_levels: Sequence[str] = ("LR5", "LR4", "HR5", "HR4", "HR3"),
        structure_levels: Sequence[str] = ("LR3", "LR2", "LR1", "HR2", "HR1"),
        trunk_channels: int = 64,
        structure_channels: int = 32,
        detail_channels: int | None = 16,
        norm_cfg: ConfigType = BATCH_NORM,
        init_cfg: ConfigType | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if not isinstance(in_channels, Mapping):
            if len(in_channels) != len(FEATURE_NAMES):
                raise UserError(
                    f"UnionEncoder requires {len(FEATURE_NAMES)} feature maps, but the backbone "
                    f"returns {len(in_channels)}. Put it inside DualSizeBackbone, as "
                    "`backbone.backbone`."
                )
            in_channels = dict(zip(FEATURE_NAMES, in_channels, strict=True))

        def build_reductions(names: Sequence[str], channels: int) -> nn.ModuleDict:
            return nn.ModuleDict(
                {name: ChannelReduction(in_channels[name], channels, norm_cfg) for name in names}
            )

        self.trunk = build_reductions(trunk_levels, trunk_channels)
        self.structure = build_reductions(structure_levels, structure_channels)
        self.detail = None
        if detail_channels:
            self.detail = ImageReduction(in_channels["HR0"], detail_channels, norm_cfg)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        features = dict(zip(FEATURE_NAMES, inputs, strict=True))
        detail = [] if self.detail is None else [("HR0", self.detail)]
        reductions = [*self.trunk.items(), *self.structure.items(), *detail]
        return tuple(reduce(features[name]) for name, reduce in reductions)
