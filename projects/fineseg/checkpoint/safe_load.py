"""Loading stored tensors and model configs without running code from the file.

torch's `weights_only` mode is not used, since any imported library can widen its allowlist. The
log objects of mmengine's runner are skipped: their classes are neither imported nor called.

`MODELS.build` imports and calls any dotted `type`, so JSON alone is not safe.
"""

import pickle
import re
import tarfile
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from mmengine.registry import Registry
from mmseg.registry import MODELS, TASK_UTILS

from fineseg.checkpoint.metadata import require_file
from fineseg.errors import UserError

_ALLOWED_GLOBALS = {
    "collections.OrderedDict",
    "torch.Size",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
}
_SKIPPED_PACKAGES = ("mmengine", "numpy", "pathlib")
_HINT = "If you trust it, load it with torch yourself and save its `state_dict` only."

# These make a constructor import a package, or fetch or unpickle a file. Trained weights need none.
_UNSAFE_CONFIG_KEYS = {"_scope_", "init_cfg", "pretrained", "checkpoint", "checkpoint_path"}
_AUTO_DOWNLOAD_BACKBONE = "TIMMBackbone"


class _UnsafeContentError(Exception):
    pass


class _SkippedObject:
    """A placeholder for a skipped object. It records its arguments and state."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _decode_numpy_scalar(dtype: _SkippedObject, data: bytes) -> Any:
    """Convert a pickled NumPy scalar, such as a best score, to a Python scalar."""
    code, byte_order = dtype.args[0], dtype.state[1]
    if not re.fullmatch(r"[biuf]\d", code):
        return _SkippedObject()
    return np.frombuffer(data, byte_order + code).item()


_GLOBAL_SUBSTITUTES: dict[str, Any] = {
    "__builtin__.getattr": _SkippedObject,  # how a method is pickled
    "builtins.getattr": _SkippedObject,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how bytes are pickled
    "collections.Counter": dict,  # the milestones of `MultiStepLR`
    "mmengine.config.config.ConfigDict": dict,
    "numpy._core.multiarray.scalar": _decode_numpy_scalar,
    "numpy.core.multiarray.scalar": _decode_numpy_scalar,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if qualified_name in _ALLOWED_GLOBALS:
            return super().find_class(module, name)
        if qualified_name in _GLOBAL_SUBSTITUTES or module.partition(".")[0] in _SKIPPED_PACKAGES:
            return _GLOBAL_SUBSTITUTES.get(qualified_name, _SkippedObject)
        raise _UnsafeContentError(qualified_name)


def _drop_skipped_objects(value: Any, memo: dict[int, Any]) -> Any:
    """Remove placeholders. `memo` is keyed by id: a small pickle can repeat a list 2**60 times."""
    if id(value) in memo:
        return memo[id(value)]
    result = _SkippedObject if isinstance(value, _SkippedObject) else value
    if isinstance(value, dict):
        items = ((key, _drop_skipped_objects(item, memo)) for key, item in value.items())
        result = {key: item for key, item in items if item is not _SkippedObject}
    elif type(value) in (list, tuple):
        result = type(value)(_drop_skipped_objects(item, memo) for item in value)
        if any(item is _SkippedObject for item in result):  # removing one would shift indices
            result = _SkippedObject
    return memo.setdefault(id(value), result)


class _RestrictedPickleModule(ModuleType):
    Unpickler = _RestrictedUnpickler

    @staticmethod
    def load(file: Any, **options: Any) -> Any:
        return _RestrictedUnpickler(file, **options).load()


def safe_torch_load(path: Path) -> dict[str, Any]:
    require_file(path)
    try:
        _check_container_format(path)
        with path.open("rb") as file:
            content = torch.load(file, "cpu", _RestrictedPickleModule("plain"), weights_only=False)
        content = _drop_skipped_objects(content, {})
    except _UnsafeContentError as error:
        raise UserError(
            f"{path} contains {error}, but only tensors and plain data are loaded. {_HINT}"
        ) from None
    except Exception as error:  # a corrupt pickle can raise anything
        raise UserError(f"{path} is not a valid PyTorch checkpoint. Copy it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not contain a state_dict. {_HINT}")
    return content


def _check_container_format(path: Path) -> None:
    """Reject TorchScript and tar files, for which `torch.load` bypasses the custom unpickler."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    if is_zip and "constants.pkl" in torch._C.PyTorchFileReader(str(path)).get_all_records():
        raise _UnsafeContentError("a TorchScript program")
    if not is_zip and tarfile.is_tarfile(path):
        raise _UnsafeContentError("a tar archive")


def to_safe_types(value: Any) -> Any:
    """Convert `value` to types that `safe_torch_load` accepts. Other objects become strings."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping):
        return {to_safe_types(key): to_safe_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(to_safe_types(item) for item in value)
    return str(value)


def _is_unsafe_setting(key: str, value: Any) -> bool:
    return bool(value) and (
        key in _UNSAFE_CONFIG_KEYS or (key == "class_weight" and isinstance(value, str))
    )


def sanitize_model_config(config: Any) -> Any:
    """Return a copy of `config` without the keys that `validate_model_config` rejects."""
    if isinstance(config, list | tuple):
        return [sanitize_model_config(item) for item in config]
    if not isinstance(config, dict):
        return config
    result = {
        key: sanitize_model_config(value)
        for key, value in config.items()
        if not _is_unsafe_setting(key, value)
    }
    if str(result.get("type")).endswith(_AUTO_DOWNLOAD_BACKBONE):
        result["pretrained"] = False
    return result


def validate_model_config(config: Any, source: Path) -> None:
    if isinstance(config, dict):
        for key, value in config.items():
            if _is_unsafe_setting(key, value):
                raise UserError(
                    f"{source} sets `{key}`, which could download a file or execute code. "
                    "Recreate the file with `fineseg convert`."
                )
        if "type" in config and not _is_registered(config["type"]):
            raise UserError(
                f"{source} uses the unregistered type {config['type']!r}. "
                "If it is a custom component, add `--import MODULE` to register it."
            )
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            validate_model_config(item, source)


def _is_registered(name: object) -> bool:
    if not isinstance(name, str):
        return False
    scope, _, class_name = name.rpartition(".")
    if scope == "mmpretrain" and find_spec(scope):
        import_module("mmpretrain.models")
        return class_name in import_module("mmpretrain.registry").MODELS.module_dict
    return scope in ("", "mmseg") and any(
        _is_in_registry(registry, class_name) for registry in (MODELS, TASK_UTILS)
    )


def _is_in_registry(registry: Registry | None, name: str) -> bool:
    # Not `Registry.get`, which falls back to importing the name.
    return registry is not None and (
        name in registry.module_dict or _is_in_registry(registry.parent, name)
    )
