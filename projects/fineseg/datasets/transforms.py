"""Transforms that load, augment and pack images and labels as uint8."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.structures import PixelData
from mmseg.datasets import PackSegInputs
from mmseg.datasets.transforms import Resize
from mmseg.registry import TRANSFORMS
from mmseg.structures import SegDataSample
from PIL import Image

from fineseg.data.label_schema import format_out_of_range_error
from fineseg.errors import UserError
from fineseg.io.binary_mask import read_binary_mask
from fineseg.io.image import read_image
from fineseg.io.mask import IGNORE_INDEX, read_label_map
from fineseg.ops.masks import FOREGROUND_THRESHOLD_UINT8

ResultsDict = dict[str, Any]

PILLOW_CACHED_BLOCKS = 8  # memory blocks that Pillow reuses, at most 16 MB each

SOFT_MASK_KEY = "gt_soft_mask"


@TRANSFORMS.register_module()
class LoadPhoto(BaseTransform):
    """Load an image as 8-bit BGR, as mmseg's transforms expect, with EXIF orientation applied.

    Required keys: img_path. Added keys: img, img_shape, ori_shape.

    Args:
        value_range: The values that map to black and white in high-bit-depth images. The
            dataset's `value_range` takes precedence.
    """

    def __init__(self, value_range: Sequence[float] | None = None) -> None:
        self.value_range = value_range

    def transform(self, results: ResultsDict) -> ResultsDict:
        # Set in each worker. Without block reuse, a large image takes a sixth longer to read.
        Image.core.set_blocks_max(max(Image.core.get_blocks_max(), PILLOW_CACHED_BLOCKS))
        value_range = results.get("value_range") or self.value_range
        results["img"] = read_image(results["img_path"], "BGR", value_range)
        results["img_shape"] = results["ori_shape"] = results["img"].shape[:2]
        return results


@TRANSFORMS.register_module()
class LoadMask(BaseTransform):
    """Load a binary mask as labels 0 and 1, so that 255 remains `ignore_index`.

    Required keys: seg_map_path. Added keys: gt_seg_map, gt_soft_mask (if `soft`).

    Args:
        soft: Also keep the mask's values from 0 to 255.
    """

    def __init__(self, soft: bool = False) -> None:
        self.soft = soft

    def transform(self, results: ResultsDict) -> ResultsDict:
        if "seg_map_path" not in results:  # mmseg's inferencer runs the test pipeline without one
            return results
        schema = results.get("labelling")
        mask = (
            schema.read_soft_mask(results["mask"])
            if schema
            else read_binary_mask(results["seg_map_path"])
        )
        _add_label(results, "gt_seg_map", (mask > FOREGROUND_THRESHOLD_UINT8).view(np.uint8))
        if self.soft:
            _add_label(results, SOFT_MASK_KEY, mask)
        return results


@TRANSFORMS.register_module()
class LoadLabels(BaseTransform):
    """Load a label map, and apply the dataset's `reduce_zero_label` and `label_map`.

    Required keys: seg_map_path. Added keys: gt_seg_map.

    Args:
        file_ids: Each class's id in the files, if it is not the class index. Other ids become
            `ignore_index`.
    """

    def __init__(self, file_ids: Sequence[int] | None = None) -> None:
        self.ids = np.arange(256, dtype=np.uint8)
        if file_ids is not None:
            self.ids[:] = IGNORE_INDEX
            self.ids[list(file_ids)] = range(len(file_ids))

    def transform(self, results: ResultsDict) -> ResultsDict:
        if "seg_map_path" not in results:
            return results
        path, ids = results["seg_map_path"], self.ids
        if results.get("reduce_zero_label"):
            ids = np.where(ids == IGNORE_INDEX, ids, ids - 1)  # 0 wraps around to IGNORE_INDEX
        if label_map := results.get("label_map"):
            ids = np.array(
                [label_map.get(class_id, class_id) for class_id in ids.tolist()], np.uint8
            )
        schema = results.get("labelling")
        labels = cv2.LUT(schema.read(results["mask"]) if schema else read_label_map(path), ids)
        if schema and (invalid := (labels >= schema.num_classes) & (labels != IGNORE_INDEX)).any():
            values = np.unique(labels[invalid]).tolist()
            raise UserError(format_out_of_range_error(path, values, schema.num_classes))
        _add_label(results, "gt_seg_map", labels)
        return results


@TRANSFORMS.register_module()
class RandomTrim(BaseTransform):
    """Crop a random margin from the image and its labels.

    Required and modified keys: img, and those in seg_fields. Added keys: img_shape.

    Args:
        share: The maximum fraction of the width and of the height to remove. It is divided
            randomly between the two sides.
    """

    def __init__(self, share: float = 1 / 8) -> None:
        self.share = share

    def transform(self, results: ResultsDict) -> ResultsDict:
        window = tuple(self._sample_slice(length) for length in results["img"].shape[:2])
        for key in ("img", *results["seg_fields"]):
            results[key] = results[key][window]
        results["img_shape"] = results["img"].shape[:2]
        return results

    def _sample_slice(self, length: int) -> slice:
        removed = np.random.randint(int(length * self.share) + 1)
        start = np.random.randint(removed + 1)
        return slice(start, start + length - removed)


@TRANSFORMS.register_module()
class SoftResize(Resize):
    """mmseg's `Resize`, with bilinear interpolation for gt_soft_mask and pixel-aligned labels.

    The arguments and keys are those of `Resize`.
    """

    def _resize_seg(self, results: ResultsDict) -> None:
        size = results["img"].shape[1::-1]
        for key in results.get("seg_fields", []):
            method = cv2.INTER_LINEAR if key == SOFT_MASK_KEY else cv2.INTER_NEAREST_EXACT
            results[key] = cv2.resize(results[key], size, interpolation=method)


@TRANSFORMS.register_module()
class PackInputs(PackSegInputs):
    """mmseg's `PackSegInputs`, without the transposed copy or the conversion of labels to int64.

    All metrics accept uint8 labels, and `Segmentor` casts them on the device for any head.

    Required keys: img. Optional keys: gt_seg_map, gt_edge_map, gt_soft_maps.
    """

    def transform(self, results: ResultsDict) -> ResultsDict:
        def to_tensor(key: str) -> torch.Tensor:
            return torch.from_numpy(np.require(results[key], requirements=("C", "W")))

        keys = (*self.meta_keys, "name")  # "name" is the file name of a saved prediction
        sample = SegDataSample(metainfo={key: results[key] for key in keys if key in results})
        if "gt_seg_map" in results:
            sample.gt_sem_seg = PixelData(data=to_tensor("gt_seg_map")[None])
        if "gt_edge_map" in results:
            sample.gt_edge_map = PixelData(data=to_tensor("gt_edge_map")[None])
        if "gt_soft_maps" in results:
            sample.gt_soft_maps = PixelData(data=to_tensor("gt_soft_maps"))
        return {"inputs": to_tensor("img").permute(2, 0, 1), "data_samples": sample}


def _add_label(results: ResultsDict, key: str, label: np.ndarray) -> None:
    image_size = tuple(results.get("ori_shape", label.shape))
    if label.shape != image_size:
        raise UserError(
            f"{results['seg_map_path']} is {label.shape[1]}×{label.shape[0]}, but its image is "
            f"{image_size[1]}×{image_size[0]}. Save the mask at the image's size."
        )
    results[key] = label
    results.setdefault("seg_fields", []).append(key)
