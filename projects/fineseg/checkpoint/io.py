"""Writing and loading weights files and training checkpoints."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmcv.cnn import ConvModule
from mmengine import ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.runner import CheckpointLoader
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from safetensors.torch import load_file, save
from torch import Tensor, nn

from fineseg.checkpoint.download import is_url, resolve_local_path
from fineseg.checkpoint.metadata import METADATA_KEY, ModelMetadata, read_metadata_json
from fineseg.checkpoint.safe_load import safe_torch_load, validate_model_config
from fineseg.errors import UserError, format_bullets
from fineseg.io.files import StrPath
from fineseg.io.output_writer import OutputWriter
from fineseg.visualization.overlay import get_class_colors

StateDict = Mapping[str, Tensor]


def find_classifier_keys(model: Any) -> list[str]:
    """Return the names of the per-class parameters. A head may define `class_layers()`."""
    parameter_ids: set[int] = set()
    for head in (module for module in model.modules() if isinstance(module, BaseDecodeHead)):
        if hasattr(head, "class_layers"):
            parameter_ids.update(map(id, nn.ModuleList(head.class_layers()).parameters()))
        elif head.num_classes == model.num_classes:  # excludes e.g. an edge head
            parameter_ids.update(map(id, _find_per_class_parameters(head, head.out_channels)))
    return [name for name, tensor in model.named_parameters() if id(tensor) in parameter_ids]


def _find_per_class_parameters(module: nn.Module, num_classes: int) -> Iterator[Tensor]:
    """Skip each `ConvModule`: a hidden layer has `num_classes` channels only by coincidence."""
    if isinstance(module, ConvModule):
        return
    for tensor in module.parameters(recurse=False):
        if tensor.shape[:1] == (num_classes,) or tensor.shape[:2] == (1, num_classes):
            yield tensor
    for child in module.children():
        yield from _find_per_class_parameters(child, num_classes)


def save_weights(
    path: StrPath,
    state_dict: StateDict,
    metadata: ModelMetadata,
    writer: OutputWriter | None = None,
    cache_key: str = "",
) -> None:
    tensors = {key: value.detach().cpu().contiguous().clone() for key, value in state_dict.items()}
    # Not `save_file`, which leaves the file unreadable to other users.
    content = save(tensors, {METADATA_KEY: metadata.to_json()})
    (writer or OutputWriter(overwrite=True)).write_bytes(path, content, cache_key)


def read_checkpoint(path: StrPath) -> dict[str, Any]:
    """Read a .safetensors or .pth file as a dict with at least `state_dict` and `meta`.

    A URL is downloaded once, and then read like a local file.
    """
    local_path = resolve_local_path(path)
    try:
        return _read_checkpoint_file(local_path)
    except UserError as error:
        if not is_url(path):
            raise
        local_path.unlink(missing_ok=True)  # do not cache a bad response, such as a login page
        raise UserError(str(error).replace(str(local_path), str(path))) from error


def _read_checkpoint_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        return {"meta": {METADATA_KEY: read_metadata_json(path)}, "state_dict": load_file(path)}
    content = safe_torch_load(path)
    checkpoint = content if "state_dict" in content else {"state_dict": content}
    state_dict, meta = checkpoint["state_dict"], checkpoint.setdefault("meta", {})
    if not isinstance(state_dict, dict) or not isinstance(meta, dict):
        raise UserError(f"{path} is not a checkpoint: `state_dict` and `meta` must be dicts.")
    meta.pop("config", None)  # resuming would execute it
    if isinstance(hub := checkpoint.get("message_hub"), dict):
        # The unpickler skips mmengine's log scalars, and resuming would warn about each one.
        hub["resumed_keys"] = dict.fromkeys(hub.get("runtime_info", ()), True)
    checkpoint["state_dict"] = {
        str(key).removeprefix("module."): state_dict[key] for key in state_dict
    }
    return checkpoint


def read_metadata(path: Path) -> ModelMetadata:
    return ModelMetadata.from_json(read_checkpoint(path)["meta"].get(METADATA_KEY), path)


def load_model(path: StrPath, native_resolution: bool = False) -> tuple[nn.Module, ModelMetadata]:
    checkpoint = read_checkpoint(path)
    metadata = ModelMetadata.from_json(checkpoint["meta"].get(METADATA_KEY), Path(path))
    if native_resolution:
        metadata = metadata.with_native_resolution()
    return build_model(metadata, checkpoint["state_dict"], Path(path)), metadata


def build_model(metadata: ModelMetadata, state_dict: StateDict | None, source: Path) -> nn.Module:
    """Build the model in eval mode on the CPU. If `state_dict` is None, it is untrained."""
    validate_model_config(metadata.model, source)
    try:
        with DefaultScope.overwrite_default_scope("mmseg"):
            model = revert_sync_batchnorm(MODELS.build(ConfigDict(metadata.model)))
    except (TypeError, KeyError, ValueError, AssertionError) as error:
        raise UserError(f"Cannot build the model of {source}: {error}") from error
    if state_dict is not None:
        load_state_dict_strict(model, state_dict, source)
    return model.eval()


def load_state_dict_strict(
    model: nn.Module, state_dict: StateDict, source: StrPath, reset_classifier: bool = False
) -> list[str]:
    """Load `state_dict` into `model`, or raise `UserError` if a key or shape does not match.

    Returns:
        The keys that were not loaded: the classifier's if `reset_classifier`, otherwise none.
    """
    model_state = model.state_dict()
    skipped_keys = find_classifier_keys(model) if reset_classifier else []
    loaded_state = {key: value for key, value in state_dict.items() if key not in skipped_keys}
    problems = [
        *(
            f"{key} is missing"
            for key in model_state
            if key not in state_dict and "num_batches" not in key
        ),
        *(f"{key} is not in the model" for key in state_dict if key not in model_state),
        *(
            f"{key} should have shape {list(model_state[key].shape)}"
            for key, value in loaded_state.items()
            if key in model_state and getattr(value, "shape", None) != model_state[key].shape
        ),
    ]
    if problems:
        raise UserError(
            f"Cannot load {source}: {len(problems)} state_dict keys are missing, unexpected or of "
            f"the wrong shape, including:{format_bullets(problems[:5])}\nUse the config that it "
            "was trained with. Run `fineseg convert` first on a third-party checkpoint."
        )
    model.load_state_dict({**model_state, **loaded_state})
    return skipped_keys


@CheckpointLoader.register_scheme(prefixes=r".*\.safetensors$")  # mmengine matches it as a pattern
def load_from_safetensors(filename: str, map_location: Any = None) -> dict[str, Any]:
    checkpoint = read_checkpoint(filename)
    if metadata := ModelMetadata.from_meta(checkpoint["meta"], resolve_local_path(filename)):
        palette = [list(color) for color in get_class_colors(metadata)]
        checkpoint["meta"]["dataset_meta"] = {"classes": metadata.classes, "palette": palette}
    return checkpoint
