"""MPDNet with separate paths as in the paper: the baseline of `fineseg benchmark`."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fineseg.models.layers import resize_like


class SeparatePaths(nn.Module):
    """Runs one neck for each path, and concatenates their first `feature_count` outputs."""

    def __init__(self, neck: nn.Module, paths: int, feature_count: int) -> None:
        super().__init__()
        self.necks = nn.ModuleList(_extract_path(neck, index, paths) for index in range(paths))
        self.feature_count = feature_count

    def forward(self, stages: Sequence[Tensor]) -> tuple[Tensor, ...]:
        outputs = [neck(stages) for neck in self.necks]
        features = [
            torch.cat([output[i] for output in outputs], 1) for i in range(self.feature_count)
        ]
        return (*features, *outputs[0][self.feature_count :])


class ConcatClassifiers(nn.Module):
    """For each path, one 1×1 convolution on its resized and concatenated feature maps."""

    def __init__(self, classifiers: Sequence[Any]) -> None:
        super().__init__()
        paths = classifiers[0].groups
        weights = torch.cat([conv.weight.data for conv in classifiers], 1).chunk(paths)
        self.convs = nn.ModuleList()
        for weight, bias in zip(weights, classifiers[0].bias.data.chunk(paths), strict=True):
            conv = nn.Conv2d(weight.shape[1], len(weight), 1)
            conv.weight, conv.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
            self.convs.append(conv)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        paths = zip(*(feature.chunk(len(self.convs), 1) for feature in features), strict=True)
        logits = [
            conv(
                torch.cat([resize_like(feature, path_features[0]) for feature in path_features], 1)
            )
            for conv, path_features in zip(self.convs, paths, strict=True)
        ]
        return torch.cat(logits, 1)


def _extract_path(neck: nn.Module, index: int, paths: int) -> nn.Module:
    """Return a copy of `neck` with only path `index`. Output channels are ordered by path."""
    path_neck: Any = copy.deepcopy(neck)
    path_neck.aspp.paths = 1
    for tensor in (*path_neck.parameters(), *path_neck.buffers()):
        if tensor.ndim:
            tensor.data = tensor.data.chunk(paths)[index].clone()
    for module in path_neck.modules():
        if isinstance(module, nn.Conv2d):
            module.groups = max(1, module.groups // paths)
        elif isinstance(module, nn.GroupNorm):
            module.num_groups //= paths
        elif isinstance(module, nn.InstanceNorm2d):
            module.num_features //= paths
    return path_neck
