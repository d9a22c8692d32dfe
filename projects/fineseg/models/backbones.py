"""Backbones that return every feature map, and functions that inspect any backbone."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from mmseg.models import DDRNet, PIDNet, ResNet, UNet
from mmseg.registry import MODELS
from torch import Tensor, nn

from fineseg.errors import UserError
from fineseg.models.layers import ConfigType, resize, resize_like

EXAMPLE_INPUT_SIZE = 160  # leaves a 2×2 feature map at stride 128, as instance norm requires
PATCH_STRIDE = 16
COARSEST_STRIDE = 32
# mmseg backbones that need a divisible input size but have no `size_multiple`.
_MMSEG_SIZE_DIVISORS = ((PIDNet, 8), (DDRNet, 8), (UNet, 16))


@MODELS.register_module()
class ResNetWithStem(ResNet):
    """torchvision's ResNet. Returns the stem's output (stride 2, before pooling) and four stages.

    Args:
        depth: The ResNet depth, such as 18 or 50.
        train_stem: If False, freeze the stem's weights. Unlike with `frozen_stages=0`, its
            BatchNorm still updates its running statistics.
        **kwargs: Passed to mmseg's `ResNet`.
    """

    def __init__(self, depth: int, train_stem: bool = True, **kwargs: Any) -> None:
        super().__init__(depth, deep_stem=False, **kwargs)
        if not train_stem:
            self.conv1.requires_grad_(False)
            self.norm1.requires_grad_(False)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        features = [self.relu(self.norm1(self.conv1(image)))]
        x = self.maxpool(features[0])
        for name in self.res_layers:
            x = getattr(self, name)(x)
            features.append(x)
        return tuple(features)


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """A timm model that returns N×C×H×W feature maps. Building it downloads no weights.

    Args:
        model_name: A name from `timm.list_models()`, other than a plain ViT.
        drop_path_rate: The stochastic depth rate, or None for the model's default.
    """

    def __init__(self, model_name: str, drop_path_rate: float | None = None) -> None:
        super().__init__()
        self.timm_model = create_timm_model(
            model_name, features_only=True, drop_path_rate=drop_path_rate
        )
        if is_plain_vit(getattr(self.timm_model, "model", None)):
            raise UserError(
                f"{model_name} is a plain ViT, whose feature maps all have the same size. "
                "Use `type='ViTBackbone'`."
            )
        self.channels_last = getattr(self.timm_model, "output_fmt", None) == "NHWC"

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        features = self.timm_model(image)
        return tuple(x.permute(0, 3, 1, 2) if self.channels_last else x for x in features)


@MODELS.register_module()
class ViTBackbone(BaseModule):
    """A plain ViT from timm that accepts any image size. Building it downloads no weights.

    The image is resized so that the patch grid has stride 16, regardless of the patch size.

    Args:
        model_name: The timm model name.
        blocks: For each feature map, the 1-based numbers of the blocks whose outputs are
            concatenated and resized. The last feature map has stride 32, the previous one 16,
            and so on. The default is four feature maps, from the last block of each quarter.
        frozen: Freeze the pretrained weights, which also skips their backward pass.
    """

    def __init__(
        self, model_name: str, blocks: Sequence[Sequence[int]] | None = None, frozen: bool = True
    ) -> None:
        super().__init__()
        vit = create_timm_model(model_name, num_classes=0)
        if not is_plain_vit(vit):
            raise UserError(f"{model_name} is not a plain ViT. Use `type='TimmBackbone'`.")
        vit.fc_norm = vit.attn_pool = None  # only the classifier uses them
        depth = len(vit.blocks)
        self.blocks = blocks or [[depth * quarter // 4] for quarter in (1, 2, 3, 4)]
        block_numbers = {number for group in self.blocks for number in group}
        if min(block_numbers) < 1 or max(block_numbers) != depth:
            raise UserError(
                f"{model_name} has blocks 1 to {depth}. `blocks` must be in that range and "
                f"include block {depth}."
            )
        self.timm_model = vit.requires_grad_(not frozen)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        vit = self.timm_model
        grid = _compute_grid_size(image, PATCH_STRIDE)
        tokens, outputs = self._embed_patches(image, grid), []
        for block in vit.blocks:
            tokens = block(tokens)
            outputs.append(tokens[:, vit.num_prefix_tokens :])

        features = []
        for stride_shift, block_numbers in enumerate(reversed(self.blocks)):
            patches = torch.cat([vit.norm(outputs[number - 1]) for number in block_numbers], 2)
            feature = patches.reshape(patches.shape[0], *grid, patches.shape[2]).permute(0, 3, 1, 2)
            features.append(
                resize(feature, _compute_grid_size(image, COARSEST_STRIDE >> stride_shift))
            )
        return tuple(reversed(features))

    def _embed_patches(self, image: Tensor, grid: Sequence[int]) -> Tensor:
        """Embed as timm does, but resize `pos_embed` without antialiasing, which cannot export."""
        vit = self.timm_model
        size = [cells * side for cells, side in zip(grid, vit.patch_embed.patch_size, strict=True)]
        patches = vit.patch_embed.proj(resize(image, size))
        patch_count = vit.patch_embed.num_patches
        positions = vit.pos_embed[0, -patch_count:].T.reshape(1, -1, *vit.patch_embed.grid_size)
        patches = patches + F.interpolate(positions, grid, mode="bicubic")
        tokens = patches.flatten(2).transpose(1, 2)
        if prefix_tokens := [
            token for token in (vit.cls_token, vit.reg_token) if token is not None
        ]:
            prefix = torch.cat(prefix_tokens, 1) + (
                0 if vit.no_embed_class else vit.pos_embed[:, :-patch_count]
            )
            tokens = torch.cat([prefix.expand(image.shape[0], -1, -1), tokens], 1)
        return vit.norm_pre(tokens)


@MODELS.register_module()
class JoinedBackbone(BaseModule):
    """Concatenates the feature maps of `context` to the coarsest feature maps of `detail`.

    Args:
        detail: The config of the backbone that locates edges, such as a small CNN.
        context: The config of the backbone that provides semantics, such as a ViT.
    """

    def __init__(self, detail: ConfigType, context: ConfigType) -> None:
        super().__init__()
        self.detail = MODELS.build(detail)
        self.context = MODELS.build(context)

    def imagenet_networks(self) -> list[nn.Module]:
        """Return this module, because `pretrained` maps each child's name to its weights."""
        return [self]

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        features, context = list(self.detail(image)), self.context(image)
        for index, context_feature in enumerate(context, -len(context)):
            features[index] = torch.cat(
                [features[index], resize_like(context_feature, features[index])], 1
            )
        return tuple(features)


