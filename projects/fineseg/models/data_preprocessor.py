"""Packing of a training batch into one uint8 tensor, and its normalization on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.structures import PixelData
from mmseg.models import SegDataPreProcessor
from mmseg.structures import SegDataSample
from torch import Tensor

# The label fields that are packed. True pads a field with `seg_pad_val`, and False with 0.
LABEL_FIELDS = {
    "gt_sem_seg": True,
    "gt_edge_map": True,
    "gt_depth_map": True,
    "gt_soft_maps": False,
}
IMAGES, IMAGE_SIZES = "images", "image_sizes"
ALIGNMENT = 64  # bytes, so that a field of any dtype can be a view of the buffer


class PackedField(NamedTuple):
    """The location of one N×C×H×W or N×2 array in a `PackedBatch`."""

    offset: int
    byte_count: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False

    def get_view(self, buffer: Tensor) -> Tensor:
        values = buffer[self.offset : self.offset + self.byte_count].view(self.dtype)
        if not self.channels_last:
            return values.view(self.shape)
        batch_size, channels, height, width = self.shape
        return values.view(batch_size, height, width, channels).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class PackedBatch:
    """Padded images and labels in one uint8 `buffer`. `data_samples` hold everything else."""

    buffer: Tensor
    fields: dict[str, PackedField]
    label_dtypes: dict[str, torch.dtype]  # before packing, which downcasts int64 to uint8
    data_samples: list[SegDataSample]

    def pin_memory(self) -> PackedBatch:
        """Return a copy in pinned memory. `DataLoader` calls this on its pinning thread."""
        return replace(self, buffer=self.buffer.pin_memory())


def pack_batch(
    samples: Sequence[Mapping[str, Any]],
    size: Sequence[int] | None,
    size_divisor: int | None,
    seg_pad_val: int,
) -> PackedBatch:
    """Collate the outputs of `PackInputs` or `PackSegInputs`, with mmseg's padding."""
    images = [sample["inputs"] for sample in samples]
    data_samples = [sample["data_samples"] for sample in samples]
    image_sizes = np.array([image.shape[1:] for image in images], np.int32)
    divisor = size_divisor or 1
    padded_size = np.maximum(-(-image_sizes.max(0) // divisor) * divisor, size or 0)
    paddings = padded_size - image_sizes

    arrays = {IMAGES: [image.numpy() for image in images]}
    label_dtypes = {}
    for name in LABEL_FIELDS:
        if all(name in sample for sample in data_samples):
            labels = [sample.get(name).data for sample in data_samples]
            arrays[name] = _downcast_labels([x.numpy() for x in labels], seg_pad_val)
            label_dtypes[name] = labels[0].dtype

    fields = {IMAGE_SIZES: PackedField(0, image_sizes.nbytes, image_sizes.shape, torch.int32)}
    end = image_sizes.nbytes
    for name, field_arrays in arrays.items():
        first_array, offset = field_arrays[0], -(-end // ALIGNMENT) * ALIGNMENT
        height, width = (first_array.shape[1:] + paddings[0]).tolist()
        shape = len(field_arrays), len(first_array), height, width
        end = offset + int(np.prod(shape)) * first_array.itemsize
        dtype = images[0].dtype if name == IMAGES else label_dtypes[name]
        dtype = torch.uint8 if first_array.dtype == np.uint8 else dtype
        # Keep the pipeline's memory format, so that packing transposes nothing.
        fields[name] = PackedField(
            offset, end - offset, shape, dtype, first_array.strides[0] == first_array.itemsize
        )

    buffer = torch.empty(end, dtype=torch.uint8)
    fields[IMAGE_SIZES].get_view(buffer).numpy()[:] = image_sizes
    for name, field_arrays in arrays.items():
        pad_value = seg_pad_val if LABEL_FIELDS.get(name) else 0
        for target, array in zip(fields[name].get_view(buffer).numpy(), field_arrays, strict=True):
            height, width = array.shape[1:]
            target[:, :height, :width] = array
            target[:, height:] = target[:, :, width:] = pad_value

    stripped_samples = []
    for sample, image, (bottom, right) in zip(data_samples, images, paddings.tolist(), strict=True):
        other_fields = {key: value for key, value in sample.items() if key not in label_dtypes}
        padding = {"padding_size": (0, right, 0, bottom), "pad_shape": fields[IMAGES].shape[2:]}
        metainfo = {**sample.metainfo, "img_shape": tuple(image.shape[1:]), **padding}
        stripped_samples.append(type(sample)(metainfo=metainfo, **other_fields))
    return PackedBatch(buffer, fields, label_dtypes, stripped_samples)


class BatchPreProcessor(SegDataPreProcessor):
    """A `SegDataPreProcessor` that uploads each training batch in one asynchronous copy.

    `Segmentor` builds this instead of the base class. The outputs are identical.
    """

    def get_collate_fn(self) -> partial[PackedBatch]:
        """Return a `collate_fn` that packs batches in the `DataLoader`'s workers."""
        size_kwargs = {"size": self.size, "size_divisor": self.size_divisor}
        return partial(pack_batch, **size_kwargs, seg_pad_val=self.seg_pad_val)

    def pack(self, data: Mapping[str, Any]) -> PackedBatch:
        """Pack a batch from mmengine's default `collate_fn`."""
        pairs = zip(data["inputs"], data["data_samples"], strict=True)
        samples = [
            {"inputs": image.cpu(), "data_samples": sample if image.is_cpu else sample.cpu()}
            for image, sample in pairs
        ]
        return self.get_collate_fn()(samples)

    def forward(self, data: Any, training: bool = False) -> dict[str, Any]:
        if not training:
            return super().forward(data, training)
        if not isinstance(data, PackedBatch):
            data = self.pack(data)
        on_gpu = self.device.type == "cuda"
        buffer = (data.pin_memory() if on_gpu else data).buffer.to(self.device, non_blocking=True)
        views = {name: field.get_view(buffer) for name, field in data.fields.items()}

        images = views[IMAGES]
        if self._channel_conversion and images.shape[1] == 3:
            images = images.flip(1)
        # On a CPU the first convolution selects the format: channels-last can crash some models.
        memory_format = torch.channels_last if on_gpu else torch.contiguous_format
        is_double = self._enable_normalize and self.mean.dtype == torch.float64
        dtype = torch.float64 if is_double else torch.float32
        images = images.to(dtype, memory_format=memory_format, copy=True)
        if self._enable_normalize:
            images.sub_(self.mean).div_(self.std)
        if any(any(sample.padding_size) for sample in data.data_samples):
            images.masked_fill_(_get_padding_mask(views[IMAGE_SIZES], images), self.pad_val)

        # Custom fields remain in the samples, and are uploaded one by one.
        data_samples = [self.cast_data(x) if x.keys() else x for x in data.data_samples]
        for name, dtype in data.label_dtypes.items():
            labels = views[name].to(torch.int64 if name == "gt_sem_seg" else dtype)
            for sample, label in zip(data_samples, labels.unbind(), strict=True):
                setattr(sample, name, PixelData(data=label))
        if self.batch_augments is not None:
            images, data_samples = self.batch_augments(images, data_samples)
        return {"inputs": images, "data_samples": data_samples}


def _downcast_labels(labels: list[np.ndarray], pad_value: int) -> list[np.ndarray]:
    """Convert int64 labels to uint8 if they and `pad_value` fit, which shortens the upload."""
    is_candidate = labels[0].dtype == np.int64 and 0 <= pad_value <= 255
    if is_candidate and all(0 <= x.min() <= x.max() <= 255 for x in labels):
        return [x.astype(np.uint8) for x in labels]
    return labels


def _get_padding_mask(image_sizes: Tensor, images: Tensor) -> Tensor:
    """Return an N×1×H×W mask that is True outside each image's unpadded size."""
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[2:])
    heights, widths = image_sizes[:, :, None, None, None].unbind(1)
    return (rows[:, None] >= heights) | (columns >= widths)
