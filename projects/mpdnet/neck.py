"""MPDNet's decoder paths: each has an ASPP on R4, then lateral connections up to stride 4."""

from collections.abc import Sequence

import torch
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.errors import UserError
from fineseg.models.layers import BATCH_NORM, ConfigType, ConvBNReLU, resize_like
from mpdnet.published import SeparatePaths

NUM_STAGES = 4


class MultiPathASPP(nn.Module):
    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        paths: int,
        channels: int,
        rates: Sequence[int],
        norm_cfg: ConfigType,
    ) -> None:
        super().__init__()
        self.paths = paths
        hidden_channels, out_channels = paths * hidden_channels, paths * channels
        self.reduce = ConvBNReLU(in_channels, hidden_channels, 1, norm_cfg)
        self.branches = nn.ModuleList(
            ConvBNReLU(
                hidden_channels, out_channels, kernel_size, norm_cfg, dilation=rate, groups=paths
            )
            for kernel_size, rate in [(1, 1), *((3, rate) for rate in rates)]
        )
        self.project = ConvBNReLU(
            len(self.branches) * out_channels, out_channels, 1, norm_cfg, groups=paths
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        chunks_by_branch = [branch(x).chunk(self.paths, 1) for branch in self.branches]
        chunks_by_path = [chunk for path in zip(*chunks_by_branch, strict=True) for chunk in path]
        return self.project(torch.cat(chunks_by_path, 1))


@MODELS.register_module()
class MultiPathNeck(BaseModule):
    """Parallel decoder paths with separate weights, computed as grouped convolutions.

    `forward` returns LC1..LC4, followed by the unchanged R1..R4 for auxiliary heads.

    Args:
        in_channels: The backbone's channel counts. The last four are R1..R4.
        paths: The number of paths.
        channels: The channel count of one path.
        aspp_channels: The channel count of one path after the ASPP's 1×1 reduction.
        rates: The ASPP's dilation rates.
        lateral: The config of the lateral connections.
        norm_cfg: The normalization layer's config.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        paths: int = 4,
        channels: int = 64,
        aspp_channels: int = 512,
        rates: Sequence[int] = (6, 12, 18),
        lateral: ConfigType = {"type": "SeparableLateral"},  # noqa: B006
        norm_cfg: ConfigType = BATCH_NORM,
        init_cfg: ConfigType | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if len(in_channels) < NUM_STAGES:
            raise UserError(
                "MultiPathNeck requires feature maps at strides 4, 8, 16 and 32, but the "
                f"backbone returns {len(in_channels)}. Set its `out_indices=(0, 1, 2, 3)`."
            )
        *shallow, deepest = in_channels[-NUM_STAGES:]
        lateral_kwargs = {"paths": paths, "channels": channels, "norm_cfg": norm_cfg}
        self.aspp = MultiPathASPP(deepest, aspp_channels, paths, channels, rates, norm_cfg)
        self.laterals = nn.ModuleList(
            MODELS.build({**lateral, **lateral_kwargs, "inputs": count}) for count in shallow
        )

    def forward(self, stages: Sequence[Tensor]) -> tuple[Tensor, ...]:
        *shallow, deepest = stages[-NUM_STAGES:]
        features = [self.aspp(deepest)]
        for lateral, stage in reversed(list(zip(self.laterals, shallow, strict=True))):
            features.insert(0, lateral(stage) + resize_like(features[0], stage))
        return (*features, *shallow, deepest)

    def as_published(self) -> nn.Module:
        return SeparatePaths(self, self.aspp.paths, NUM_STAGES)
