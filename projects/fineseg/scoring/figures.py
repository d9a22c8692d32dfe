"""Curves and qualitative comparison figures."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.io.image import read_image
from fineseg.io.output_writer import OutputWriter
from fineseg.metrics import Truth
from fineseg.ops.masks import threshold_probability
from fineseg.scoring.evaluator import BinaryEvaluator, MulticlassEvaluator
from fineseg.scoring.results import BinaryResult, Result, Results, select_names
from fineseg.utils.tables import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


MATPLOTLIB_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # render $ literally
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "fineseg",
}
REPRODUCIBLE_METADATA: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}

# The values of `ErrorView.errors`, in increasing display priority.
TRUE_NEGATIVE, TRUE_POSITIVE, UNLABELED, FALSE_NEGATIVE, FALSE_POSITIVE, WRONG_CLASS = range(6)
ERROR_COLORS = np.array(  # RGBA, overlaid on the image
    [
        (0, 0, 0, 0),
        (60, 60, 60, 130),
        (255, 255, 255, 200),
        (20, 100, 255, 215),
        (255, 115, 0, 215),
        (225, 20, 60, 215),
    ],
    np.uint8,
)

CURVE_AXIS_LABELS = {
    "IoU": ("Threshold of the saved mask", "IoU"),
    "PR": ("Recall", "Precision"),
    "F": ("Threshold of the normalized prediction", "F-measure"),
    "E": ("Threshold of the normalized prediction", "E-measure"),
}
CURVE_FORMATS = ("svg", "pdf")
# The colorblind-safe palette of Okabe and Ito.
LINE_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")
NO_CURVES_MESSAGE = "Multi-class masks have no curves. Remove --curves."

FIGURE_SUFFIXES = (".pdf", ".png", ".svg", ".jpg", ".jpeg")
DEFAULT_FIGURE_ROWS, MAX_FIGURE_ROWS = 4, 40
ZOOM_FACTOR = 4  # image side divided by crop side
CROP_GRID_CELLS = 8  # candidate positions per crop side
PANEL_INCHES, GAP_INCHES = 1.3, 0.03
PANEL_PIXELS = 520  # along the longer side
CROP_BOX_COLOR = "#ff2020"

FigureRow = tuple[str, list[Result]]  # a stem, and the results that have it
Box = tuple[int, int, int, int]  # left, top, right, bottom


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of `width`×`height` inches. Draw and encode it inside the context."""
    import matplotlib.style  # lazy: slower than scoring a few images
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", MATPLOTLIB_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield Figure((width, height))


def encode_figure(figure: Figure, file_format: str, dpi: int = 300) -> bytes:
    file = io.BytesIO()
    metadata = REPRODUCIBLE_METADATA.get(file_format)
    options: dict[str, Any] = {"metadata": metadata} if metadata else {}
    figure.savefig(
        file, format=file_format, dpi=dpi, bbox_inches="tight", pad_inches=0.04, **options
    )
    return file.getvalue()


