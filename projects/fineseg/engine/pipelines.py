"""Editing data pipelines: input size, label type and native resolution."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fineseg.catalog import CONFIG_DIRECTORY
from fineseg.checkpoint.metadata import TTA_SCALES, check_native_resolution_support
from fineseg.errors import UserError

if TYPE_CHECKING:
    from mmengine import Config

TransformConfig = dict[str, Any]
RESIZE_TYPES = ("Resize", "SoftResize", "RandomResize")


class InputSizes(NamedTuple):
    scale: tuple[int, int] | None  # the resize target, or None for native resolution
    crop: int


def uses_native_resolution(model: Mapping[str, Any]) -> bool:
    return (model.get("test_cfg") or {}).get("mode") == "tiled"


def check_native_resolution_training(cfg: Config, is_binary: bool) -> None:
    # An `EncoderDecoder` is converted to a `Segmentor` before it is built.
    model_type = "Segmentor" if cfg.model.type == "EncoderDecoder" else cfg.model.type
    check_native_resolution_support(is_binary, {"type": model_type})


def get_train_pipeline(cfg: Config) -> list[TransformConfig]:
    if not cfg.get("train_dataloader"):
        raise UserError(f"{cfg.filename} is for testing only. Pass its base config.")
    dataset = cfg.train_dataloader.dataset
    return dataset.get("pipeline") or cfg.get("train_pipeline", [])


def get_train_size(cfg: Config) -> int | None:
    """Return the shorter side of the training input, or None if the pipeline sets no size."""
    sizes = [
        transform.get("crop_size") or transform.get("scale")
        for transform in get_train_pipeline(cfg)
    ]
    last_size = next(filter(None, reversed(sizes)), None)
    return min(last_size) if isinstance(last_size, tuple | list) else last_size


def set_train_pipeline(cfg: Config, is_binary: bool, sizes: InputSizes) -> None:
    """Keep the config's augmentation if it suits the label type, and otherwise use a default."""
    pipeline = get_train_pipeline(cfg)
    if not is_binary and any(transform.get("soft") for transform in pipeline):
        raise UserError(
            f"{cfg.filename} is a binary model, but the masks are multi-class. Use a model "
            "such as mpdnet_plus, or pass one name to --classes to merge the classes."
        )
    if _build_label_loader_config(is_binary)["type"] not in get_transform_types(pipeline):
        default_config = (
            CONFIG_DIRECTORY / "_base_" / "datasets" / ("dis5k.py" if is_binary else "camvid.py")
        )
        pipeline = copy_edge_transforms(pipeline, type(cfg).fromfile(default_config).train_pipeline)
    pipeline = [
        {key: value for key, value in transform.items() if key != "file_ids"}
        for transform in pipeline
    ]
    cfg.train_pipeline = resize_train_pipeline(pipeline, sizes)


def copy_edge_transforms(
    source: Iterable[TransformConfig], pipeline: list[TransformConfig]
) -> list[TransformConfig]:
    """Return `pipeline` with the `GenerateEdge` transforms of `source`, for heads that use them."""
    edge_transforms = [transform for transform in source if transform["type"] == "GenerateEdge"]
    return [
        *remove_transforms(pipeline[:-1], ["GenerateEdge"]),
        *edge_transforms,
        {"type": "PackSegInputs"},
    ]


def resize_train_pipeline(
    pipeline: Iterable[TransformConfig], sizes: InputSizes
) -> list[TransformConfig]:
    """Return a train `pipeline` for `sizes`. At native resolution, cropping replaces resizing."""
    pipeline = list(pipeline)
    if sizes.scale is None:
        pipeline = remove_transforms(pipeline, (*RESIZE_TYPES, "RandomTrim"))
        if "RandomCrop" not in get_transform_types(pipeline):
            loader_indices = [
                index
                for index, transform in enumerate(pipeline)
                if transform["type"].startswith("Load")
            ]
            pipeline.insert(loader_indices[-1] + 1, {"type": "RandomCrop"})
    changes: dict[str, TransformConfig] = {name: {"scale": sizes.scale} for name in RESIZE_TYPES}
    changes["RandomCrop"] = {"crop_size": (sizes.crop, sizes.crop)}
    return [{**transform, **changes.get(transform["type"], {})} for transform in pipeline]


def set_test_pipelines(
    cfg: Config,
    is_binary: bool,
    scale: tuple[int, int] | None,
    keep_ratio: bool,
    load_labels: TransformConfig | None = None,
) -> list[TransformConfig]:
    """Set the test and TTA pipelines and the model's mode. Return the evaluation pipeline."""

    def build_resize(factor: float) -> TransformConfig:
        if scale is None:
            return {"type": "Resize", "scale_factor": float(factor), "keep_ratio": True}
        scaled_size = tuple(round(side * factor) for side in scale)
        return {"type": "Resize", "scale": scaled_size, "keep_ratio": keep_ratio}

    load, pack = {"type": "LoadPhoto"}, {"type": "PackInputs"}
    label_loader = load_labels or _build_label_loader_config(is_binary)
    resize = [build_resize(1)] if scale else []
    flips = [{"type": "RandomFlip", "prob": prob} for prob in (0.0, 1.0)]
    views = [[build_resize(factor) for factor in TTA_SCALES], flips, [label_loader], [pack]]
    cfg.test_pipeline = [load, *resize, pack]
    cfg.tta_pipeline = [load, {"type": "TestTimeAug", "transforms": views}]
    cfg.model.test_cfg = {"mode": "tiled" if is_binary and scale is None else "whole"}
    # `MMSegInferencer` requires this type. fineseg's datasets replace it with `LoadPhoto`.
    return [{"type": "LoadImageFromFile"}, *resize, label_loader, pack]


def _build_label_loader_config(is_binary: bool) -> TransformConfig:
    return {"type": "LoadMask" if is_binary else "LoadLabels"}


def get_transform_types(pipeline: Iterable[TransformConfig]) -> set[str]:
    return {transform["type"] for transform in pipeline}


def remove_transforms(
    pipeline: Iterable[TransformConfig], types: Iterable[str]
) -> list[TransformConfig]:
    return [transform for transform in pipeline if transform["type"] not in types]
