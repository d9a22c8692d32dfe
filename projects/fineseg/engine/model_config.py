"""Editing a model config: its class count, crop size and pretrained weights."""

from collections.abc import Iterator
from typing import Any
from urllib.request import Request, urlopen

from mmengine import Config
from mmengine.runner.checkpoint import get_external_models

from fineseg.checkpoint.io import read_checkpoint
from fineseg.errors import UserError
from fineseg.io.files import StrPath

ComponentConfig = dict[str, Any]


def iter_config_dicts(config: Any) -> Iterator[ComponentConfig]:
    """Yield every dict in `config`, recursively."""
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    if isinstance(config, list | tuple):
        for item in config:
            yield from iter_config_dicts(item)


def set_num_classes(cfg: Config, num_classes: int, is_binary: bool, crop_size: int) -> None:
    model = cfg.model
    for component in iter_config_dicts([model.decode_head, model.get("auxiliary_head")]):
        # STDC's detail head always has two classes: edge and non-edge.
        if (
            component.get("num_classes", num_classes) != num_classes
            and component.get("type") != "STDCHead"
        ):
            component["num_classes"] = num_classes
            component.pop("out_channels", None)
        if not is_binary and component.get("out_channels") == 1 and "num_classes" in component:
            del component["out_channels"]
        if len(component.get("class_weight") or ()) != num_classes:
            component.pop("class_weight", None)
    set_crop_size(cfg, crop_size)


def set_crop_size(cfg: Config, crop_size: int) -> None:
    preprocessor = cfg.model.get("data_preprocessor") or cfg.data_preprocessor
    cfg.model.data_preprocessor = {
        **preprocessor,
        "size": (crop_size, crop_size),
        "size_divisor": None,
    }


def convert_to_segmentor(model: ComponentConfig) -> None:
    """Convert an `EncoderDecoder` config in place.

    mmseg's `pretrained` moves to the backbone, since `Segmentor` interprets that key differently.
    """
    if model["type"] == "EncoderDecoder":
        model["type"] = "Segmentor"
        if source := model.pop("pretrained", None):
            model["backbone"]["pretrained"] = source


def use_imagenet_weights(model: ComponentConfig, allow_random_init: bool = True) -> list[str]:
    """Select the pretrained weights of an mmseg zoo model, and return messages to log.

    A ResNet gets timm's weights. Another backbone keeps its checkpoint if that is reachable, and is
    otherwise initialized randomly.
    """
    if model["type"] == "Segmentor":
        return []
    resnets = _find_resnet_configs(model)
    if model["type"] == "EncoderDecoder":
        convert_to_segmentor(model)
        if len(resnets) == 1:
            had_deep_stem = resnets[0]["type"] == "ResNetV1c"
            remove_pretrained(model)
            resnets[0]["type"] = "ResNet"
            model["pretrained"] = f"timm/resnet{resnets[0]['depth']}.tv_in1k"
            note = "The ResNet uses the 7×7 stem, to match timm's ImageNet weights."
            return [note] if had_deep_stem else []

    candidates = [
        component.get("pretrained") or component.get("checkpoint")
        for component in iter_config_dicts(model)
    ]
    sources = [source for source in candidates if isinstance(source, str)]
    unreachable = [source for source in sources if not _is_reachable(source)]
    if sources and not unreachable:
        return []
    if unreachable and not allow_random_init:
        raise UserError(f"Cannot download {unreachable[0]}.")
    remove_pretrained(model)
    return ["Training from scratch: no ImageNet weights are available."]


def adapt_model_to_checkpoint(model: ComponentConfig, weights: StrPath) -> None:
    """Match `model` to the layers in `weights`, which may differ in two ways.

    `use_imagenet_weights` may have replaced the deep stem, and some `mpdnet_lite` checkpoints
    classify all four feature maps.
    """
    remove_pretrained(model)
    convert_to_segmentor(model)
    state_dict = read_checkpoint(weights)["state_dict"]
    if not any(".stem." in key for key in state_dict):
        for resnet in _find_resnet_configs(model):
            resnet["type"] = "ResNet"
    for head in iter_config_dicts(model["decode_head"]):
        if head.get("in_index") == (0,) and "decode_head.classifier.levels.3.weight" in state_dict:
            head["in_index"] = (0, 1, 2, 3)


def _find_resnet_configs(model: ComponentConfig) -> list[ComponentConfig]:
    return [
        component
        for component in iter_config_dicts(model["backbone"])
        if component.get("type") in ("ResNet", "ResNetV1c")
    ]


def remove_pretrained(model: ComponentConfig) -> None:
    for component in iter_config_dicts(model):
        component.pop("pretrained", None)
        if any(
            init.get("type") == "Pretrained"
            for init in iter_config_dicts(component.get("init_cfg"))
        ):
            component["init_cfg"] = None


def _is_reachable(source: str) -> bool:
    url = get_external_models().get(source.removeprefix("open-mmlab://"), source)
    try:
        with urlopen(Request(url, method="HEAD"), timeout=10) if "://" in url else open(url):  # noqa: PTH123
            return True
    except OSError:
        return False
