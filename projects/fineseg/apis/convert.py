"""`convert_checkpoint`: convert a training checkpoint to a weights file."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from mmengine import Config

from fineseg.catalog import load_config
from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import build_model, read_checkpoint, save_weights
from fineseg.checkpoint.metadata import METADATA_KEY, ModelMetadata
from fineseg.checkpoint.migrations import parse_config_literals
from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.io.output_writer import OutputWriter

logger = logging.getLogger(__name__)


def convert_checkpoint(
    source: StrPath,
    output: StrPath,
    model: StrPath | None = None,
    layouts: Sequence[ModuleType] = (),
    overwrite: bool = False,
) -> None:
    """Write a checkpoint's weights as a weights file, as `fineseg convert` does.

    Args:
        source: The checkpoint's path or URL.
        output: The .safetensors file to write.
        model: The config, for a checkpoint without model metadata.
        layouts: Modules that convert third-party checkpoints. Each defines `matches_state_dict`,
            `remap_state_dict` and `infer_config_name`.
        overwrite: Replace `output` even if fineseg did not write it.

    Raises:
        UserError: If `output` may not be replaced, or the checkpoint does not match its model.
    """
    writer = OutputWriter(overwrite, inputs=[source])
    writer.check([output])
    if Path(output).suffix != ".safetensors":
        raise UserError(f"{output} must end in .safetensors, which identifies its format.")
    checkpoint = read_checkpoint(source)
    state_dict, meta = checkpoint["state_dict"], checkpoint["meta"]
    if layout := next((item for item in layouts if item.matches_state_dict(state_dict)), None):
        model = model or layout.infer_config_name(state_dict)
        state_dict = layout.remap_state_dict(state_dict)
    metadata = _resolve_metadata(meta, model, Path(source))
    segmentor = build_model(metadata, state_dict, Path(source))
    save_weights(output, segmentor.state_dict(), metadata, writer)
    if model is not None and meta.get(METADATA_KEY) is not None:
        logger.warning("%s contains its model's metadata, so --model was ignored.", source)


def _resolve_metadata(
    meta: Mapping[str, Any], model: StrPath | None, source: Path
) -> ModelMetadata:
    """Prefer the checkpoint's metadata: a config lacks the values inferred from the dataset."""
    if (metadata_json := meta.get(METADATA_KEY)) is None:
        if model is not None:
            return build_metadata(load_config(model), meta.get("dataset_meta"))
        # If the stored config is unusable, `from_json` below raises an error with a hint.
        with suppress(SyntaxError, ValueError, TypeError, LookupError, AttributeError):
            return build_metadata(
                Config(parse_config_literals(meta["cfg"])), meta.get("dataset_meta")
            )
    return ModelMetadata.from_json(metadata_json, source)
