"""Finding fineseg's and mmseg's configs by name, and loading them with overrides."""

import argparse
import ast
import copy
import difflib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fineseg.errors import UserError, format_bullets
from fineseg.io.files import StrPath
from fineseg.utils.stack import allow_local_imports, import_stack

if TYPE_CHECKING:
    from mmengine import Config

type CfgOptions = Mapping[str, Any] | Sequence[str]  # a dict, or KEY=VALUE strings

LITERAL_PREFIX = "literal:"  # before a Python literal that mmengine's syntax cannot express
CONFIG_DIRECTORY = Path(str(files("fineseg.configs")))
CONFIG_ALIASES = {
    **{f"udun_r{d}": f"udun_r{d}_1xb8-48e_dis5k-1024x1024" for d in (18, 34, 50)},
    **{f"mpdnet_r{d}": f"mpdnet_r{d}_4xb4-40k_cityscapes-512x512" for d in (18, 50)},
    **{f"udun_{r}": f"udun_{r}_1xb8-48e_dis5k-1024x1024" for r in ("lite", "plus")},
    "udun_plus-own-scale": "udun_plus-own-scale_1xb8-48e_dis5k-512x512",
    **{f"mpdnet_{r}": f"mpdnet_{r}_4xb4-40k_cityscapes-512x512" for r in ("lite", "plus", "max")},
    "mpdnet_r101": "mpdnet_r101_4xb4-40k_cityscapes-768x768",
}


def list_builtin_configs() -> dict[str, Path]:
    return _index_configs_by_name(CONFIG_DIRECTORY)


def list_zoo_configs() -> dict[str, Path]:
    spec = find_spec("mmseg")
    if spec is None or spec.origin is None:
        return {}
    package = Path(spec.origin).parent
    # The configs are inside an installed mmseg package, or next to a source checkout.
    checkout_configs = _index_configs_by_name(package.parent / "configs")
    return checkout_configs | _index_configs_by_name(package / ".mim" / "configs")


def _index_configs_by_name(root: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(root.glob("[!_]*/[!_]*.py"))}


def find_config(model: StrPath) -> Path:
    if Path(model).is_file():
        return Path(model)
    name = CONFIG_ALIASES.get(str(model), str(model)).removesuffix(".py")
    configs = list_zoo_configs() | list_builtin_configs()
    if name in configs:
        return configs[name]
    suggestions = [config_name for config_name in configs if config_name.startswith(name)][:8]
    suggestions = suggestions or difflib.get_close_matches(
        Path(name).name, [*CONFIG_ALIASES, *configs]
    )
    hint = f" Did you mean one of these?{format_bullets(suggestions)}" if suggestions else ""
    raise UserError(
        f"{model} is neither a file nor a config name that `fineseg models` lists.{hint}"
    )


def base(name: str) -> str:
    """Return the path of an installed config, for use as another config's `_base_`.

    Args:
        name: A config name that `fineseg models` lists, or its alias.

    Returns:
        The absolute path of the config file.
    """
    return str(find_config(name).resolve())


def format_base_expression(config: Path, child: Path) -> str:
    """Return a portable `_base_` expression that makes the file `child` inherit `config`."""
    config = config.resolve()
    installed = (list_zoo_configs() | list_builtin_configs()).get(config.stem)
    if installed and installed.resolve() == config:
        # mmengine evaluates this line alone, before any import in the file.
        return f'__import__("fineseg").base("{config.stem}")'
    return ascii(Path(os.path.relpath(config, child.resolve().parent)).as_posix())


def load_config(model: StrPath, options: Mapping[str, Any] | None = None) -> Config:
    """Execute the config with the path or name `model`, and apply the overrides in `options`."""
    path = find_config(model)
    if path.suffix not in (".py", ".json", ".yaml", ".yml"):
        raise UserError(f"{path} is not a config. Pass a config's path or name first, as MODEL.")
    import_stack()
    allow_local_imports()
    from mmengine import Config

    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # a config can run arbitrary code
        raise UserError(f"Cannot read {path}: {type(error).__name__}: {error}") from error
    apply_overrides(cfg, options or {})
    return cfg


def apply_overrides(cfg: Config, overrides: Mapping[str, Any]) -> None:
    try:
        cfg.merge_from_dict(copy.deepcopy(dict(overrides)))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot apply --cfg-options to {cfg.filename}: {error}") from error


def parse_overrides(cfg_options: CfgOptions) -> dict[str, Any]:
    """Return the overrides by their dotted keys."""
    from mmengine import DictAction

    overrides, namespace = {}, argparse.Namespace()
    for setting in format_overrides(cfg_options):
        key, _, value = setting.partition("=")
        try:
            if value.startswith(LITERAL_PREFIX):
                overrides[key] = ast.literal_eval(value.removeprefix(LITERAL_PREFIX))
            else:
                DictAction([], key)(None, namespace, [setting])
                overrides |= vars(namespace).pop(key)
        except (ValueError, SyntaxError, AssertionError) as error:
            raise UserError(
                f"Cannot parse the override {setting}. Use numbers, strings, lists and dicts."
            ) from error
    return overrides


def format_overrides(cfg_options: CfgOptions) -> list[str]:
    """Return the overrides as the KEY=VALUE strings that a run's manifest stores."""
    if isinstance(cfg_options, Mapping):
        return [_format_override(key, value) for key, value in cfg_options.items()]
    strings = [cfg_options] if isinstance(cfg_options, str) else list(cfg_options)
    if invalid := [setting for setting in strings if "=" not in setting]:
        raise UserError(f"{invalid[0]} in cfg_options is not KEY=VALUE.")
    return strings


def _format_override(key: str, value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    with suppress(UserError):
        if parse_overrides([setting := f"{key}={value}"]) == {key: value}:
            return setting
    return f"{key}={LITERAL_PREFIX}{value!r}"
