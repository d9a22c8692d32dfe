"""mmseg's encoder-decoder and TTA model, with strict pretrained loading and bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseTTAModel
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from fineseg.errors import UserError
from fineseg.models.backbones import get_size_divisor, infer_feature_channels
from fineseg.models.data_preprocessor import BatchPreProcessor
from fineseg.models.decode_head import MultiScaleDecodeHead
from fineseg.models.layers import ConfigType, pad_symmetric_to_multiple, resize, upcast_to_float32
from fineseg.models.loss_adapters import check_mmseg_head, to_module_list
from fineseg.models.postprocess import (
    compute_label_map,
    require_finite,
    to_logits_,
    to_probabilities,
)
from fineseg.models.pretrained import find_imagenet_networks, load_pretrained
from fineseg.ops.masks import TILE_ALIGNMENT, Window, limit_logits_size, predict_tiled
from fineseg.utils.devices import is_out_of_memory

FROM_BACKBONE = "backbone"


@MODELS.register_module()
class Segmentor(EncoderDecoder):
    """An `EncoderDecoder` with strict pretrained loading and tiled inference.

    `test_cfg.mode="tiled"` predicts in overlapping tiles at native resolution. Labels may be
    uint8. A loss that cannot train a head's single output channel raises `UserError`.

    Args:
        backbone: The backbone's config.
        decode_head: The decode head's config.
        neck: The neck's config. `in_channels="backbone"` is replaced by the backbone's channel
            counts.
        auxiliary_head: One config or a list. It also accepts `in_channels="backbone"`.
        pretrained: A Hugging Face model name, a path or a URL, or a mapping from the backbone's
            child names to those. It is loaded only when training starts.
        **kwargs: Passed to `EncoderDecoder`.
    """

    # A compiled or captured equivalent of `EncoderDecoder.loss`, which the runner may set.
    loss_function: Callable[[Tensor, list[SegDataSample]], dict[str, Tensor]] | None = None

    def __init__(
        self,
        backbone: ConfigType,
        decode_head: ConfigType,
        neck: ConfigType | None = None,
        auxiliary_head: ConfigType | list[ConfigType] | None = None,
        pretrained: str | Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        preprocessor = kwargs.get("data_preprocessor")
        if isinstance(preprocessor, dict) and preprocessor["type"] == "SegDataPreProcessor":
            kwargs["data_preprocessor"] = {**preprocessor, "type": BatchPreProcessor}
        super().__init__(backbone, decode_head, **kwargs)
        self.pretrained = pretrained
        if neck is not None:
            self.neck = MODELS.build(self._resolve_in_channels(neck))
        self._init_auxiliary_head(self._resolve_in_channels(auxiliary_head))
        if self._is_tiled and hasattr(self.backbone, "prepare_for_tiles"):
            self.backbone.prepare_for_tiles()
        if kwargs.get("train_cfg", {}) is not None:  # in mmseg, None means inference only
            for head in [self.decode_head, *to_module_list(getattr(self, "auxiliary_head", None))]:
                if not isinstance(head, MultiScaleDecodeHead):
                    check_mmseg_head(head)

    def _resolve_in_channels(self, module_cfg: Any) -> Any:
        if isinstance(module_cfg, list):
            return [self._resolve_in_channels(cfg) for cfg in module_cfg]
        if module_cfg is not None and module_cfg.get("in_channels") == FROM_BACKBONE:
            return {**module_cfg, "in_channels": infer_feature_channels(self.backbone)}
        return module_cfg

    def init_weights(self) -> None:
        super().init_weights()
        if self.pretrained:
            for backbone in find_imagenet_networks(self.backbone):
                load_pretrained(backbone, self.pretrained)

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        for sample in data_samples:  # upcast here, because uint8 transfers faster
            if sample.gt_sem_seg.data.dtype != torch.int64:
                sample.gt_sem_seg.data = sample.gt_sem_seg.data.long()
        return (self.loss_function or super().loss)(inputs, data_samples)

    def _decode_head_forward_train(self, inputs: Any, data_samples: Any) -> dict[str, Tensor]:
        with explain_channel_mismatch([self.decode_head], inputs):
            return super()._decode_head_forward_train(inputs, data_samples)

    def _auxiliary_head_forward_train(self, inputs: Any, data_samples: Any) -> dict[str, Tensor]:
        with explain_channel_mismatch(to_module_list(self.auxiliary_head), inputs):
            return super()._auxiliary_head_forward_train(inputs, data_samples)

    def encode_decode(self, inputs: Tensor, batch_img_metas: Sequence[ConfigType]) -> Tensor:
        """Pad `inputs` to the required size divisor, if any, and crop the logits back."""
        multiple = math.lcm(
            TILE_ALIGNMENT if self._is_tiled else 1, get_size_divisor(self.backbone) or 1
        )
        if multiple == 1:
            return super().encode_decode(inputs, batch_img_metas)
        height, width = inputs.shape[2:]
        padded = pad_symmetric_to_multiple(inputs, multiple)
        logits = super().encode_decode(padded, [{"img_shape": padded.shape[2:]}])
        return resize(logits, padded.shape[2:], self.align_corners)[..., :height, :width]

    @property
    def _is_tiled(self) -> bool:
        return (self.test_cfg or {}).get("mode") == "tiled"

    def inference(self, inputs: Tensor, batch_img_metas: Sequence[ConfigType]) -> Tensor:
        if not self._is_tiled:
            return super().inference(inputs, batch_img_metas)

        def predict_tile(window: Window) -> np.ndarray:
            logits = self.encode_decode(inputs[..., window[0], window[1]], []).float()
            require_finite(logits, batch_img_metas[0].get("img_path"))
            return to_probabilities(logits).cpu().numpy()

        # Tiles are blended as probabilities, as in `fineseg predict`.
        return to_logits_(
            torch.from_numpy(predict_tiled(predict_tile, inputs.shape[2:], blend=True))
        )

    def postprocess_result(
        self, seg_logits: Tensor, data_samples: list[SegDataSample] | None = None
    ) -> list[SegDataSample]:
        """Postprocess as mmseg does, but limit the size of multi-class `seg_logits`."""
        seg_logits = upcast_to_float32(seg_logits)
        for index, logits in enumerate(seg_logits):
            require_finite(logits, data_samples[index].get("img_path") if data_samples else None)
        if self.out_channels <= 2 or data_samples is None:
            return super().postprocess_result(seg_logits, data_samples)
        for logits, sample in zip(seg_logits, data_samples, strict=True):
            logits = _undo_padding_and_flip(logits, sample.metainfo)
            size = limit_logits_size(sample.ori_shape, len(logits))
            labels = compute_label_map(logits, sample.ori_shape, self.align_corners)
            sample.seg_logits = PixelData(data=resize(logits[None], size, self.align_corners)[0])
            sample.pred_sem_seg = PixelData(data=labels[None].long())
        return data_samples


@MODELS.register_module()
class SoftTTAModel(BaseTTAModel):
    """Averages the probabilities of the augmented views, and stores the mean in `seg_logits`.

    mmseg's `SegTTAModel` stores the last view, and applies a one-channel head's sigmoid twice.

    Args:
        module: The segmentor or its config.
    """

    def test_step(self, data: dict[str, list[Any]]) -> list[SegDataSample]:
        def predict_views(index: int) -> Iterator[SegDataSample]:
            # One view at a time, so that memory does not grow with the number of views.
            for inputs, samples in zip(data["inputs"], data["data_samples"], strict=True):
                batch = {"inputs": [inputs[index]], "data_samples": [samples[index].new()]}
                yield self.module.test_step(batch)[0]

        return self.merge_preds([predict_views(index) for index in range(len(data["inputs"][0]))])

    def merge_preds(self, images: Sequence[Iterable[SegDataSample]]) -> list[SegDataSample]:
        return [self._average_views(views) for views in images]

    def _average_views(self, views: Iterable[SegDataSample]) -> SegDataSample:
        total: Any = 0
        view_count = 0
        for sample in views:
            seg_output = sample.seg_logits.data.float()
            total += seg_output if len(seg_output) == 1 else to_probabilities(seg_output)
            view_count += 1
        mean = total / view_count
        if len(mean) == 1:
            labels = (mean > self.module.decode_head.threshold).to(mean)
        else:
            labels = compute_label_map(mean, sample.ori_shape, self.module.align_corners)
            labels = labels[None].long()
            mean = to_logits_(mean)
        sample.seg_logits, sample.pred_sem_seg = PixelData(data=mean), PixelData(data=labels)
        return sample


@contextmanager
def explain_channel_mismatch(heads: Sequence[Any], features: Sequence[Tensor]) -> Iterator[None]:
    """Convert a head's failure to a `UserError` if its `in_channels` do not match `features`.

    The check runs only after a failure, because some of mmseg's heads use other feature maps than
    they declare.
    """
    try:
        yield
    except (RuntimeError, IndexError) as error:
        channels = [feature.shape[1] for feature in features if isinstance(feature, Tensor)]
        mismatched_heads = [head for head in heads if not _matches_feature_channels(head, channels)]
        if not mismatched_heads or is_out_of_memory(error):
            raise
        head = mismatched_heads[0]
        raise UserError(
            f"{type(head).__name__} expects {head.in_channels} channels at in_index="
            f"{head.in_index}, but its input feature maps have {channels}. Fix its "
            f"`in_index` or `in_channels`. ({error})"
        ) from error


def _matches_feature_channels(head: Any, channels: list[int]) -> bool:
    if getattr(head, "in_index", None) is None:
        return True
    indices = np.ravel(head.in_index)
    if not all(-len(channels) <= index < len(channels) for index in indices):
        return False
    selected_channels = [channels[index] for index in indices]
    if isinstance(head.in_channels, int):  # one feature map, or several concatenated
        return head.in_channels == sum(selected_channels)
    return (
        head.in_channels is None
        or list(head.in_channels[-len(selected_channels) :]) == selected_channels
    )


def _undo_padding_and_flip(logits: Tensor, metainfo: ConfigType) -> Tensor:
    padding = metainfo.get("img_padding_size") or metainfo.get("padding_size") or (0, 0, 0, 0)
    left, right, top, bottom = padding
    logits = logits[:, top : logits.shape[1] - bottom, left : logits.shape[2] - right]
    if metainfo.get("flip"):
        logits = logits.flip(2 if metainfo["flip_direction"] == "horizontal" else 1)
    return logits
