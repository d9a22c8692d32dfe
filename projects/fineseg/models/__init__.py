"""Backbones, losses and segmentors that any segmentation network can use."""

from fineseg.models.backbones import JoinedBackbone, ResNetWithStem, TimmBackbone, ViTBackbone
from fineseg.models.losses import CentreLineLoss, SoftBCELoss, SoftIoULoss, ThinPartsLoss
from fineseg.models.segmentor import Segmentor, SoftTTAModel

__all__ = [
    "CentreLineLoss",
    "JoinedBackbone",
    "ResNetWithStem",
    "Segmentor",
    "SoftBCELoss",
    "SoftIoULoss",
    "SoftTTAModel",
    "ThinPartsLoss",
    "TimmBackbone",
    "ViTBackbone",
]
