"""Building `ModelMetadata` from a config."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine import Config

from fineseg.checkpoint.metadata import ModelMetadata, Preprocessing
from fineseg.checkpoint.safe_load import sanitize_model_config
from fineseg.data.label_schema import LabelSchema, is_binary
from fineseg.errors import UserError
from fineseg.ops.masks import DEFAULT_THRESHOLD

_RESIZE_TYPES = ("Resize", "SoftResize")
_LOADING_TYPES = ("LoadPhoto", "LoadImageFromFile", "LoadMask", "LoadLabels", "LoadAnnotations")


def build_metadata(cfg: Config, dataset_meta: Mapping[str, Any] | None = None) -> ModelMetadata:
    model = cfg.model.to_dict()
    preprocessor = model.pop("data_preprocessor", None) or cfg.get("data_preprocessor") or {}
    model["train_cfg"] = None
    if model["type"] == "EncoderDecoder":  # same state_dict, but accepts any image size
        model["type"] = "Segmentor"
    head = get_last_decode_head(model)
    try:
        model = json.loads(json.dumps(sanitize_model_config(model)))
    except TypeError as error:
        raise UserError(
            f"Cannot serialize the model config: {error}. Specify each `type` as a string."
        ) from error

    # Prefer the dataset's pipeline: a child config may override it but not `test_pipeline`.
    dataset = (cfg.get("test_dataloader") or cfg.get("val_dataloader") or {}).get("dataset", {})
    size, keep_ratio = _parse_resize_settings(
        dataset.get("pipeline") or cfg.get("test_pipeline", [])
    )
    # Pipelines output BGR, and either flag reverses the channels.
    is_rgb = preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr")
    preprocessing = Preprocessing(
        size=size,
        keep_ratio=keep_ratio,
        mean=list(preprocessor.get("mean") or [0, 0, 0]),
        std=list(preprocessor.get("std") or [1, 1, 1]),
        channel_order="RGB" if is_rgb else "BGR",
        value_range=dataset.get("value_range"),
    )
    meta, num_classes = dataset_meta or {}, head.get("num_classes", 2)
    label_schema = get_dataset_label_schema(dataset)
    if label_schema:
        meta = {"classes": label_schema.classes, "palette": label_schema.palette}
    return ModelMetadata(
        model=model,
        preprocessing=preprocessing,
        classes=list(meta.get("classes") or map(str, range(num_classes))),
        palette=[[int(channel) for channel in color] for color in meta.get("palette") or []],
        is_binary=label_schema.is_binary if label_schema else is_binary(num_classes),
        align_corners=head.get("align_corners", False),
        threshold=get_threshold(cfg.model),
        label_schema=label_schema.to_json() if label_schema else None,
        split_digests=_find_split_manifest(cfg),
    )


def _find_split_manifest(cfg: Mapping[str, Any]) -> dict[str, str] | None:
    dataset = cfg.get("train_dataloader") or {}
    while "dataset" in dataset:  # also inside wrappers
        dataset = dataset["dataset"]
    manifest = dataset.get("manifest") or cfg.get("photos")  # `photos` is the legacy key
    return dict(manifest) if manifest else None


def get_last_decode_head(model: Mapping[str, Any]) -> Mapping[str, Any]:
    head = model["decode_head"]
    return head[-1] if isinstance(head, list) else head


def get_threshold(model: Mapping[str, Any]) -> float:
    return get_last_decode_head(model).get("threshold") or DEFAULT_THRESHOLD


def get_dataset_label_schema(dataset: Mapping[str, Any]) -> LabelSchema | None:
    """Return the label schema of a `FolderDataset` config, or None for another dataset type."""
    if dataset.get("type") != "FolderDataset":
        return None
    if stored := dataset.get("labelling"):
        return LabelSchema.from_json(stored)
    return LabelSchema.from_classes(
        dataset.get("classes"), dataset.get("palette"), dataset.get("ignored", ())
    )


def _parse_resize_settings(pipeline: Sequence[Mapping[str, Any]]) -> tuple[list[int] | None, bool]:
    transforms = [
        transform
        for transform in pipeline
        if transform["type"] not in _LOADING_TYPES and not str(transform["type"]).startswith("Pack")
    ]
    if not transforms:
        return None, True
    transform, *remaining = transforms
    if remaining or transform["type"] not in _RESIZE_TYPES or not transform.get("scale"):
        raise UserError(
            "A weights file supports one `Resize` with a `scale`, but the test pipeline has "
            f"{', '.join(str(item['type']) for item in transforms)}. Predict with `mmseg.apis`."
        )
    scale = transform["scale"]
    width, height = (scale, scale) if isinstance(scale, int) else scale
    return [height, width], transform.get("keep_ratio", False)
