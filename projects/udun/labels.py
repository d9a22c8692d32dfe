"""Trunk and structure labels, following LDF (Wei et al., 2020)."""

import warnings
from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS
from mmseg.structures import SegDataSample
from torch import Tensor

from fineseg.datasets.transforms import ResultsDict
from fineseg.errors import UserError
from fineseg.io.mask import IGNORE_INDEX


def decouple_trunk_and_structure(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split a uint8 `mask` into the trunk, which grows with edge distance, and the remainder."""
    blurred = cv2.blur(mask, (5, 5))
    if blurred.all():  # no background pixel to measure the distance from
        trunk = np.full_like(mask, 255)
    else:
        distance = np.sqrt(cv2.distanceTransform(blurred, cv2.DIST_L2, 5))
        trunk = (distance / (distance.max() or 1) * 255).astype(np.uint8)
    return trunk, cv2.subtract(mask, trunk)


@TRANSFORMS.register_module()
class TrunkStructureLabels(BaseTransform):
    """Computes UDUN's soft labels. It must follow all geometric transforms.

    Required keys: `gt_seg_map`, and optionally `gt_soft_mask`.
    Added keys: `gt_soft_maps`, the mask, trunk and structure as a 3×H×W uint8 array.
    """

    def transform(self, results: ResultsDict) -> ResultsDict:
        mask = results.get("gt_soft_mask")
        if mask is None:
            mask = _to_binary_mask(results["gt_seg_map"], IGNORE_INDEX, results.get("seg_map_path"))
        else:  # a rotation pads every mask with IGNORE_INDEX, which is foreground in a soft mask
            ignore_mask = results["gt_seg_map"][: mask.shape[0], : mask.shape[1]] == IGNORE_INDEX
            mask = mask * ~ignore_mask
        results["gt_soft_maps"] = np.stack([mask, *decouple_trunk_and_structure(mask)])
        return results


def stack_soft_labels(samples: Sequence[SegDataSample], ignore_index: int) -> Tensor:
    """Return mask, trunk and structure as N×3×H×W values in [0, 1], padded like `gt_sem_seg`.

    Missing `gt_soft_maps` are computed here, which is slower than in the data loader's workers.
    """
    height, width = samples[0].gt_sem_seg.data.shape[1:]
    labels = [
        sample.gt_soft_maps.data
        if "gt_soft_maps" in sample
        else _derive_soft_labels(sample, ignore_index)
        for sample in samples
    ]
    paddings = [(0, width - x.shape[2], 0, height - x.shape[1]) for x in labels]
    padded = [F.pad(x, pad) if any(pad) else x for x, pad in zip(labels, paddings, strict=True)]
    return torch.stack(padded) / 255


def _derive_soft_labels(sample: SegDataSample, ignore_index: int) -> Tensor:
    labels = sample.gt_sem_seg.data[0]
    _, right, _, bottom = sample.get("padding_size", (0, 0, 0, 0))
    unpadded = labels[: labels.shape[0] - bottom, : labels.shape[1] - right].cpu().numpy()
    mask = _to_binary_mask(unpadded, ignore_index, sample.get("seg_map_path"))
    return torch.from_numpy(np.stack([mask, *decouple_trunk_and_structure(mask)])).to(labels.device)


def _to_binary_mask(labels: np.ndarray, ignore_index: int, path: str | None) -> np.ndarray:
    ignore_mask, foreground = labels == ignore_index, labels == 1
    if (invalid_labels := labels[(labels > 1) & ~ignore_mask]).size:
        raise UserError(
            f"{path or 'A mask'} contains the label {invalid_labels[0]}, but UDUN supports only 0 "
            "and 1. Load a grayscale mask with `LoadMask`. For more classes, train MPDNet."
        )
    if not foreground.any() and ignore_mask.any():
        warnings.warn(
            f"A mask has no label 1, and {ignore_index} is `ignore_index`. If {ignore_index} is "
            "your foreground, load the masks with `LoadMask` instead of `LoadAnnotations`.",
            stacklevel=1,
        )
    return foreground.astype(np.uint8) * 255
