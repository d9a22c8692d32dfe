"""Postprocessing in torch: from logits to probabilities and predictions, in bounded memory.

`inference/postprocess.py` does the same in NumPy, and `inference/onnx/wrapping.py` in ONNX.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.errors import UserError
from fineseg.models.layers import resize, upcast_to_float32
from fineseg.ops import masks
from fineseg.ops.argmax import resize_and_argmax


def require_finite(logits: Tensor, image_path: str | None) -> None:
    """Raise `UserError` on NaN or infinity, which an argmax or a threshold would hide."""
    if not logits.isfinite().all():
        raise UserError(
            f"The model's output for {image_path or 'an image'} is not finite. Use an "
            "earlier checkpoint, or train with a lower learning rate, a larger --size or --batch, "
            "or amp=False."
        )


def to_probabilities(logits: Tensor) -> Tensor:
    """Apply a sigmoid to [N×]1×H×W logits, or a softmax over the channels of [N×]C×H×W logits."""
    logits = upcast_to_float32(logits)
    return logits.sigmoid() if logits.shape[-3] == 1 else logits.softmax(-3)


def to_logits_(probabilities: Tensor) -> Tensor:
    """Invert `to_probabilities` in place. The result is finite."""
    if probabilities.shape[-3] == 1:
        return probabilities.logit_(torch.finfo(torch.float32).eps)
    return probabilities.clamp_(min=1e-30).log_()


def postprocess_logits(
    logits: Tensor, size: Sequence[int], metadata: ModelMetadata, triton: bool = False
) -> Tensor:
    """Return N probability maps (uint8) or label maps of `size`, on the device of `logits`."""
    align_corners = metadata.align_corners
    if metadata.is_binary:
        return probability_to_uint8(
            to_probabilities(resize(logits.float(), size, align_corners))[:, 0]
        )
    if triton:
        from fineseg.ops.kernels import launching

        if logits.numel() < launching.MAX_ELEMENTS:
            return launching.resize_and_argmax(logits, size, align_corners)
    dtype = getattr(torch, masks.get_index_dtype(logits.shape[1]))
    return torch.stack(
        [compute_label_map(image_logits, size, align_corners).to(dtype) for image_logits in logits]
    )


def compute_confidence(logits: Tensor, size: Sequence[int], metadata: ModelMetadata) -> Tensor:
    max_probability = to_probabilities(logits).amax(1, keepdim=True)
    return probability_to_uint8(resize(max_probability, size, metadata.align_corners)[:, 0])


def compute_label_map(logits: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """Return the argmax of C×h×w `logits` resized to `size`, without allocating C×H×W values."""
    logits = upcast_to_float32(logits.detach())
    if logits.device.type == "cpu":
        return torch.from_numpy(resize_and_argmax(logits.numpy(), size, align_corners))
    return compute_chunked_argmax(logits, size, align_corners)


def compute_chunked_argmax(logits: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    chunk_size = max(1, masks.MAX_LOGIT_ELEMENTS // (size[0] * size[1]))
    max_logits, labels = resize(logits[None, :chunk_size], size, align_corners)[0].max(0)
    for start in range(chunk_size, len(logits), chunk_size):
        chunk_max, chunk_labels = resize(
            logits[None, start : start + chunk_size], size, align_corners
        )[0].max(0)
        labels = torch.where(chunk_max > max_logits, chunk_labels + start, labels)
        max_logits = torch.maximum(chunk_max, max_logits)
    return labels


def compute_foreground_probability(seg_logits: Tensor) -> Tensor:
    """Return an H×W probability map. mmseg stores one channel as probability, two as logits."""
    seg_logits = upcast_to_float32(seg_logits)
    return seg_logits[0] if len(seg_logits) == 1 else (seg_logits[1] - seg_logits[0]).sigmoid()


def probability_to_uint8(probability: Tensor) -> Tensor:
    return (probability * 255).round_().to(torch.uint8)
