"""`evaluate_model`: score trained weights on a dataset, for `fineseg test`."""

import copy
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fineseg.catalog import CfgOptions, find_config
from fineseg.checkpoint.metadata import ModelMetadata, read_metadata_json
from fineseg.data.pairing import DataOptions, Sample
from fineseg.engine.run_manifest import SampleSelection, find_dataset_manifest, select_samples
from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.io.image import load_image
from fineseg.io.output_writer import OutputWriter
from fineseg.scoring.api import build_evaluator, summarize_results
from fineseg.scoring.evaluator import evaluate_pairings
from fineseg.scoring.outputs import ScoreOutputs
from fineseg.scoring.results import Pairing, Results, select_names
from fineseg.utils.concurrency import get_cpu_count, is_main_rank, map_in_threads
from fineseg.utils.progress import track_progress
from fineseg.utils.stack import check_stack, import_stack
from fineseg.visualization.overlay import render_overlay

if TYPE_CHECKING:
    from mmengine import Config

    from fineseg.inference.predictor import Prediction, Predictor

logger = logging.getLogger(__name__)

PredictionFiles = Mapping[str, tuple[Path, Sample]]  # (prediction path, sample) by image name


@dataclass(frozen=True)
class EvaluationResult:
    """The scores of `evaluate_model`.

    Attributes:
        mean: The dataset's score by metric, such as "IoU" or "mIoU". If the dataset has several
            subsets, the keys are "SUBSET/METRIC".
        results: The per-image scores, for `fineseg.scoring.as_json` and the like. None on every
            rank but 0, and on a config's own data unless `metrics` or a score file was requested.
            `mean` then equals `runner_metrics`.
        runner_metrics: What the config's `test_evaluator` reported. Empty if no runner was needed.
    """

    mean: dict[str, float]
    results: Results | None = field(default=None, repr=False)
    runner_metrics: dict[str, float] = field(default_factory=dict, repr=False)

    def __repr__(self) -> str:
        items = [f"{name}={value:.4g}" for name, value in self.mean.items()]
        return f"EvaluationResult({', '.join(items if len(items) < 14 else [*items[:6], '...'])})"


@dataclass(frozen=True)
class _Outputs:
    """What an evaluation tabulates and writes, and the `writer` that protects its inputs."""

    files: ScoreOutputs
    metrics: Sequence[str]
    prediction_directory: Path | None
    overlay_directory: Path | None
    writer: OutputWriter

    @property
    def requests_tables(self) -> bool:
        return bool(self.files.get_files() or self.files.curves or self.metrics)

    @property
    def draws_predictions(self) -> bool:
        """Whether predictions are read again after scoring, and so must be saved."""
        return bool(self.overlay_directory or self.files.report or self.files.figure)


