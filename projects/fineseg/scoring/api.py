"""Scoring directories of saved predictions."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fineseg.data.formats.mask_files import read_class_list
from fineseg.data.label_inference import (
    MaskStats,
    collect_mask_stats,
    compute_mask_stats,
    infer_label_schema,
)
from fineseg.data.label_schema import LabelSchema
from fineseg.data.pairing import DataOptions
from fineseg.errors import UserError, format_bullets
from fineseg.io.binary_mask import read_prediction
from fineseg.io.decoding import open_image_file, to_array
from fineseg.io.files import StrPath
from fineseg.io.image import ValueRange, validate_value_range
from fineseg.io.listing import list_directories
from fineseg.io.mask import is_grayscale, load_mask, read_label_map
from fineseg.io.output_writer import OutputWriter
from fineseg.metrics import DIS_TEST_SUBSETS, METRICS
from fineseg.ops.masks import DEFAULT_THRESHOLD
from fineseg.scoring.evaluator import (
    BinaryEvaluator,
    Evaluator,
    MulticlassEvaluator,
    evaluate_pairings,
)
from fineseg.scoring.layout import ScoringLayout, find_layout, find_pairings, is_nested
from fineseg.scoring.outputs import ScoreOutputs
from fineseg.scoring.results import Pairing, Result, Results, select_names
from fineseg.scoring.tables import bootstrap_differences, read_published


def build_evaluator(
    label_schema: LabelSchema, threshold: float = DEFAULT_THRESHOLD, metrics: Sequence[str] = ()
) -> Evaluator:
    if label_schema.is_binary:
        return BinaryEvaluator(threshold, metrics, label_schema.read_soft_mask)
    return MulticlassEvaluator(label_schema, metrics)


def infer_evaluator(
    pairings: Sequence[Pairing],
    options: DataOptions,
    threshold: float | None,
    metrics: Sequence[str],
) -> Evaluator:
    """Choose a binary or multi-class evaluator for the files of `pairings`.

    Multi-class scoring needs class names from `options` or a class list. A single name merges all
    classes into the foreground.
    """
    masks = list(dict.fromkeys(mask for pairing in pairings for _, mask in pairing.files.values()))
    prediction_groups = [
        [path for path, _ in pairing.files.values()] for pairing in pairings if pairing.files
    ]
    class_list = read_class_list(_find_common_directory(masks[: len(prediction_groups[0])]))
    label_schema: LabelSchema = _AssumedBinarySchema(masks)
    if options.get_specified() or class_list.names:
        label_schema, problems = infer_label_schema(
            collect_mask_stats(masks), _find_common_directory(masks), options, class_list
        )
        if problems:
            raise UserError(f"Cannot score the masks:{format_bullets(problems)}")
        if not label_schema.is_binary or (
            not label_schema.merges_classes
            and _find_max_value(prediction_groups[0], read_label_map) == 1
        ):
            if threshold is not None:
                raise UserError("Multi-class masks have no threshold. Remove --threshold.")
            stores_indices = _read_image_mode(prediction_groups[0][0]) == "L" and not is_grayscale(
                np.array(label_schema.palette)
            )
            return MulticlassEvaluator(
                label_schema, metrics, label_schema.is_color_coded and not stores_indices
            )
    for paths in prediction_groups:
        if _read_image_mode(paths[0]) == "P" and not options.classes:
            _check_binary_masks(masks)
            _check_binary_masks(paths)
        # One prediction may have low confidence, but a whole directory means class indices.
        if _find_max_value(paths, read_prediction) == 1:
            raise UserError(
                f"Every prediction in {paths[0].parent} contains only 0 and 1, so no pixel would "
                "count as foreground. Multiply them by 255, or score them as class indices with "
                "--classes background,foreground."
            )
    return build_evaluator(
        label_schema, DEFAULT_THRESHOLD if threshold is None else threshold, metrics
    )


def score_folder(
    pred_dir: StrPath,
    gt_dir: StrPath,
    *,
    classes: Sequence[str] = (),
    ignore: Sequence[int] = (),
    threshold: float | None = None,
    metrics: Sequence[str] = (),
    resize: bool = False,
    skip_missing: bool = False,
    workers: int | None = None,
) -> Result:
    """Score one directory of predictions against the masks with the same names.

    Args:
        pred_dir: The directory of predictions.
        gt_dir: The directory of ground truth masks, or its parent if it is named `gt`.
        classes: The class names, for multi-class masks. A single name merges all classes.
        ignore: The mask values to ignore.
        threshold: The probability threshold for binary IoU and Dice. The default is 0.5.
        metrics: The metrics to show. BIoU, mBA and clDice are computed only if listed.
        resize: Resize predictions to their ground truth, instead of raising `UserError`.
        skip_missing: Skip masks without a prediction, instead of raising `UserError`.
        workers: The number of threads. The default is the CPU count.

    Returns:
        The dataset's scores in `mean`, and the per-image scores in `images`.
    """
    layout = find_layout(Path(pred_dir), Path(gt_dir))
    if len(layout.predictions) * len(layout.ground_truth_dirs) > 1:
        raise UserError(f"{pred_dir} contains several methods or sets. Use score_methods.")
    pairings = find_pairings(layout, resize, skip_missing)
    options = DataOptions.from_arguments(classes, ignore)
    evaluator = infer_evaluator(pairings, options, threshold, metrics)
    return evaluate_pairings(evaluator, pairings, workers)[0]


def score_methods(
    predictions: StrPath,
    truths: StrPath,
    *,
    methods: Sequence[str] = (),
    sets: Sequence[str] = (),
    pools: Mapping[str, Sequence[str]] | None = None,
    baseline: str | None = None,
    published: StrPath | None = None,
    photos: StrPath | None = None,
    value_range: ValueRange | None = None,
    classes: Sequence[str] = (),
    ignore: Sequence[int] = (),
    threshold: float | None = None,
    metrics: Sequence[str] = (),
    resize: bool = False,
    skip_missing: bool = False,
    workers: int | None = None,
    report: StrPath | None = None,
    json: StrPath | None = None,
    csv: StrPath | None = None,
    markdown: StrPath | None = None,
    latex: StrPath | None = None,
    figure: StrPath | None = None,
    figure_images: Sequence[str] = (),
    curves: StrPath | None = None,
    overwrite: bool = False,
) -> Results:
    """Score and compare several methods on several sets, as `fineseg score` does.

    `classes`, `ignore`, `threshold`, `metrics`, `resize`, `skip_missing` and `workers` are as in
    `score_folder`.

    Args:
        predictions: A directory of `METHOD/SET/*.png`, or any subdirectory of it.
        truths: A directory of `SET/gt/*.png`, or any subdirectory of it.
        methods: The methods to score, in order. The default is all.
        sets: The sets to score, in order. The default is all.
        pools: Named groups of sets whose scores are averaged. An empty group means all sets.
        baseline: The method that the others are compared with. The default is the first.
        published: A CSV file of published scores to add to the tables.
        photos: The image directory for the report and figure, if it is not beside the masks.
        value_range: The intensity range for displaying high-bit-depth images.
        report, json, csv, markdown, latex, figure: The output file for each format.
        figure_images: The images in `figure`, as in `write_figure`.
        curves: The output directory for the curve plots.
        overwrite: Also replace output files that fineseg did not write, or that were edited.

    Returns:
        One `Result` per method and set, and the differences from `baseline`.
    """
    layout = find_layout(Path(predictions), Path(truths), methods, sets, photos)
    value_range = validate_value_range(value_range) if value_range else None
    baseline = select_names("method", [baseline] if baseline else [], layout.predictions)[0]
    pools = {
        name: select_names("set", set_names, layout.ground_truth_dirs)
        for name, set_names in (pools or {}).items()
    }
    for name in pools:
        if name in layout.ground_truth_dirs or Path(name).name != name:
            raise UserError(f"A pool cannot be named {name}. Use a new name without a slash.")
    outputs = ScoreOutputs(report, json, csv, markdown, latex, figure, figure_images, curves)
    writer = OutputWriter(overwrite, [published], [predictions, truths, *layout.get_input_paths()])
    outputs.check(writer, [*layout.ground_truth_dirs, *pools])
    pairings = find_pairings(layout, resize, skip_missing)
    if photos and not any(pairing.image_paths for pairing in pairings):
        raise UserError(
            f"No image in {photos} matches a mask's name. Pass the image directory to --photos."
        )
    options = DataOptions.from_arguments(classes, ignore)
    evaluator = infer_evaluator(pairings, options, threshold, metrics)
    published_rows, published_notes = read_published(
        published, evaluator, [*layout.ground_truth_dirs], pools
    )

    results = evaluate_pairings(evaluator, pairings, workers)
    notes = [*_describe_unscored_sets(layout), *_collect_notes(results), *published_notes]
    results += [
        evaluator.pool_results(
            name,
            method,
            [result for result in results if result.method == method and result.set in set_names],
        )
        for name, set_names in pools.items()
        for method in layout.predictions
    ]
    results = [result for result in results if result.images]
    baselines = {result.set: result for result in results if result.method == baseline}
    # The JSON output always has the differences in the DIS5K metrics, whatever the columns.
    protocol_metrics = METRICS if isinstance(evaluator, BinaryEvaluator) else ()
    compared_metrics = list(dict.fromkeys([*evaluator.main_columns, *protocol_metrics]))
    differences = [
        difference
        for result in results
        if result.method != baseline and result.set in baselines
        for difference in bootstrap_differences(result, baselines[result.set], compared_metrics)
    ]
    scores = Results(results, differences, notes, evaluator, published_rows, value_range)
    outputs.write(writer, scores, workers)
    return scores


def summarize_results(
    evaluator: Evaluator, results: list[Result], value_range: Sequence[float] | None = None
) -> Results:
    """Return one model's `results` with their notes, adding DIS-TE if all its subsets exist."""
    notes = [note for result in results for note in _collect_notes([result])]
    test_subsets = [result for result in results if result.set in DIS_TEST_SUBSETS]
    if len(test_subsets) == len(DIS_TEST_SUBSETS):
        results = [*results, evaluator.pool_results("DIS-TE", test_subsets[0].method, test_subsets)]
    return Results(results, [], notes, evaluator, value_range=value_range)


