"""`fineseg demo`: train, predict and score in a few minutes, on the packaged HRF images."""

import shlex
from pathlib import Path

from fineseg.apis.evaluate import load_fp32_predictor
from fineseg.catalog import load_config
from fineseg.checkpoint.work_dir import FINAL_WEIGHTS_FILE
from fineseg.data.layout import find_splits
from fineseg.engine.config_builder import build_train_config
from fineseg.engine.launch import launch_training
from fineseg.engine.run_manifest import TrainArguments, TrainingOptions
from fineseg.io.binary_mask import read_binary_mask
from fineseg.io.image import read_image
from fineseg.io.output_writer import OutputWriter
from fineseg.metrics import METRICS, Accumulator, score_pair
from fineseg.utils.progress import track_progress
from fineseg.visualization.overlay import render_contact_sheet

DATA_ROOT = Path(__file__).with_name("hrf")
PREVIEW_FILE = "demo.png"
# Crops of 128 would shrink the low-resolution input's last feature map to one pixel.
BATCH_SIZE, CROP_SIZE = 3, 256


def run_demo(
    output_directory: Path, steps: int, device: str | None = None, overwrite: bool = False
) -> dict[str, float]:
    """Train UDUN-R18 in `output_directory`, write a preview, and return the validation scores."""
    writer = OutputWriter(overwrite)
    writer.check([output_directory / PREVIEW_FILE])
    cfg = load_config("udun_r18")
    cfg.optim_wrapper.optimizer = {"type": "AdamW", "lr": 6e-3, "weight_decay": 0.01}
    training_options = TrainingOptions(steps, BATCH_SIZE, CROP_SIZE, native_resolution=True)
    arguments = TrainArguments(
        str(DATA_ROOT), training_options=training_options, overrides=["randomness.seed=0"]
    )
    plan = build_train_config(
        cfg, arguments, work_dir=output_directory, device=device, validate=False
    )
    command = ["fineseg", "train", str(output_directory / Path(cfg.filename).name), "--resume"]
    launch_training(plan.cfg, plan.manifest, resume_command=shlex.join(command))

    predictor = load_fp32_predictor(output_directory / FINAL_WEIGHTS_FILE, device)
    accumulator, rows = Accumulator(), []
    for sample in track_progress(find_splits(DATA_ROOT).val, "Scoring"):
        image, target = read_image(sample.image_path), read_binary_mask(sample.mask)
        prediction = predictor(image)
        accumulator.add(score_pair(prediction, target))
        rows.append([image, target, prediction])
    sheet = render_contact_sheet(rows[:2], ("image", "ground truth", "prediction"), cell_size=600)
    writer.write_png(output_directory / PREVIEW_FILE, sheet)
    return {name: accumulator.mean()[name] for name in ("IoU", *METRICS)}