def add_legend(parent: Any, handles: list[Any], names: Iterable[str], **options: Any) -> None:
    """Add a legend. `names` are set afterward, since matplotlib hides labels that start with _."""
    legend = parent.legend(handles, ["-"] * len(handles), **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(escape_unprintable(name))


@dataclass(frozen=True, eq=False)
class ErrorView:
    """One image's arrays: foreground intensities, or class indices if `palette` is set."""

    target: np.ndarray
    prediction: np.ndarray
    errors: np.ndarray
    palette: np.ndarray | None  # 256×3


def read_error_view(results: Results, result: Result, stem: str) -> ErrorView:
    evaluator, (prediction_path, mask) = results.evaluator, result.files[stem]
    target = evaluator.read_target(mask)
    prediction = evaluator.read_prediction(prediction_path, target.shape)
    if isinstance(evaluator, MulticlassEvaluator):
        errors = (prediction != target) * np.uint8(WRONG_CLASS)
        errors[target >= evaluator.label_schema.num_classes] = UNLABELED
        return ErrorView(target, prediction, errors, evaluator.get_color_table())
    assert isinstance(evaluator, BinaryEvaluator)
    error_types = np.array([TRUE_NEGATIVE, FALSE_POSITIVE, FALSE_NEGATIVE, TRUE_POSITIVE], np.uint8)
    foreground = Truth(target).mask
    errors = error_types[
        foreground * np.uint8(2) + threshold_probability(prediction, evaluator.threshold)
    ]
    return ErrorView(foreground * np.uint8(255), prediction, errors, None)


def read_display_image(results: Results, result: Result, stem: str) -> Image.Image | None:
    """Return the input image, or None if it is missing or unreadable. No score depends on it."""
    if stem in result.image_paths:
        with suppress(UserError):
            return Image.fromarray(read_image(result.image_paths[stem], "RGB", results.value_range))
    return None


def render_mask(mask: np.ndarray, palette: np.ndarray | None, size: tuple[int, int]) -> Image.Image:
    """Resize `mask` for display: by area for intensities, by nearest neighbor with a `palette`."""
    image = Image.fromarray(mask)
    if palette is None:
        return image.resize(size, Image.Resampling.BOX)
    image.putpalette(palette.tobytes())
    return image.resize(size, Image.Resampling.NEAREST)


def reduce_blocks(values: np.ndarray, step: int, combine: np.ufunc) -> np.ndarray:
    """Reduce each `step`×`step` block with `combine`. Blocks at the far edges may be smaller."""
    for _ in range(2):
        reduced = values[::step].copy()
        for offset in range(1, step):
            rows = values[offset::step]
            combine(reduced[: len(rows)], rows, out=reduced[: len(rows)])
        values = reduced.T
    return np.ascontiguousarray(values)


def get_curve_paths(directory: StrPath, sets: Iterable[str]) -> Iterator[Path]:
    for name in sets:
        for kind in CURVE_AXIS_LABELS:
            for suffix in CURVE_FORMATS:
                yield Path(directory, f"{name.replace('/', '-')}-{kind}.{suffix}")


def render_curve_files(directory: StrPath, results: Results) -> Iterator[tuple[Path, bytes]]:
    if not isinstance(results.evaluator, BinaryEvaluator):
        raise UserError(NO_CURVES_MESSAGE)
    sets = results.group_by_set()
    contents = (
        content
        for name in sets
        for kind in CURVE_AXIS_LABELS
        for content in render_curve(results, name, kind, CURVE_FORMATS)
    )
    return zip(get_curve_paths(directory, sets), contents, strict=True)


def write_curves(directory: StrPath, results: Results) -> None:
    """Write SET-IoU, SET-PR, SET-F and SET-E for each set, as .svg and .pdf.

    Args:
        directory: The output directory. Existing files are replaced.
        results: The results of binary segmentation.
    """
    for path, content in render_curve_files(directory, results):
        OutputWriter(overwrite=True).write_bytes(path, content)


def render_curve(results: Results, set_name: str, kind: str, formats: Iterable[str]) -> list[bytes]:
    with create_figure(3.3, 2.7) as figure:
        draw_curves(figure.subplots(), results, set_name, kind)
        return [encode_figure(figure, file_format) for file_format in formats]


def draw_curves(axes: Any, results: Results, set_name: str, kind: str) -> None:
    methods = list(dict.fromkeys(result.method for result in results.results))
    set_results = [
        result for result in results.group_by_set()[set_name] if isinstance(result, BinaryResult)
    ]
    lines = []
    for result in set_results:
        # A method has the same style in every set.
        dash, color = divmod(methods.index(result.method), len(LINE_COLORS))
        style = {"color": LINE_COLORS[color], "linestyle": LINE_STYLES[dash % len(LINE_STYLES)]}
        lines += axes.plot(*_get_curve_points(result, kind), **style)
    if kind == "IoU":
        axes.axvline(set_results[0].threshold, color="#555555", linestyle="dotted", linewidth=1)
    # Curves drop steeply at their ends, so exclude the lowest 10% from the y range.
    low_quantile = min(float(np.quantile(line.get_ydata(), 0.1)) for line in lines)
    y_min = min(np.floor(low_quantile * 5) / 5, 0.8)
    x_label, y_label = CURVE_AXIS_LABELS[kind]
    axes.set(xlabel=x_label, ylabel=y_label, title=escape_unprintable(set_name))
    axes.set(xlim=(0, 255 if kind in "FE" else 1), ylim=(y_min, 1 + (1 - y_min) / 100))
    axes.grid(color="#e5e5e5")
    location = (
        {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(lines) > 6 else {"loc": "best"}
    )
    add_legend(axes, lines, [result.method for result in set_results], fontsize="small", **location)


def write_figure(path: StrPath, results: Results, images: Sequence[str] = ()) -> None:
    """Write a qualitative comparison, with one column per method.

    Args:
        path: The output file: .pdf, .png, .svg or .jpg. It replaces any file but an input.
        results: The results. Their files are read again.
        images: The rows, as `stem` or `set/stem`. By default, where the methods differ most.
    """
    content = render_figure(results, select_figure_rows(results, images), get_figure_format(path))
    OutputWriter(overwrite=True, inputs=results.get_input_paths()).write_bytes(path, content)


def get_figure_format(path: StrPath) -> str:
    if (suffix := Path(path).suffix.lower()) not in FIGURE_SUFFIXES:
        raise UserError(f"The figure {path} must end with one of {', '.join(FIGURE_SUFFIXES)}.")
    return suffix[1:]


def render_figure(results: Results, selected_rows: list[FigureRow], file_format: str) -> bytes:
    methods = list(dict.fromkeys(result.method for result in results.results))
    rows = [_render_panels(results, *row, methods) for row in selected_rows]
    titles = ["Image", "Ground truth", *methods]
    first_column = 0 if any(panels[0] for panels, _ in rows) else 1
    heights = [
        PANEL_INCHES * min(panels[1][0].height / panels[1][0].width, 1.5) for panels, _ in rows
    ]
    width = (len(titles) - first_column) * (PANEL_INCHES + GAP_INCHES)
    total_height = sum(2 * height + 4 * GAP_INCHES for height in heights)
    with create_figure(width, total_height) as figure:
        top = total_height
        for (panels, box), height in zip(rows, heights, strict=True):
            columns = list(zip(titles, panels, strict=True))[first_column:]
            for column, (title, pair) in enumerate(columns):
                for is_crop, image in enumerate(pair or (None, None)):
                    left = column * (PANEL_INCHES + GAP_INCHES)
                    bottom = top - height - is_crop * (height + GAP_INCHES)
                    origin = left / width, bottom / total_height
                    axes = figure.add_axes((*origin, PANEL_INCHES / width, height / total_height))
                    _draw_panel(axes, image, None if is_crop else box)
                    if top == total_height and not is_crop:
                        axes.set_title(
                            textwrap.fill(escape_unprintable(title), 18), fontsize=8, pad=3
                        )
            top -= 2 * height + 4 * GAP_INCHES
        if isinstance(results.evaluator, MulticlassEvaluator):
            _draw_class_legend(
                figure, results.evaluator, [panels for panels, _ in rows], int(width / 0.95)
            )
        return encode_figure(figure, file_format)


def select_figure_rows(results: Results, images: Sequence[str]) -> list[FigureRow]:
    rows: dict[str, FigureRow] = {}
    for result in results.results:
        for stem in () if result.subsets else result.images:
            rows.setdefault(f"{result.set}/{stem}", (stem, []))[1].append(result)
    if len(images) > MAX_FIGURE_ROWS:
        raise UserError(f"--figure-images accepts at most {MAX_FIGURE_ROWS} images.")
    if images:
        return [rows[_resolve_image_name(name, rows)] for name in images]

    def compute_spread(row: FigureRow) -> float:
        """Return the range of the methods' scores, or the negated score of a single method."""
        scores = [result.images[row[0]][results.evaluator.overlap_metric] for result in row[1]]
        return float(np.nan_to_num(np.ptp(scores) if scores[1:] else -scores[0], nan=-np.inf))

    return sorted(rows.values(), key=compute_spread, reverse=True)[:DEFAULT_FIGURE_ROWS]


def select_crop_box(views: Sequence[ErrorView]) -> Box:
    """Return the crop where the methods disagree most or, if they agree, with the most errors."""
    height, width = views[0].errors.shape
    error_masks = [view.errors >= FALSE_NEGATIVE for view in views]
    disagreement = np.any(error_masks, axis=0) & ~np.all(error_masks, axis=0)
    step = max(min(height, width) // (ZOOM_FACTOR * CROP_GRID_CELLS), 1)
    weights = reduce_blocks(
        (disagreement if disagreement.any() else error_masks[0]).astype(np.int32), step, np.add
    )
    crop_height, crop_width = max(height // ZOOM_FACTOR, 1), max(width // ZOOM_FACTOR, 1)
    for axis, side in enumerate((crop_height, crop_width)):
        # The Hann window peaks in the middle, so that a small error is centered.
        window = np.hanning(max(side // step, 1) + 2)[1:-1]
        weights = np.apply_along_axis(np.convolve, axis, weights, window, "same")
    y, x = np.unravel_index(weights.argmax(), weights.shape)
    top = int(np.clip(y * step - crop_height // 2, 0, height - crop_height))
    left = int(np.clip(x * step - crop_width // 2, 0, width - crop_width))
    return left, top, left + crop_width, top + crop_height


def _get_curve_points(result: BinaryResult, kind: str) -> tuple[Any, Any]:
    if kind == "IoU":
        curve = result.compute_iou_curve()
        return list(curve), list(curve.values())
    curves = result.curves
    if kind == "PR":
        return curves.recall, curves.precision
    return np.arange(256), curves.to_dict()[kind]


def _resolve_image_name(name: str, rows: dict[str, FigureRow]) -> str:
    for candidate in (name, name.removesuffix(Path(name).suffix)):
        matches = [key for key, (stem, _) in rows.items() if candidate in (key, stem)]
        if matches[1:]:
            raise UserError(f"Several sets have an image {name}. Pass {' or '.join(matches)}.")
        if matches:
            return matches[0]
    return select_names("image", [name], rows)[0]


def _render_panels(
    results: Results, stem: str, set_results: list[Result], methods: list[str]
) -> tuple[list[Any], tuple[float, ...]]:
    """Return each column's (full, crop) images or None, and the crop box in [0, 1] coordinates."""
    views = {result.method: read_error_view(results, result, stem) for result in set_results}
    first_view = next(iter(views.values()))
    height, width = first_view.target.shape
    left, top, right, bottom = select_crop_box(list(views.values()))
    scale = PANEL_PIXELS / max(height, width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    relative_box = left / width, top / height, right / width, bottom / height

    def render_pair(mask: np.ndarray) -> list[Image.Image]:
        arrays = mask, mask[top:bottom, left:right]
        return [render_mask(array, first_view.palette, size) for array in arrays]

    image_pair = None
    if image := read_display_image(results, set_results[0], stem):
        crop = tuple(np.multiply(relative_box, image.size * 2).tolist())
        image_pair = [image.resize(size, box=box) for box in (None, crop)]
    prediction_pairs = [
        render_pair(views[method].prediction) if method in views else None for method in methods
    ]
    return [image_pair, render_pair(first_view.target), *prediction_pairs], relative_box


def _draw_panel(axes: Any, image: Image.Image | None, box: tuple[float, ...] | None) -> None:
    """Draw `image` with a frame at `box`, or around the whole image if `box` is None."""
    axes.set_axis_off()
    if image is not None:
        left, top, right, bottom = box or (0, 0, 1, 1)
        aspect = image.height / image.width
        axes.imshow(image.convert("RGB"), extent=(0, 1, 1, 0), aspect=aspect, interpolation="none")
        corners = (left, right, right, left), (top, top, bottom, bottom)
        axes.fill(*corners, fill=False, edgecolor=CROP_BOX_COLOR, linewidth=0.7, clip_on=False)
        axes.set(xlim=(0, 1), ylim=(1, 0))


def _draw_class_legend(
    figure: Any, evaluator: MulticlassEvaluator, rows: list[list[Any]], columns: int
) -> None:
    """Draw a legend of the visible classes below the figure."""
    from matplotlib.patches import Patch

    masks = [image for panels in rows for pair in panels[1:] if pair for image in pair]
    indices = np.flatnonzero(np.sum([image.histogram() for image in masks], axis=0))
    names, colors = evaluator.label_schema.classes, evaluator.get_color_table() / 255
    color_by_name = {
        names[index] if index < len(names) else "unlabeled": colors[index] for index in indices
    }
    patches = [
        Patch(facecolor=color, edgecolor="gray", linewidth=0.3) for color in color_by_name.values()
    ]
    location = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 0}
    add_legend(
        figure, patches, color_by_name, ncols=columns, fontsize=6.5, frameon=False, **location
    )