class _AssumedBinarySchema(LabelSchema):
    """The default binary schema, verified while reading, so that each mask is decoded once.

    A set of masks is multi-class if any subset is, so this agrees with `check` on the whole set.
    """

    def __init__(self, masks: list[Path]) -> None:
        super().__init__(**vars(LabelSchema.from_classes()))
        self._masks, self._lock = masks, threading.Lock()
        self._distinct_stats: list[MaskStats] = []
        self._error_message = ""

    def read_soft_mask(self, mask: Any) -> np.ndarray:
        image = load_mask(mask)
        values = to_array(image) if (image.mode, image.format) == ("L", "PNG") else None
        stats = compute_mask_stats(image, mask, values)
        with self._lock:
            if not self._error_message and stats not in self._distinct_stats:
                self._distinct_stats.append(stats)
                try:
                    self._verify_stats()
                except UserError as error:
                    self._error_message = str(error)
        if self._error_message:
            raise UserError(self._error_message)
        if values is not None and (stats.has_soft_edges or stats.ids <= {0, 255}):
            return values  # already coverage from 0 to 255
        return super().read_soft_mask(image)

    def _verify_stats(self) -> None:
        with suppress(UserError):
            if infer_label_schema(self._distinct_stats, Path())[0].is_binary:
                return
        _check_binary_masks(self._masks)  # the error message needs the classes of all masks