def evaluate_model(
    weights: StrPath,
    data: StrPath | None = None,
    *,
    model: StrPath | None = None,
    split: str | None = None,
    classes: Sequence[str] = (),
    ignore: Sequence[int] = (),
    photos: StrPath | None = None,
    masks: StrPath | None = None,
    val_photos: StrPath | None = None,
    val_masks: StrPath | None = None,
    value_range: Sequence[float] | None = None,
    tta: bool = False,
    metrics: Sequence[str] = (),
    out: StrPath | None = None,
    show_dir: StrPath | None = None,
    show: bool = False,
    wait_time: float = 2,
    report: StrPath | None = None,
    json: StrPath | None = None,
    csv: StrPath | None = None,
    markdown: StrPath | None = None,
    latex: StrPath | None = None,
    figure: StrPath | None = None,
    figure_images: Sequence[str] = (),
    curves: StrPath | None = None,
    overwrite: bool = False,
    device: str | None = None,
    imports: Sequence[str] = (),
    cfg_options: CfgOptions = (),
    work_dir: StrPath | None = None,
    launcher: str = "none",
    verbose: bool = False,
) -> EvaluationResult:
    """Score trained weights on a dataset, as `fineseg test` does.

    A `Predictor` runs the weights, unless `model`, `tta`, `show`, `cfg_options` or `launcher`
    requires mmengine's runner.

    Args:
        weights: A .safetensors, .pth or .onnx file.
        data: The dataset's directory. Defaults to the test data of `model` or, without one, to
            the data of the run whose work directory holds `weights`.
        model: A config's path, or a name from `fineseg models`.
        split: "train", "val", "test" or "all". Defaults to the run's validation images, and for
            other data to its val split, its test split or all samples.
        classes, ignore, photos, masks, val_photos, val_masks, value_range: The labels and layout
            of `data`, as for `check_dataset`.
        tta: Average the predictions over flips and scales.
        metrics: The tables' columns. BIoU, mBA and clDice are computed only if named here.
        out, show_dir: Directories for the predictions, and for their overlays on the images.
        show, wait_time: Show each prediction in a window, for `wait_time` seconds.
        report, json, csv, markdown, latex, figure: The score files to write.
        figure_images: The names of the images in `figure`.
        curves: A directory for the IoU, PR, F and E curves of a binary model.
        overwrite: Also replace files that fineseg did not write.
        device: "cpu", "cuda" or "cuda:N". Defaults to a GPU if there is one.
        imports: Modules that register custom components.
        cfg_options: Config overrides, as a mapping or as "KEY=VALUE" strings.
        work_dir, launcher, verbose: The runner's log directory, its distributed launcher, and
            whether it prints mmengine's whole log.

    Returns:
        The scores. `result.mean["IoU"]` is a binary model's, and `"mIoU"` a multi-class model's.

    Raises:
        UserError: If the options conflict, an input is unusable, or an output cannot be written.
    """
    if model and Path(model).suffix in (".safetensors", ".pth", ".onnx"):
        raise UserError(f"Expected one weights file. To name a dataset, pass --data {weights}.")
    if out and show_dir and Path(out) == Path(show_dir):
        raise UserError(
            "--out and --show-dir would write files with the same names. Use two directories."
        )
    select_names("split", [split] if split else [], ("train", "val", "test", "all"))
    select_names("launcher", [launcher], ("none", "pytorch", "slurm", "mpi"))
    data_options = DataOptions.from_arguments(
        classes, ignore, photos, masks, val_photos, val_masks, value_range
    )
    weights_path = Path(weights).expanduser()

    metadata = selection = None
    inputs: list[StrPath] = [weights_path]
    if data or not model:
        metadata, selection = _select_samples(weights_path, data, data_options, split)
        splits = selection.data.splits
        inputs += [
            Path(path) for sample in (*splits.train, *splits.val, *splits.test) for path in sample
        ]
    elif split or data_options.get_specified():
        raise UserError("--split, --classes and the other dataset options require --data DIR.")

    outputs = _Outputs(
        ScoreOutputs(report, json, csv, markdown, latex, figure, figure_images, curves),
        metrics,
        Path(out) if out else None,
        Path(show_dir) if show_dir else None,
        OutputWriter(overwrite, inputs),
    )
    _check_outputs(outputs, selection)

    is_onnx = weights_path.suffix == ".onnx"
    needs_runner = tta or show or cfg_options or launcher != "none"
    if metadata and selection:
        if is_onnx and needs_runner:
            raise UserError(
                f"{weights} is an ONNX file, which does not support --tta, --show, --cfg-options "
                "or --launcher. Pass the .safetensors file instead."
            )
        if is_onnx or not (needs_runner or model):
            predictor = load_fp32_predictor(
                weights_path, device, imports, selection.data.value_range
            )
            return _evaluate_predictor(predictor, weights_path.stem, metadata, selection, outputs)

    check_stack()
    if model:
        find_config(model)  # reject an unknown name before the slow imports
    import_stack(imports)
    from fineseg.engine.config_builder import build_test_config

    if selection and is_main_rank(launcher):
        logger.info(selection.summary)
    cfg = build_test_config(
        model,
        weights_path if selection else weights,
        metadata,
        selection.data if selection else None,
        cfg_options=cfg_options,
        tta=tta,
        show=show,
        wait_time=wait_time,
        work_dir=work_dir,
        device=device,
        launcher=launcher,
    )
    return _evaluate_runner(cfg, verbose, weights_path.stem, metadata, selection, outputs)


def load_model_metadata(weights: Path) -> ModelMetadata:
    if weights.suffix == ".safetensors":
        return ModelMetadata.from_json(read_metadata_json(weights), weights)
    if weights.suffix == ".onnx":
        return load_fp32_predictor(weights).description
    import_stack()
    from fineseg.checkpoint.io import read_metadata

    return read_metadata(weights)


