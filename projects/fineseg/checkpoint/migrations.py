"""Readers of earlier stored formats.

A format 1 run has no `record.json`: its options are recovered from the text of its config, and
`SplitManifest.from_format_1` recomputes its split. Format 1 model metadata needs no migration,
because each key that it lacks has a default.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fineseg.checkpoint.work_dir import BEST_WEIGHTS_FILE, FINAL_WEIGHTS_FILE
from fineseg.data.label_schema import LabelSchema
from fineseg.data.scan import DatasetScan

_FORMAT_1_RESIZE_TYPES = ("Resize", "SoftResize", "RandomResize")


def is_format_1(json_text: str | bytes) -> bool:
    """Return True if model metadata or a comparison's `run.json` has format 1."""
    return json.loads(json_text)["format_version"] < 2


def migrate_run_config(config_text: str, class_names: Sequence[str] = ()) -> dict[str, Any] | None:
    """Convert the config of a format 1 run to the content of `record.json`, with `pairs` None.

    Format 1 did not store the class names of binary segmentation, so `class_names` supplies them.
    Returns None if `config_text` is not such a config. The text is never executed.
    """
    # A hand-written config can raise any of these.
    with suppress(SyntaxError, ValueError, LookupError, TypeError, AttributeError):
        return _build_run_record(parse_config_literals(config_text, strict=False), class_names)
    return None


def find_run_record(weights: Path, class_names: Sequence[str] = ()) -> dict[str, Any] | None:
    """Migrate the config that a format 1 run with `--data` wrote next to `weights`."""
    if weights.name in (BEST_WEIGHTS_FILE, FINAL_WEIGHTS_FILE) or weights.suffix == ".pth":
        for path in sorted(weights.parent.glob("*.py")):
            config_text = path.read_text(encoding="utf-8", errors="replace")
            record = migrate_run_config(config_text, class_names)
            if record and record["data"]:
                return record
    return None


def _build_run_record(cfg: dict[str, Any], class_names: Sequence[str]) -> dict[str, Any] | None:
    loop, loader = cfg.get("train_cfg") or {}, cfg.get("train_dataloader") or {}
    if not (dataset := loader.get("dataset")) or "labelling" in dataset:
        return None
    optimizer = (cfg.get("optim_wrapper") or {}).get("optimizer", {})
    overrides = [
        f"optim_wrapper.optimizer.{key}={value}"
        for key, value in optimizer.items()
        if type(value) in (int, float)
    ]
    pipeline = dataset.get("pipeline", [])
    resizes = [step for step in pipeline if step["type"] in _FORMAT_1_RESIZE_TYPES]
    scale = resizes[0].get("scale") if resizes else None
    crops = [step for step in pipeline if step["type"] == "RandomCrop"]
    crop_size: Any = crops[0]["crop_size"] if crops else scale
    options = {"steps": loop.get("max_iters"), "batch": loader["batch_size"]}
    if "pictures" in cfg.get("default_hooks", {}):  # only --data added this hook
        options["steps"] = loop["max_iters"]
        options |= {"size": min(crop_size), "own_scale": scale is None, "scale": scale}
        data = _build_data_record(dataset, class_names)
    else:
        is_tiled = (cfg.get("model", {}).get("test_cfg") or {}).get("mode") == "tiled"
        size = min(crop_size) if is_tiled and crop_size else None
        options |= {"size": size, "own_scale": is_tiled, "scale": None}
        data = None
    return {"budget": options, "settings": overrides, "start": None, "data": data}


def _build_data_record(dataset: Mapping[str, Any], class_names: Sequence[str]) -> dict[str, Any]:
    label_schema = LabelSchema.from_classes(
        dataset.get("classes"), dataset.get("palette"), dataset.get("ignored", ())
    )
    if label_schema.is_binary and 0 < len(class_names) <= 2:
        label_schema = replace(
            label_schema, classes=("background", *map(str.strip, class_names))[-2:]
        )
    return {
        "root": dataset["data_root"],
        "options": {},
        "labelling": label_schema.to_json(),
        "value_range": None,
        "sides": {},
        "pairs": None,
    }


def matches_comparison_run(
    work_dir: Path, cfg: Mapping[str, Any], options: Mapping[str, Any], data: DatasetScan | None
) -> bool:
    """Return True if the format 1 run in `work_dir` had this optimizer, `options` and `data`.

    Its fingerprint cannot be recomputed, so the config that it wrote is compared instead.
    """
    record = find_run_record(work_dir / FINAL_WEIGHTS_FILE)
    if not (record and data):
        return False
    optimizer = cfg["optim_wrapper"]["optimizer"]
    overrides = {f"optim_wrapper.optimizer.{key}={value}" for key, value in optimizer.items()}
    stored_root = Path(record["data"]["root"])
    return (
        stored_root.is_dir()
        and stored_root.samefile(data.splits.root)
        and all(record["budget"][key] == options[key] for key in ("steps", "batch", "size"))
        and overrides >= {*record["settings"]}
    )


def parse_config_literals(text: str, strict: bool = True) -> dict[str, Any]:
    """Parse the config text that mmengine's runner stores, without executing it.

    A setting that is not a literal raises `ValueError` if `strict`, and is omitted otherwise.
    """
    settings = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                try:
                    settings[name] = ast.literal_eval(_DictCallTransformer().visit(value))
                except ValueError:
                    if strict:
                        raise
    return settings


class _DictCallTransformer(ast.NodeTransformer):
    """Rewrites `dict(a=1)` as `{"a": 1}`. Other calls remain, and `literal_eval` rejects them."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(id="dict"), args=[ast.Dict() as literal], keywords=[]):
                return literal
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                return ast.Dict(
                    [ast.Constant(keyword.arg) for keyword in keywords],
                    [keyword.value for keyword in keywords],
                )
        return node
