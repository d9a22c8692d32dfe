"""Rendering the HTML report: summaries, tables, curves and embedded error images."""

import base64
import io
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from PIL import Image

import fineseg
from fineseg.errors import format_count
from fineseg.io.files import StrPath
from fineseg.io.mask import IGNORE_INDEX
from fineseg.io.output_writer import OutputWriter
from fineseg.metrics import LOWER_IS_BETTER, count_confusion, find_corrections
from fineseg.scoring.evaluator import BinaryEvaluator, MulticlassEvaluator
from fineseg.scoring.figures import (
    CURVE_AXIS_LABELS,
    ERROR_COLORS,
    ErrorView,
    read_display_image,
    read_error_view,
    reduce_blocks,
    render_curve,
    render_mask,
)
from fineseg.scoring.results import (
    BinaryResult,
    MulticlassResult,
    Result,
    Results,
    replace_nan_with_none,
)
from fineseg.scoring.tables import (
    build_difference_table,
    build_score_table,
    collect_footnotes,
    format_difference_title,
    get_number_format,
)
from fineseg.utils.concurrency import get_cpu_count, map_in_threads
from fineseg.utils.progress import track_progress
from fineseg.utils.tables import escape_unprintable

MIN_THRESHOLD_IOU_GAIN = 0.01  # a smaller gain does not suggest another threshold
METRIC_DESCRIPTIONS = {
    "maxF": "The weighted harmonic mean of precision and recall, at the best of 256 thresholds.",
    "meanF": "The same as maxF, averaged over the thresholds.",
    "wF": "Precision and recall of the probability map, with errors weighted by location.",
    "MAE": "The mean absolute error per pixel. Lower is better.",
    "S": "Structural similarity, by object and by region.",
    "meanE": "Pixel-level and image-level alignment, averaged over 256 thresholds.",
    "maxE": "The same as meanE, at the best threshold.",
    "HCE": "Human correction effort: the clicks needed to correct a mask. Lower is better.",
    "IoU": "The intersection of prediction and ground truth, divided by their union.",
    "Dice": "Twice the intersection, divided by the sum of the two areas. It is never below IoU.",
    "BIoU": "IoU of the boundary bands of the prediction and the ground truth.",
    "mBA": "Pixel accuracy near the ground truth boundary.",
    "clDice": "The fraction of each mask's centerline that is inside the other mask.",
    "mIoU": "The mean over classes of IoU (intersection over union).",
    "mAcc": "The mean over classes of recall: the fraction of a class that was detected.",
    "aAcc": "The fraction of all labeled pixels predicted correctly.",
}

MAX_IMAGE_SIDE = 1400
MAX_MARKERS = 4000  # per marker type; above this, nearby markers are merged
BYTES_PER_MARKER = 12
GRAY_LEVEL_COUNT = 16

MAX_IMAGES_PER_RESULT, MAX_TOTAL_IMAGES = 12, 72  # but at least one for each method on each set
MAX_PAGE_BYTES = 17_000_000  # images get what the tables leave, but at least 25%
FALSE_POSITIVE_KEY, FALSE_NEGATIVE_KEY = "false positive", "false negative"

TEMPLATE_DIRECTORY = Path(__file__).parent
SCRIPTS = ("tables.js", "images.js", "classes.js", "report.js")
ERROR_NAMES = (
    "true-negative",
    "true-positive",
    "unlabeled",
    "false-negative",
    "false-positive",
    "wrong-class",
)


def summarize_result(result: Result) -> list[str]:
    if isinstance(result, MulticlassResult):
        return list(_summarize_multiclass_result(result))
    assert isinstance(result, BinaryResult)
    return list(_summarize_binary_result(result))


