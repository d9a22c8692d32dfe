"""Strict loading of pretrained weights into a backbone."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmseg.models import ResNet
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fineseg.checkpoint.download import resolve_local_path
from fineseg.checkpoint.safe_load import safe_torch_load
from fineseg.errors import UserError, format_bullets

_WRAPPER_PREFIX_PATTERN = re.compile(r"^(module\.|backbone\.|timm_model\.)+")
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")
_HINT = "Set `model.pretrained` to a matching weights file, or to None to train from scratch."


def find_pretrained(source: str) -> Path:
    """Return the file of `source`: a path, URL or Hugging Face model (`timm/resnet50.tv_in1k`)."""
    path = resolve_local_path(source)
    if path.is_file():
        return path
    if path.suffix in _FILE_SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise UserError(f"The pretrained weights file {source} does not exist. {_HINT}")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        cause = str(error).splitlines()[0]
        raise UserError(f"Cannot download {source} from Hugging Face: {cause} {_HINT}") from error


def find_imagenet_networks(backbone: Any) -> list[nn.Module]:
    """Return `backbone.imagenet_networks()`, else the ResNets in `backbone`, else `backbone`."""
    if hasattr(backbone, "imagenet_networks"):
        return list(backbone.imagenet_networks())
    return [child for child in backbone.modules() if isinstance(child, ResNet)] or [backbone]


def load_pretrained(backbone: nn.Module, source: str | Mapping[str, str]) -> None:
    """Load `source` into `backbone`. A mapping gives one source for each child module's name."""
    if isinstance(source, Mapping):
        for name, child_source in source.items():
            load_pretrained(backbone.get_submodule(name), child_source)
        return
    pretrained_state = {
        _normalize_key(key): value
        for key, value in _read_state_dict(find_pretrained(source)).items()
    }
    state: dict[str, Any] = {}
    missing = []
    for key, value in backbone.state_dict().items():
        is_batch_counter = key.endswith("num_batches_tracked")
        state[key] = value if is_batch_counter else pretrained_state.get(_normalize_key(key))
        if state[key] is None or state[key].shape != value.shape:
            missing.append(key)
    if missing:
        raise UserError(
            f"Cannot load {source}: {len(missing)} of the backbone's {len(state)} state_dict keys "
            "are missing or of the wrong shape, including:"
            f"{format_bullets(missing[:5])}\n{_HINT}"
        )
    # A ResNet-34 has every key of a ResNet-18, so unexpected keys must be checked too.
    stages = {key.split(".")[0] for key in state}
    expected_keys = {_normalize_key(key) for key in state}
    if unexpected := [
        key for key in pretrained_state if key not in expected_keys and key.split("_")[0] in stages
    ]:
        raise UserError(
            f"{source} is for a deeper backbone: it has the unexpected key {unexpected[0]}. {_HINT}"
        )
    backbone.load_state_dict(state)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        content = safe_torch_load(path)
        return content.get("state_dict", content)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is corrupt ({error}). {_HINT}") from error


def _normalize_key(key: str) -> str:
    # timm's feature wrapper turns `stages.0` into `stages_0`.
    return _WRAPPER_PREFIX_PATTERN.sub("", key).replace(".", "_")
