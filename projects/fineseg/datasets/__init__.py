"""Datasets and transforms for mmseg's pipelines."""

from fineseg.datasets.datasets import DIS5KDataset, FolderDataset
from fineseg.datasets.transforms import (
    LoadLabels,
    LoadMask,
    LoadPhoto,
    PackInputs,
    RandomTrim,
    SoftResize,
)

__all__ = [
    "DIS5KDataset",
    "FolderDataset",
    "LoadLabels",
    "LoadMask",
    "LoadPhoto",
    "PackInputs",
    "RandomTrim",
    "SoftResize",
]