def _read_image_mode(path: Path) -> str:
    with open_image_file(path) as image:
        return image.mode


def _find_common_directory(files: list[Path]) -> Path:
    return Path(os.path.commonpath([path.parent for path in files]))


def _check_binary_masks(files: list[Path]) -> None:
    label_schema, problems = infer_label_schema(
        collect_mask_stats(files), _find_common_directory(files)
    )
    if not label_schema.is_binary:
        raise UserError(
            f"The files in {_find_common_directory(files)} contain several classes. To score each "
            f"class, pass --classes {','.join(label_schema.classes)} (or their names), and "
            "--ignore for an unlabeled index. To merge them, pass --classes foreground."
            + "".join(f" {problem}" for problem in problems[:1])
        )


def _find_max_value(paths: list[Path], read_file: Callable[[Path], np.ndarray]) -> int:
    """Return the maximum pixel value of `paths`, stopping at the first file that exceeds 1."""
    max_value = 0
    for path in paths:
        with suppress(UserError):  # `evaluate_pairings` reports all unreadable files
            max_value = max(max_value, int(read_file(path).max()))
        if max_value > 1:
            break
    return max_value


def _describe_unscored_sets(layout: ScoringLayout) -> Iterator[str]:
    if layout.unscored_sets:
        yield f"No method has predictions for {', '.join(layout.unscored_sets)}: not scored."
    for name, directory in layout.ground_truth_dirs.items():
        if not is_nested(directory) and (subdirectories := list_directories(directory)):
            names = ", ".join(path.name for path in subdirectories)
            yield f"Subdirectories among the masks of {name} are not scored: {names}."


def _collect_notes(results: list[Result]) -> list[str]:
    set_notes = [f"{result.set}: {note}" for result in results for note in result.get_set_notes()]
    method_notes = [
        f"{result.method} on {result.set}: {note}"
        for result in results
        for note in result.get_notes()
    ]
    return [*dict.fromkeys(set_notes), *method_notes]
