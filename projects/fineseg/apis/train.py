"""`train_model`: train, resume or fine-tune a model, for `fineseg train`."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fineseg.catalog import CfgOptions, find_config, format_overrides
from fineseg.checkpoint.work_dir import BEST_WEIGHTS_FILE, FINAL_WEIGHTS_FILE
from fineseg.data.pairing import DataOptions
from fineseg.engine.run_manifest import TrainArguments, TrainingOptions
from fineseg.io.files import StrPath
from fineseg.utils.concurrency import is_main_rank
from fineseg.utils.stack import check_stack, import_stack

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """A completed run.

    Attributes:
        work_dir: The directory of its logs, checkpoints and weights.
        steps: The number of completed steps, including those before a resume.
        best_weights: The weights of the best validation, or None if the config selects none.
        final_weights: The weights of the last step, or None if the model cannot be stored.
        best_step: The step of `best_weights`.
        best_scores: The validation scores of `best_weights`, by metric.
        final_scores: The scores of the last validation, by metric.
        data_root: The dataset's directory, or None for the config's own data.
    """

    work_dir: Path
    steps: int
    best_weights: Path | None = field(repr=False)
    final_weights: Path | None = field(repr=False)
    best_step: int | None
    best_scores: dict[str, float] = field(repr=False)
    final_scores: dict[str, float] = field(repr=False)
    data_root: Path | None = field(repr=False)


def train_model(
    model: StrPath,
    data: StrPath | None = None,
    *,
    steps: int | None = None,
    batch: int | None = None,
    size: int | None = None,
    own_scale: bool = False,
    seed: int | None = None,
    load_from: StrPath | None = None,
    resume: bool = False,
    cfg_options: CfgOptions = (),
    work_dir: StrPath | None = None,
    device: str | None = None,
    amp: bool = False,
    compile: bool = False,
    launcher: str = "none",
    imports: Sequence[str] = (),
    verbose: bool = False,
    classes: Sequence[str] = (),
    ignore: Sequence[int] = (),
    photos: StrPath | None = None,
    masks: StrPath | None = None,
    val_photos: StrPath | None = None,
    val_masks: StrPath | None = None,
    value_range: Sequence[float] | None = None,
) -> TrainResult:
    """Train a model, as `fineseg train` does.

    Args:
        model: A config's path, or a name from `fineseg models`.
        data: A directory of images and masks. By default, the config's own data.
        steps: The number of training steps. With `data`, the defaults of `steps`, `batch` and
            `size` are derived from the dataset.
        batch: The batch size on each device.
        size: The side length of a training input.
        own_scale: Train on crops at the images' native resolution.
        seed: Sets `randomness.seed`.
        load_from: The path or URL of weights to fine-tune: the command's `--from`.
        resume: Continue from the last checkpoint in `work_dir`, with the run's stored options.
        cfg_options: Config overrides, as a dict with dotted keys or as KEY=VALUE strings. They
            take precedence over every value that is derived from the dataset.
        work_dir: The directory for logs, checkpoints and weights. By default, in `work_dirs`.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        amp: Use mixed precision on a GPU, even if the config sets `amp=False`.
        compile: Compile the training step with `torch.compile`.
        launcher: "none", "pytorch", "slurm" or "mpi".
        imports: Modules that register custom components.
        verbose: Print mmengine's whole log.
        classes, ignore, photos, masks, val_photos, val_masks, value_range: The labels and layout
            of `data`, as for `check_dataset`.

    Returns:
        The run's weights files and validation scores.

    Raises:
        UserError: An option, the config or the dataset is invalid, or the loss is not finite.
        KeyboardInterrupt: On Ctrl-C, after a checkpoint is saved. SIGTERM saves one too, and then
            ends the process.
    """
    check_stack()
    find_config(model)  # reject an unknown name before the slow imports
    import_stack(imports)
    from fineseg.engine.config_builder import build_train_config
    from fineseg.engine.launch import launch_training

    overrides = format_overrides(cfg_options)
    if amp:
        overrides.append("amp=True")
    if seed is not None:
        overrides.append(f"randomness.seed={seed}")
    if load_from and "://" not in str(load_from):
        load_from = os.path.realpath(load_from)
    arguments = TrainArguments(
        os.fspath(data) if data else None,
        DataOptions.from_arguments(
            classes, ignore, photos, masks, val_photos, val_masks, value_range
        ),
        TrainingOptions(steps, batch, size, own_scale),
        overrides,
        os.fspath(load_from) if load_from else None,
        resume,
    )
    cfg, manifest, notes = build_train_config(
        model, arguments, work_dir=work_dir, device=device, launcher=launcher, compile=compile
    )
    if notes and is_main_rank(launcher):
        logger.info("\n".join(notes))
    options = [("--data", data), ("--work-dir", work_dir), ("--device", device)]
    options += [("--import", name) for name in imports]
    command = _format_resume_command(model, launcher, options, compile)
    runner = launch_training(cfg, manifest, verbose=verbose, resume_command=command)

    runtime_info, work_dir = runner.message_hub.runtime_info, Path(cfg.work_dir)
    best_path, final_path = work_dir / BEST_WEIGHTS_FILE, work_dir / FINAL_WEIGHTS_FILE

    def read_scores(key: str) -> dict[str, float]:
        return {name: float(value) for name, value in runtime_info.get(key, {}).items()}

    return TrainResult(
        work_dir=work_dir,
        steps=runner.iter,
        best_weights=best_path if best_path.is_file() else None,
        final_weights=final_path if final_path.is_file() else None,
        best_step=runtime_info.get("best_step"),
        best_scores=read_scores("best_scores"),
        final_scores=read_scores("last_scores"),
        data_root=Path(manifest.data.root) if manifest.data else None,
    )


def _format_resume_command(
    model: StrPath, launcher: str, options: Sequence[tuple[str, StrPath | None]], compile: bool
) -> str | None:
    """Return the command that resumes the run. `options` are those not in its `RunManifest`."""
    if launcher == "none":
        arguments = ["fineseg", "train", str(model)]
    elif launcher == "pytorch":
        arguments = ["tools/dist_train.sh", str(model), os.environ.get("LOCAL_WORLD_SIZE", "1")]
    else:
        return None
    for option, value in options:
        if value:
            arguments += [option, str(value)]
    if compile:
        arguments.append("--compile")
    return shlex.join([*arguments, "--resume"])