def load_fp32_predictor(
    weights: Path,
    device: str | None = None,
    imports: Sequence[str] = (),
    value_range: Sequence[float] | None = None,
) -> Predictor:
    """Load a predictor that uses fp32 on a CPU, so that its scores match validation."""
    from fineseg.inference.backends import FP32_BACKEND
    from fineseg.inference.loading import load

    return load(weights, device, imports, engine=FP32_BACKEND, value_range=value_range)


def _select_samples(
    weights: Path, data: StrPath | None, options: DataOptions, split: str | None
) -> tuple[ModelMetadata, SampleSelection]:
    metadata = load_model_metadata(weights)
    manifest = find_dataset_manifest(weights, metadata, options)
    if not (data_root := data or (manifest and manifest.root)):
        raise UserError(
            "No test data was specified. Add --data DIR, or put a config before WEIGHTS."
        )
    selection = select_samples(os.fspath(data_root), options, split, metadata, manifest)
    preprocessing = replace(metadata.preprocessing, value_range=selection.data.value_range)
    return replace(metadata, preprocessing=preprocessing), selection


def _get_prediction_files(selection: SampleSelection, directory: Path) -> PredictionFiles:
    samples = selection.data.splits.index_by_name(list(selection.data.sample_infos))
    return {name: (directory / f"{name}.png", sample) for name, sample in samples.items()}


def _check_outputs(outputs: _Outputs, selection: SampleSelection | None) -> None:
    """Validate the metric names and output paths before the evaluation starts."""
    if not selection:
        outputs.files.check(outputs.writer, [])
        return
    build_evaluator(selection.data.label_schema, metrics=outputs.metrics)
    outputs.files.check(outputs.writer, [selection.name], selection.data.label_schema.is_binary)
    for directory in filter(None, (outputs.prediction_directory, outputs.overlay_directory)):
        prediction_files = _get_prediction_files(selection, directory)
        outputs.writer.check_replaceable(path for path, _ in prediction_files.values())


def _evaluate_predictor(
    predictor: Predictor,
    method_name: str,
    metadata: ModelMetadata,
    selection: SampleSelection,
    outputs: _Outputs,
) -> EvaluationResult:
    logger.info("Predicting with %s.", predictor.engine.summary)
    evaluator = build_evaluator(selection.data.label_schema, metadata.threshold, outputs.metrics)
    saves_predictions = outputs.prediction_directory or outputs.draws_predictions
    with TemporaryDirectory() as temporary_directory:
        prediction_files = _get_prediction_files(
            selection, outputs.prediction_directory or Path(temporary_directory)
        )
        pairing = Pairing(method_name, selection.name)
        for name, (path, sample) in prediction_files.items():
            pairing.files[name], pairing.image_paths[name] = (path, sample.mask), sample.image_path
        predictions = _predict_samples(
            predictor, prediction_files, outputs.writer if saves_predictions else None
        )
        set_results = evaluate_pairings(evaluator, [pairing], None, predictions)
        results = summarize_results(evaluator, set_results, selection.data.value_range)
        results.notes.insert(0, selection.summary)
        _draw_overlays({"": prediction_files}, metadata, outputs)
        outputs.files.write(outputs.writer, results)
    return EvaluationResult(set_results[0].mean, results)


def _predict_samples(
    predictor: Predictor, prediction_files: PredictionFiles, writer: OutputWriter | None
) -> Iterator[np.ndarray]:
    """Yield each sample's prediction, in order. With `writer`, also save it at its path."""
    from fineseg.inference.batch import get_worker_count
    from fineseg.inference.predictor import prefetch_predictions

    def predict_sample(job: tuple[tuple[Path, Sample], Prediction | None]) -> np.ndarray:
        (path, sample), prefetched = job
        prediction = prefetched.map if prefetched else predictor(sample.image_path)
        if writer:
            writer.write_png(path, prediction)
        return prediction

    worker_count = (
        get_worker_count(predictor, None)
        if predictor.batch_size > 1
        else predictor.engine.in_flight + 1
    )
    prefetched = prefetch_predictions(
        predictor, [sample.image_path for _, sample in prediction_files.values()], worker_count
    )
    return map_in_threads(
        predict_sample, zip(prediction_files.values(), prefetched, strict=True), worker_count
    )


