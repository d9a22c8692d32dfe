"""Hooks around validation and testing: fused weights, finite outputs, curves and sample images."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib.figure import Figure
from mmengine.dist import broadcast, master_only
from mmengine.hooks import Hook
from mmseg.registry import HOOKS
from mmseg.structures import SegDataSample

from fineseg.checkpoint.work_dir import CURVES_FILE, SAMPLES_FILE
from fineseg.io.image import read_image
from fineseg.models.deploy import fuse_segmentor, replace_module
from fineseg.models.postprocess import (
    compute_foreground_probability,
    probability_to_uint8,
    require_finite,
)
from fineseg.models.segmentor import Segmentor
from fineseg.visualization.overlay import render_contact_sheet

if TYPE_CHECKING:
    from fineseg.engine.runner import FineRunner
SAMPLE_COUNT = 4
LOSS_CURVE_POINTS = 200  # points in the training loss curve
MetricHistory = dict[str, list[list[float]]]  # metric name to [step, value] pairs


@HOOKS.register_module()
class FiniteOutputHook(Hook):
    """Stops a validation or test whose logits are not finite."""

    priority = "VERY_HIGH"  # before anything is saved

    def after_val_iter(
        self, runner: FineRunner, batch_idx: int, data_batch: Any, outputs: Sequence[SegDataSample]
    ) -> None:
        if isinstance(getattr(runner, "segmentor", None), Segmentor):  # it checks its own logits
            return
        for sample in outputs:
            if "seg_logits" in sample:
                require_finite(sample.seg_logits.data, sample.get("img_path"))

    after_test_iter = after_val_iter


@HOOKS.register_module()
class FoldedEvalHook(Hook):
    """Validates and tests on a fused copy of the model, in fp16 on a GPU."""

    priority = "LOWEST"  # after `EMAHook` has swapped in its averaged weights

    def before_val_epoch(self, runner: FineRunner) -> None:
        # Without SyncBN, BatchNorm statistics differ by rank. Use rank 0's, which are saved.
        for buffer in runner.segmentor.buffers():
            broadcast(buffer)
        self._fuse_model(runner, runner.val_loop)

    def before_test_epoch(self, runner: FineRunner) -> None:
        self._fuse_model(runner, runner.test_loop)

    def _fuse_model(self, runner: FineRunner, loop: Any) -> None:
        self.inactive_model = fuse_segmentor(runner.segmentor)
        loop.fp16 |= runner.mixed_precision
        # cuDNN would repeat its benchmark for each image size.
        self.cudnn_benchmark = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = False

    def _swap_models(self, runner: FineRunner) -> None:
        # Swap for one iteration only, since other hooks save and average the runner's model.
        current = runner.segmentor
        if runner.model is current:
            runner.model = self.inactive_model
        else:
            replace_module(runner.model, current, self.inactive_model)
        self.inactive_model = current

    def _before_iter(self, runner: FineRunner, *args: Any, mode: str, **kwargs: Any) -> None:
        if mode != "train":
            self._swap_models(runner)

    _after_iter = _before_iter

    def after_val(self, runner: FineRunner) -> None:
        del self.inactive_model
        torch.backends.cudnn.benchmark = self.cudnn_benchmark


@HOOKS.register_module()
class PicturesHook(Hook):
    """Writes `curves.png` and `samples.png`."""

    def before_train(self, runner: FineRunner) -> None:
        # The message hub is saved in checkpoints, so a resumed run has complete curves.
        self.history: MetricHistory = runner.message_hub.runtime_info.get("curves", {})
        runner.message_hub.update_info("curves", self.history)
        self.losses: list[float] = []
        self.rows: dict[str, list[np.ndarray]] = {}

    def after_loss_read(self, runner: FineRunner, step: int, loss: float) -> None:
        self.losses.append(loss)
        if len(self.losses) >= runner.max_iters / LOSS_CURVE_POINTS:
            self.history.setdefault("loss", []).append([step, float(np.mean(self.losses))])
            self.losses.clear()

    @master_only
    def after_val_iter(
        self, runner: FineRunner, batch_idx: int, data_batch: Any, outputs: Sequence[SegDataSample]
    ) -> None:
        if batch_idx in np.linspace(0, len(runner.val_dataloader) - 1, SAMPLE_COUNT).astype(int):
            row = _render_sample_row(outputs[0], runner.val_dataloader.dataset)
            self.rows[Path(outputs[0].img_path).name] = row

    @master_only
    def after_val_epoch(self, runner: FineRunner, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.history.setdefault(name, []).append([runner.iter, float(value)])
        sheet = render_contact_sheet(
            list(self.rows.values()), ("image", "ground truth", "prediction"), list(self.rows)
        )
        self.rows.clear()
        runner.work_directory.write_png(Path(runner.work_dir, SAMPLES_FILE), sheet)
        curves_path = Path(runner.work_dir, CURVES_FILE)
        with runner.work_directory.open_output(curves_path) as temporary_path:
            _plot_curves(self.history).savefig(temporary_path)


def _render_sample_row(sample: SegDataSample, dataset: Any) -> list[np.ndarray]:
    palette = dataset.label_schema.palette
    colors = np.zeros((256, 3), np.uint8)
    colors[: len(palette)] = palette
    if dataset.label_schema.is_binary:
        probability = compute_foreground_probability(sample.seg_logits.data)
        prediction = probability_to_uint8(probability).cpu().numpy()
    else:
        prediction = colors[sample.pred_sem_seg.data[0].cpu().numpy()]
    return [
        read_image(sample.img_path, value_range=dataset.value_range),
        colors[sample.gt_sem_seg.data[0].cpu().numpy()],
        prediction,
    ]


def _plot_curves(history: MetricHistory) -> Figure:
    titles = {
        "loss": "training loss (all terms)",
        "val_cross_entropy": "validation loss (cross-entropy)",
    }
    names = sorted(history, key=lambda name: name not in titles)
    row_count = -(-len(names) // 4)
    figure = Figure(figsize=(13, 2.8 * row_count))
    figure.subplots_adjust(
        0.05, 0.18 / row_count, 0.99, 1 - 0.12 / row_count, wspace=0.25, hspace=0.45
    )
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(row_count, 4, index, title=titles.get(name, name), xlabel="step")
        axes.plot(*zip(*history[name], strict=True), marker="" if name == "loss" else "o")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    return figure