def build_image_data(results: Results, result: Result, stem: str, max_bytes: int) -> dict[str, Any]:
    """Return one image's data for the page script, downscaled to `max_bytes`. It has no names."""
    view, image = read_error_view(results, result, stem), read_display_image(results, result, stem)
    height, width = view.target.shape
    annotations = (
        _build_click_data(view, max_bytes // 6) if view.palette is None else _build_class_data(view)
    )
    step = -(-max(height, width) // MAX_IMAGE_SIDE)
    while True:
        data = {
            "width": width,
            "height": height,
            **_encode_panels(view, image, step),
            **annotations,
        }
        if len(json.dumps(data)) <= max_bytes or step >= max(height, width):
            return data
        step += 1 + step // 3


def encode_data_url(content: bytes, file_format: str) -> str:
    return f"data:image/{file_format};base64,{base64.b64encode(content).decode()}"


def build_page_data(results: Results, workers: int) -> dict[str, Any]:
    gallery_size = min(max(MAX_TOTAL_IMAGES // len(results.results), 1), MAX_IMAGES_PER_RESULT)
    evaluator, sets = results.evaluator, list(results.group_by_set())
    data: dict[str, Any] = {
        "columns": evaluator.columns,
        "digits": [
            0 if name == "HCE" else int(get_number_format(name)[1]) for name in evaluator.columns
        ],
        "lowerIsBetter": sorted(LOWER_IS_BETTER),
        "sets": [escape_unprintable(name) for name in sets],
        "results": [
            {
                "set": sets.index(result.set),
                **_build_result_data(result, evaluator.columns, gallery_size),
            }
            for result in results.results
        ],
    }
    if isinstance(evaluator, MulticlassEvaluator):
        classes = zip(evaluator.label_schema.classes, evaluator.label_schema.palette, strict=True)
        data["unlabeled"] = f"#{evaluator.get_color_table()[IGNORE_INDEX].tobytes().hex()}"
        data["classes"] = [
            [escape_unprintable(name), f"#{bytes(color).hex()}"] for name, color in classes
        ]
    byte_budget = max(MAX_PAGE_BYTES - len(json.dumps(data)), MAX_PAGE_BYTES // 4)
    _add_image_data(results, data["results"], byte_budget, workers)
    return data


def write_report(path: StrPath, results: Results, workers: int | None = None) -> None:
    """Write a self-contained HTML report.

    Args:
        path: The output file. It replaces any file but an input.
        results: The results. The files of the worst images are read again.
        workers: The number of threads. The default is the CPU count.
    """
    writer = OutputWriter(overwrite=True, inputs=results.get_input_paths())
    writer.write_text(path, as_html(results, workers))


def as_html(results: Results, workers: int | None = None) -> str:
    """Return the report of `write_report` as a string."""
    evaluator = results.evaluator
    is_binary = isinstance(evaluator, BinaryEvaluator)
    data = replace_nan_with_none(build_page_data(results, workers or get_cpu_count()))
    colors = zip(ERROR_NAMES, ERROR_COLORS, strict=True)
    return Template(_read_template("report.html")).substitute(
        kind="binary" if is_binary else "multiclass",
        style=_read_template("report.css"),
        colors=" ".join(f"--{name}: #{color.tobytes().hex()};" for name, color in colors),
        script="\n".join(map(_read_template, SCRIPTS)),
        summaries="".join(
            f'<div data-result="{index}">{_render_paragraphs(summarize_result(result))}</div>'
            for index, result in enumerate(results.results)
        ),
        scores=build_score_table(results).to_html(),
        notes=_render_paragraphs(collect_footnotes(results)),
        descriptions="".join(
            _render_tag("dt", name) + _render_tag("dd", METRIC_DESCRIPTIONS[name])
            for name in evaluator.columns
        ),
        differences=_render_differences(results),
        curves=_render_curves(results) if is_binary else "",
        # Escape "<", so that no name can close the enclosing script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        protocol=escape(evaluator.protocol),
        version=fineseg.__version__,
    )


def _format_summary_prefix(result: Result) -> str:
    averaged = f", as the mean of {len(result.subsets)} sets" if result.subsets else ""
    return f"On {format_count(len(result.images), 'image')}{averaged}"


def _summarize_binary_result(result: BinaryResult) -> Iterator[str]:
    mean, (tp, fp, fn) = result.mean, result.accumulator.compute_overlap()
    yield (
        f"{_format_summary_prefix(result)}, the predictions score an IoU of {mean['IoU']:.3f}. "
        "IoU is the overlap with the ground truth: 1 is a perfect match, and 0 is no overlap."
    )
    sentences = []
    if tp + fn:
        sentences.append(
            f"{_format_percent(tp, tp + fn)} of the ground truth foreground was detected."
        )
    if tp + fp:
        sentences.append(
            f"{_format_percent(fp, tp + fp)} of the predicted foreground is false positive."
        )
    yield " ".join(
        [*sentences, f"Correcting one mask by hand takes about {mean['HCE']:,.0f} clicks."]
    )

    if empty_count := len(result.find_empty_targets()):
        yield (
            f"Of {format_count(empty_count, 'image')} without foreground, "
            f"{len(result.find_false_positive_images()):,} had a false positive. "
            f"Of the other {len(result.images) - empty_count:,}, "
            f"the foreground was missed entirely in {len(result.find_missed_images()):,}."
        )
    curve = result.compute_iou_curve()
    best = max(curve, key=curve.__getitem__)
    if curve[best] < mean["IoU"] + MIN_THRESHOLD_IOU_GAIN:
        yield f"No threshold does much better than the {result.threshold:g} used here."
    else:
        yield (
            f"The threshold is {result.threshold:g}. On these images, --threshold {best:g} would "
            f"give an IoU of {curve[best]:.3f}. Validate that on other images before using it."
        )


def _summarize_multiclass_result(result: MulticlassResult) -> Iterator[str]:
    mean = result.mean
    if math.isnan(mean["aAcc"]):
        yield "No ground truth pixel is labeled, so there is nothing to score."
        return
    yield (
        f"{_format_summary_prefix(result)}, {mean['aAcc']:.1f}% of the labeled pixels are correct, "
        f"and mIoU is {mean['mIoU']:.1f}. mIoU is each class's overlap with the ground truth, from "
        "0 to 100, averaged so that a rare class counts as much as a common one."
    )
    scores = {
        name: class_scores
        for name, class_scores in result.compute_class_scores().items()
        if class_scores["pixels"]
    }
    ranked = sorted(scores, key=lambda name: scores[name]["IoU"])
    if len(ranked) > 1:
        worst, best = (
            f"{name} (IoU {scores[name]['IoU']:.1f})" for name in (ranked[0], ranked[-1])
        )
        yield f"The best class is {best}, and the worst is {worst}."
    confusion = result.confusion.matrix[:, :-1]
    errors = confusion - np.diag(confusion.diagonal())
    if errors.any():
        target, predicted = np.unravel_index(errors.argmax(), errors.shape)
        name = result.classes[target]
        yield (
            f"The most frequent error is {name} predicted as {result.classes[predicted]}. It "
            f"affects {_format_percent(errors.max(), scores[name]['pixels'])} of the {name} pixels."
        )


def _format_percent(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.1%}"


def _encode_panels(view: ErrorView, image: Image.Image | None, step: int) -> dict[str, Any]:
    # Max pooling keeps thin errors visible.
    errors = Image.fromarray(reduce_blocks(view.errors, step, np.maximum))
    errors.putpalette(ERROR_COLORS.tobytes(), "RGBA")
    target, prediction = (
        render_mask(mask, view.palette, errors.size) for mask in (view.target, view.prediction)
    )
    if view.palette is None:  # quantizing halves the size with no visible change
        unit = 255 // (GRAY_LEVEL_COUNT - 1)
        lookup_table = [round(value / unit) * unit for value in range(256)]
        target, prediction = target.point(lookup_table), prediction.point(lookup_table)
    return {
        "image": image and _encode_image_url(image.resize(errors.size, reducing_gap=2), "jpeg"),
        "target": _encode_image_url(target, "png"),
        "prediction": _encode_image_url(prediction, "png"),
        "errors": _encode_image_url(errors, "png"),
    }


def _encode_image_url(image: Image.Image, file_format: str) -> str:
    file = io.BytesIO()
    image.save(file, file_format, quality=80)
    return encode_data_url(file.getvalue(), file_format)


def _build_click_data(view: ErrorView, max_bytes: int) -> dict[str, Any]:
    clicks = find_corrections(view.prediction, view.target)
    points = np.concatenate([clicks.fp_points, clicks.fn_points])
    regions = np.concatenate([clicks.fp_regions, clicks.fn_regions])
    max_count = max_bytes // BYTES_PER_MARKER
    return {
        "points": _format_marker_path(points, max_count),
        "regions": _format_marker_path(regions, max_count),
    }


def _format_marker_path(points: np.ndarray, max_count: int) -> str:
    """Return SVG path data with a zero-length stroke per point. The line cap draws the marker."""
    cell_size = 1
    while len(points) > np.clip(max_count, 1, MAX_MARKERS):
        cell_size *= 2
        points = points[np.unique(points // cell_size @ [1, 1 << 32], return_index=True)[1]]
    return "".join(f"M{x} {y}h0" for x, y in points.tolist())


def _build_class_data(view: ErrorView) -> dict[str, Any]:
    """Return the classes by descending area, and the most frequent error with its fraction."""
    confusion = count_confusion(view.prediction, view.target, 255).matrix
    areas = confusion.sum(axis=1) + confusion.sum(axis=0)[:-1]
    errors = confusion.copy()
    np.fill_diagonal(errors, 0)
    target, predicted = map(int, np.unravel_index(errors.argmax(), errors.shape))
    return {
        "classes": np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)].tolist(),
        "topConfusion": [target, predicted, float(errors.max() / confusion.sum())],
    }


def _add_image_data(results: Results, entries: list[Any], byte_budget: int, workers: int) -> None:
    jobs = []
    for result, entry in zip(results.results, entries, strict=True):
        stems = list(result.images)
        jobs += [
            (result, stems[row], entry, row) for rows in entry["galleries"].values() for row in rows
        ]
    images = map_in_threads(
        lambda job: build_image_data(results, *job[:2], byte_budget // len(jobs)), jobs, workers
    )
    for image_data, (*_, entry, row) in zip(
        track_progress(images, "Drawing", len(jobs)), jobs, strict=True
    ):
        entry["imageData"][row] = image_data


def _get_detection_errors(result: Result) -> dict[str, list[str]]:
    """Return the false positive and missed images, if the set has images without foreground."""
    if isinstance(result, BinaryResult) and result.find_empty_targets():
        return {
            FALSE_POSITIVE_KEY: result.find_false_positive_images(),
            FALSE_NEGATIVE_KEY: result.find_missed_images(),
        }
    return {}


def _select_galleries(result: Result, gallery_size: int) -> dict[str, list[str]]:
    outcomes = _get_detection_errors(result)
    listed = {stem for stems in outcomes.values() for stem in stems}
    worst = [stem for stem in result.rank_worst_images() if stem not in listed]
    return {"worst": worst[:gallery_size]} | {
        kind: stems[: -(-gallery_size // 2)] for kind, stems in outcomes.items()
    }


def _build_result_data(
    result: Result, columns: tuple[str, ...], gallery_size: int
) -> dict[str, Any]:
    """Return a result's page data. Images are keyed by row, since escaped names may collide."""
    row_indices = {stem: index for index, stem in enumerate(result.images)}
    entry: dict[str, Any] = {
        "method": escape_unprintable(result.method),
        "rows": [
            [escape_unprintable(stem), *(round(scores[name], 5) for name in columns)]
            for stem, scores in result.images.items()
        ],
        "outcomes": {
            kind: [row_indices[stem] for stem in stems]
            for kind, stems in _get_detection_errors(result).items()
        },
        "galleries": {
            kind: [row_indices[stem] for stem in stems]
            for kind, stems in _select_galleries(result, gallery_size).items()
        },
        "imageData": {},
        "hasImages": bool(result.image_paths),
    }
    if isinstance(result, MulticlassResult):
        confusion = result.confusion.matrix[:, :-1]
        entry["classes"] = [
            list(scores.values()) for scores in result.compute_class_scores().values()
        ]
        entry["confusion"] = np.column_stack(
            [*confusion.nonzero(), confusion[confusion > 0]]
        ).tolist()
    return entry


def _render_differences(results: Results) -> str:
    if not results.differences:
        return ""
    title = _render_tag("summary", format_difference_title(results))
    return f"<details>{title}{build_difference_table(results).to_html()}</details>"


def _render_curves(results: Results) -> str:
    def render_image(name: str, kind: str) -> str:
        (svg,) = render_curve(results, name, kind, ["svg"])
        x_label, y_label = CURVE_AXIS_LABELS[kind]
        url = encode_data_url(svg, "svg+xml")
        return f'<img alt="{y_label} against {x_label.lower()}" src="{url}">'

    plots = (
        "".join(render_image(name, kind) for kind in CURVE_AXIS_LABELS)
        for name in results.group_by_set()
    )
    return "".join(f'<div data-set="{index}">{html}</div>' for index, html in enumerate(plots))


def _read_template(name: str) -> str:
    return (TEMPLATE_DIRECTORY / name).read_text("utf-8")


def _render_paragraphs(texts: list[str]) -> str:
    return "".join(_render_tag("p", text) for text in texts)


def _render_tag(tag: str, text: str) -> str:
    return f"<{tag}>{escape(escape_unprintable(text))}</{tag}>"
