"""A two-layer convolutional network, for testing backends."""

import torch
from torch import nn

from fineseg.checkpoint.metadata import ModelMetadata, Preprocessing
from fineseg.models.deploy import InferenceNetwork


class TinySegmentor(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, class_count, 1)
        self.out_channels = class_count

    def encode_decode(self, images, metas):
        return self.last(self.first(images))


def build_tiny_network(class_count, size=(12, 16)):
    torch.manual_seed(0)
    preprocessing = Preprocessing(size, size is None, [120] * 3, [60] * 3)
    description = ModelMetadata(
        {}, preprocessing, ["a"] * class_count, [], is_binary=class_count == 1
    )
    return InferenceNetwork(TinySegmentor(class_count), description).requires_grad_(False)