def _evaluate_runner(
    cfg: Config,
    verbose: bool,
    method_name: str,
    metadata: ModelMetadata | None,
    selection: SampleSelection | None,
    outputs: _Outputs,
) -> EvaluationResult:
    from fineseg.checkpoint.from_config import build_metadata
    from fineseg.engine.launch import launch_test
    from fineseg.evaluation import MapKeeper, ScoringHook

    if outputs.prediction_directory:
        _set_output_directory(cfg, outputs.prediction_directory, outputs.writer.overwrite)
    # A config's own data may have no ground truth, and its model may not be JSON-serializable.
    is_scored = bool(selection or outputs.requests_tables)
    if not (is_scored or outputs.draws_predictions):
        runner_metrics = launch_test(cfg, verbose=verbose)
        return EvaluationResult(runner_metrics, None, runner_metrics)

    if not metadata:
        unwrapped = copy.deepcopy(cfg)
        if "module" in cfg.model:  # TTA has wrapped the model and replaced the dataset's pipeline
            unwrapped.model, unwrapped.test_dataloader.dataset.pipeline = cfg.model.module, None
        metadata = build_metadata(unwrapped)
    # In the work directory, which all ranks share.
    directory = Path(cfg.work_dir) / f".maps-{os.environ.get('MASTER_PORT') or os.getpid()}"
    keeper = MapKeeper(str(directory), metadata.is_binary) if outputs.draws_predictions else None
    hook = ScoringHook(metadata, outputs.metrics if is_scored else None, keeper)
    try:
        runner_metrics = launch_test(cfg, verbose=verbose, hooks=[hook])
        _draw_overlays(keeper.maps if keeper else {}, hook.description, outputs)
        results = hook.get_results(method_name, selection.name if selection else "test")
        if results and outputs.requests_tables:
            outputs.files.write(outputs.writer, results)
    finally:
        if is_main_rank(cfg.launcher):
            shutil.rmtree(directory, ignore_errors=True)
    return EvaluationResult(
        _get_mean(results) if results else runner_metrics, results, runner_metrics
    )


def _get_mean(results: Results) -> dict[str, float]:
    set_results = results.results
    if len(set_results) == 1:
        return set_results[0].mean
    return {
        f"{result.set}/{name}": value
        for result in set_results
        for name, value in result.mean.items()
    }


def _set_output_directory(cfg: Config, directory: Path, overwrite: bool) -> None:
    """Save predictions with a fineseg metric. mmseg's would overwrite files with the same name."""
    settings: dict[str, Any] = {"output_dir": str(directory), "overwrite": overwrite}
    if not isinstance(cfg.test_evaluator, list):
        cfg.test_evaluator = [cfg.test_evaluator]
    for metric_cfg in cfg.test_evaluator:
        if metric_cfg["type"] in ("DISMetric", "LabelIdWriter"):
            metric_cfg.update(settings)
            return
    cfg.test_evaluator = [*cfg.test_evaluator, {"type": "LabelIdWriter", **settings}]


def _draw_overlays(
    subsets: Mapping[str, PredictionFiles], metadata: ModelMetadata, outputs: _Outputs
) -> None:
    """Save overlays as `predict --save overlay` does, in one subdirectory per named subset."""
    if not (directory := outputs.overlay_directory):
        return

    def draw_overlay(job: tuple[Path, Path, Sample]) -> None:
        output_path, prediction_path, sample = job
        outputs.writer.check_replaceable([output_path], [sample.image_path])
        with Image.open(prediction_path) as saved:
            image = load_image(sample.image_path, metadata.preprocessing.value_range)
            outputs.writer.write_png(output_path, render_overlay(image, np.array(saved), metadata))

    jobs = [
        (directory / subset / f"{name}.png", prediction_path, sample)
        for subset, prediction_files in subsets.items()
        for name, (prediction_path, sample) in prediction_files.items()
    ]
    for _ in track_progress(
        map_in_threads(draw_overlay, jobs, get_cpu_count()), "Drawing", len(jobs), "image"
    ):
        pass
