"""One backbone, run on the image at two sizes."""

from mmengine.model import BaseModule, ModuleList
from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.errors import UserError
from fineseg.models.backbones import infer_feature_channels
from fineseg.models.layers import BATCH_NORM, ConfigType, ConvBNReLU, resize

DETAIL_STEM_CHANNELS = 32
FEATURE_NAMES = ("HR0", "HR1", "HR2", "HR3", "HR4", "HR5", "LR1", "LR2", "LR3", "LR4", "LR5")


@MODELS.register_module()
class DualSizeBackbone(BaseModule):
    """Runs a backbone at two input sizes, and returns the `FEATURE_NAMES` in that order.

    Args:
        backbone: The config of a backbone that returns four or five feature maps.
        shrink: The downsampling factor of the small input.
        shared: If False, the small input has a separate backbone.
        dual: If False, the backbone runs once and LRi is HRi, downsampled.
        norm_cfg: For the light stem that is added if the backbone has no stride-2 feature map.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        backbone: ConfigType,
        shrink: int = 4,
        shared: bool = True,
        dual: bool = True,
        norm_cfg: ConfigType = BATCH_NORM,
        init_cfg: ConfigType | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.shrink, self.dual, self.align_corners = shrink, dual, True
        self.classifiers = ModuleList(MODELS.build(backbone) for _ in range(1 if shared else 2))
        feature_count = len(infer_feature_channels(self.classifiers[0]))
        if feature_count not in (4, 5):
            raise UserError(
                f"UDUN requires feature maps at strides 4, 8, 16 and 32, but {backbone['type']} "
                f"returns {feature_count}. Set its `out_indices=(0, 1, 2, 3)`."
            )
        self.detail_stem = (
            ConvBNReLU(3, DETAIL_STEM_CHANNELS, 5, norm_cfg, stride=2)
            if feature_count == 4
            else None
        )

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        large_features = self._extract_features(self.classifiers[0], image)
        if self.dual:
            small_image = resize(image, self._compute_small_size(image), self.align_corners)
            small_features = self._extract_features(self.classifiers[-1], small_image)
        else:
            small_features = [
                resize(feature, self._compute_small_size(feature)) for feature in large_features
            ]
        return (image, *large_features, *small_features)

    def imagenet_networks(self) -> list[nn.Module]:
        return list(self.classifiers)

    def prepare_for_tiles(self) -> None:
        """Disable `align_corners`, with which a tile and the image sample different pixels."""
        self.align_corners = False

    def _extract_features(self, backbone: nn.Module, image: Tensor) -> list[Tensor]:
        stem = [] if self.detail_stem is None else [self.detail_stem(image)]
        return [*stem, *backbone(image)]

    def _compute_small_size(self, x: Tensor) -> list[int]:
        # Round up like strided convolutions, so that LR3 and HR5 always have the same size.
        return [(side + self.shrink - 1) // self.shrink for side in x.shape[2:]]
