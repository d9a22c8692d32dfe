"""Lateral connections, from a backbone stage to every path at once."""

from mmseg.registry import MODELS
from torch import nn

from fineseg.models.layers import ConfigType, ConvBNReLU


@MODELS.register_module()
class SeparableLateral(nn.Sequential):
    """The paper's "RB" block: a 1×1, a depthwise 3×3 and a 1×1 convolution.

    Args:
        inputs: The input channel count.
        paths: The number of paths.
        channels: The output channel count of one path.
        norm_cfg: The normalization layer's config.
    """

    def __init__(self, inputs: int, paths: int, channels: int, norm_cfg: ConfigType) -> None:
        out_channels = paths * channels
        super().__init__(
            ConvBNReLU(inputs, out_channels, 1, norm_cfg),
            ConvBNReLU(out_channels, out_channels, 3, norm_cfg, groups=out_channels),
            ConvBNReLU(out_channels, out_channels, 1, norm_cfg, groups=paths),
        )


@MODELS.register_module()
class PlainLateral(ConvBNReLU):
    """The baseline of Tables 2 and 5: one dense 3×3 convolution.

    Args:
        inputs: The input channel count.
        paths: The number of paths.
        channels: The output channel count of one path.
        norm_cfg: The normalization layer's config.
    """

    def __init__(self, inputs: int, paths: int, channels: int, norm_cfg: ConfigType) -> None:
        super().__init__(inputs, paths * channels, 3, norm_cfg)