def infer_feature_channels(backbone: nn.Module) -> list[int]:
    """Return the channel count of each feature map of `backbone`, by running it once."""
    was_training = backbone.training
    backbone.eval()
    with torch.no_grad():
        features = backbone(torch.zeros(1, 3, EXAMPLE_INPUT_SIZE, EXAMPLE_INPUT_SIZE))
    backbone.train(was_training)
    return [feature.shape[1] for feature in features]


def get_size_divisor(backbone: nn.Module) -> int | None:
    """Return the required divisor of the input size, which `backbone.size_multiple` can set."""
    divisors = (divisor for cls, divisor in _MMSEG_SIZE_DIVISORS if isinstance(backbone, cls))
    return getattr(backbone, "size_multiple", None) or next(divisors, None)


def create_timm_model(name: str, **kwargs: Any) -> Any:
    try:
        import timm
    except ImportError as error:
        raise UserError(f"{name} requires timm. Run `pip install timm`.") from error
    if not timm.is_model(name):
        raise UserError(f"timm has no model {name!r}. See `timm.list_models()`.")
    return timm.create_model(name, **kwargs)


def is_plain_vit(model: Any) -> bool:
    from timm.layers import PatchEmbed
    from timm.models import VisionTransformer

    return type(model) is VisionTransformer and type(model.patch_embed) is PatchEmbed


def _compute_grid_size(image: Tensor, stride: int) -> list[int]:
    return [(side + stride - 1) // stride for side in image.shape[2:]]
