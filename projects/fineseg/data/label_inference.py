"""Inference of a dataset's label schema from its masks and the user's options.

`infer_label_schema` decides between binary and multi-class for `check`, `train`, `test` and
`score`. `score` imports this module at startup, so it must not import `data.discovery`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from fineseg.data.formats.base import IGNORE_CLASS_NAME, ClassList, ShapeAnnotation, is_background
from fineseg.data.label_schema import (
    LabelSchema,
    format_out_of_range_error,
    format_values,
    is_binary,
    is_foreground_class,
    parse_classes,
)
from fineseg.data.pairing import DataOptions, Sample, build_ambiguity_error, format_cli_options
from fineseg.errors import UserError
from fineseg.io.binary_mask import read_binary_mask, read_merged_mask
from fineseg.io.decoding import HIGH_BIT_DEPTH_MODES, to_array
from fineseg.io.mask import (
    CLASS_INDEX_INTENSITY_LIMIT,
    IGNORE_INDEX,
    MAX_MASK_COLORS,
    MIN_VISIBLE_INTENSITY,
    Color,
    MaskSource,
    find_unique_values,
    get_palette_colors,
    has_soft_edges,
    index_colors,
    is_grayscale,
    is_inverted,
    load_mask,
    read_label_map,
    to_display_image,
)
from fineseg.utils.concurrency import get_cpu_count, map_in_threads
from fineseg.utils.progress import track_progress
from fineseg.visualization.palette import get_default_palette

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
MERGE_SUGGESTION = {"--classes foreground": "as one foreground"}

InferredSchema = tuple[LabelSchema, list[str]]  # with a message for each mask that violates it


@dataclass
class MaskStats:
    """The pixel values of one mask file, from which the label schema is inferred."""

    path: Path = field(compare=False)
    ids: set[int] = field(default_factory=set)  # empty if the mask is not a label map
    palette: dict[int, Color] = field(default_factory=dict)  # by id, for a palette image
    colors: set[Color] = field(default_factory=set)  # displayed colors, if they are discrete
    corner_color: Color | None = None  # of the top-left pixel, which is usually background
    is_color_coded: bool = False  # it stores colors or high-bit-depth intensities instead of ids
    is_inverted: bool = False  # it displays 0 as white
    has_soft_edges: bool = False
    has_too_many_instances: bool = False  # more distinct values than class ids or colors allow


def infer_label_schema(
    masks: Sequence[MaskStats | ShapeAnnotation],
    root: Path,
    options: DataOptions = DataOptions(),  # noqa: B008 (frozen)
    class_list: ClassList = ClassList(),  # noqa: B008 (immutable)
) -> InferredSchema:
    """Decide whether `masks` are binary or multi-class, and how their values map to classes.

    Args:
        masks: The `MaskStats` of each mask file, or the shapes of each image.
        root: The directory that error messages name.
        options: The user's `classes` and `ignore`.
        class_list: The classes that the annotation tool declared.

    Returns:
        The schema, and a message for each mask that violates it.

    Raises:
        UserError: The masks are ambiguous. The message lists the options for each interpretation.
    """
    if files := [mask for mask in masks if isinstance(mask, MaskStats)]:
        return _infer_from_files(files, root, options, class_list)
    shapes = [mask for mask in masks if isinstance(mask, ShapeAnnotation)]
    return _infer_from_shapes(shapes, root, options, class_list)


def fit_binary_schema(
    schema: LabelSchema,
    samples: Sequence[Sample],
    root: Path,
    options: DataOptions,
    class_list: ClassList,
) -> LabelSchema:
    """Return a binary model's `schema` for a new dataset, whose masks must be binary or merged."""
    paths = [sample.mask for sample in samples if isinstance(sample.mask, Path)]
    if not (schema.is_binary and paths) or schema.merges_classes or schema.is_color_coded:
        return schema
    schema.apply_options(options)  # report contradictory options before decoding any mask
    inferred, _ = infer_label_schema(collect_mask_stats(paths), root, options, class_list)
    if not inferred.is_binary:
        raise build_ambiguity_error(
            f"The masks in {root} are multi-class, but the model is binary.",
            {format_cli_options({"classes": schema.classes[1]}): "to merge them"},
        )
    return replace(schema, ignored_ids=inferred.ignored_ids)


def infer_index_schema(
    masks: list[MaskStats],
    names: list[str],
    colors: list[Color] | None,
    ignored: set[int],
    root: Path,
    class_list_file: Path | None,
) -> InferredSchema:
    """Return the multi-class schema of `masks` that store class indices.

    With a `class_list_file`, the id after the last class is out of range instead of ignored.
    """
    problems = [
        f"{mask.path} has soft edges, which a label map cannot have. Save it without antialiasing."
        for mask in masks
        if mask.has_soft_edges
    ]
    all_ids = collect_ids(masks)
    ids = all_ids - ignored - {IGNORE_INDEX}
    num_classes = len(names) or max(ids, default=0) + 1
    notes = [f"The masks have {num_classes} classes."]
    if (len(ids) == 1 or (all_ids and not ids)) and not any(mask.is_color_coded for mask in masks):
        problems.append(
            f"The masks in {root} contain only {format_values(all_ids)}, and "
            f"{format_values(ignored | {IGNORE_INDEX})} means unlabeled. "
            "For binary segmentation, omit --classes and --ignore."
        )
    elif num_classes in ids and not class_list_file and (0 not in all_ids or 0 in ignored):
        problems.append(
            f"The masks in {root} seem to use ids 1 to {num_classes}, but --classes starts at "
            f"id 0. Add a name for 0: --classes unlabeled,{names[0]},… --ignore 0."
        )
        ids.remove(num_classes)
    elif num_classes in ids and not class_list_file:
        ignored = ignored | {num_classes}
        notes.append(
            f"Id {num_classes}, one past the last class, is treated as unlabeled, "
            f"and id 0 as {names[0]}."
        )
    if out_of_range := {value for value in ids - ignored if value >= num_classes}:
        problems += [
            format_out_of_range_error(mask.path, mask.ids & out_of_range, num_classes)
            for mask in masks
            if mask.ids & out_of_range
        ]
    if not names and num_classes > 2:
        notes.append("Name them with --classes, or pass one name to merge them.")
    if present_ignored := all_ids & (ignored | {IGNORE_INDEX}):
        notes.append(f"Ignored: {format_values(present_ignored)}.")
    if ids and (missing_ids := set(range(num_classes)) - ids - ignored):
        notes.append(f"No mask contains {format_values(missing_ids)}.")

    file_palette = _merge_file_palettes(masks, problems)
    if colors is None:
        colors = [
            file_palette.get(index, default_color)
            for index, default_color in enumerate(get_default_palette(num_classes))
        ]
        colors = colors if len(set(colors)) == num_classes else get_default_palette(num_classes)
    else:
        problems += _find_palette_conflicts(masks, ids, names, colors)
    classes = tuple(names or map(str, range(num_classes)))
    ignored_ids, summary = _get_extra_ignored_ids(ignored), " ".join(notes)
    return LabelSchema(False, classes, tuple(colors), ignored_ids, summary=summary), problems


def collect_mask_stats(masks: list[Path]) -> list[MaskStats]:
    stats = map_in_threads(lambda path: compute_mask_stats(path, path), masks, get_cpu_count())
    return list(track_progress(stats, "Reading labels", len(masks), "mask"))


def collect_ids(masks: Iterable[MaskStats]) -> set[int]:
    return set().union(*(mask.ids for mask in masks))


def collect_colors(masks: Iterable[MaskStats]) -> set[Color]:
    return set().union(*(mask.colors for mask in masks))


def compute_mask_stats(mask: MaskSource, path: Path, labels: np.ndarray | None = None) -> MaskStats:
    """Return the statistics of `mask`. They are empty if it is unreadable, which is reported later.

    Pass `labels`, the result of `read_label_map(mask)`, to avoid a second copy of the pixels.
    """
    stats = MaskStats(path)
    with suppress(UserError):
        image = load_mask(mask)
        stats.is_inverted = is_inverted(image)
        try:
            _record_ids(stats, image, read_label_map(image) if labels is None else labels)
        except UserError:
            _record_colors(stats, image)
    return stats


def are_class_indices(ids: set[int]) -> bool:
    """Return True if `ids` look like class indices (dense, from about 0), not intensities."""
    ids = ids - {IGNORE_INDEX}
    return max(ids, default=0) < max(CLASS_INDEX_INTENSITY_LIMIT, 2 * len(ids))


def has_single_foreground_value(masks: list[MaskStats]) -> bool:
    """Return True if all `masks` share at most one foreground value. 1 is equivalent to 255."""
    foreground_colors = set()
    for mask in masks:
        mask_colors = mask.colors - {BLACK} if mask.is_color_coded else _get_foreground_colors(mask)
        if len(mask_colors) > 1 or len(mask.ids - {0}) > 1:
            return False
        foreground_colors |= {WHITE if color == (1, 1, 1) else color for color in mask_colors}
    return len(foreground_colors) <= 1 and len(collect_ids(masks) - {0, 1, IGNORE_INDEX}) <= 1


def build_ambiguous_colors_error(
    masks: list[MaskStats], root: Path, names: Sequence[str]
) -> UserError:
    """Return an error that suggests options for each interpretation of the colors in `masks`.

    The suggestions use `names` if there is one for each color.
    """
    colors, has_inverted_mask = collect_colors(masks), any(mask.is_inverted for mask in masks)
    corner_counts = Counter(mask.corner_color for mask in masks)
    ordered = sorted(colors, key=lambda color: (-corner_counts[color], color != BLACK, color))
    ordered[1:] = sorted(ordered[1:])
    suggestions = {}
    if len(ordered) == 2:
        binary_names = names if len(names) == 2 else ["background", *(names[:1] or ["foreground"])]
        for color_order in (ordered, ordered[::-1]):
            suggestions[_format_classes_option(binary_names, color_order)] = (
                f"as {_format_color(color_order[1])} on {_format_color(color_order[0])}"
            )
    elif len(ordered) <= MAX_MASK_COLORS:
        default_names = ["background", *(f"class{number}" for number in range(1, len(ordered)))]
        option = _format_classes_option(
            names if len(names) == len(ordered) else default_names, ordered
        )
        suggestions[option] = f"as {len(ordered)} classes, with names of your choice"
    if BLACK in colors and not has_inverted_mask and len(ordered) > 2:
        suggestions |= MERGE_SUGGESTION
    ids = collect_ids(masks)
    if IGNORE_INDEX in ids and are_class_indices(ids) and ids - {0, IGNORE_INDEX}:
        suggestions[f"--ignore {IGNORE_INDEX}"] = f"as ids, with {IGNORE_INDEX} unlabeled"
    color_list = ", ".join(map(_format_color, ordered[:6])) + (", …" if len(ordered) > 6 else "")
    message = f"The masks in {root} contain {color_list}"
    message += ", but store white as 0." if has_inverted_mask else ", whose classes are unknown."
    if not suggestions or len(ordered) < 2:
        return UserError(f"{message} Save them as grayscale PNGs of class ids, with background 0.")
    return build_ambiguity_error(message, suggestions)


def get_inverted_mask_warnings(area: float, border: float, classes: Sequence[str]) -> list[str]:
    """Warn if the foreground's `area` and `border` fractions suggest inverted masks.

    This is not an error, because a mostly white mask can be intended.
    """
    if area <= 0.5 or border <= 0.75:
        return []
    return [
        f"Warning: the foreground fills {area:.0%} of the images and {border:.0%} of their "
        "borders. For black objects on white, add "
        f"{_format_classes_option(classes, [WHITE, BLACK])}"
    ]


def _record_ids(stats: MaskStats, image: Image.Image, labels: np.ndarray) -> None:
    ids = find_unique_values(labels)
    colors = {index: (index, index, index) for index in ids}
    if image.mode == "1":
        colors = {index: (255 * index,) * 3 for index in ids}
    elif image.mode == "P" and np.array_equal(labels, to_array(image)):
        palette = get_palette_colors(image)
        stats.palette = colors = {index: tuple(palette[index].tolist()) for index in ids}
    if len(ids) > 2 and is_grayscale(np.array([*colors.values()])):
        stats.has_soft_edges = has_soft_edges(
            to_array(image.convert("L")) if stats.palette else labels
        )
    if stats.has_soft_edges:
        stats.palette = {}
    else:
        stats.ids, stats.colors = set(ids), set(colors.values())
        stats.corner_color = colors[labels[0, 0]]


def _record_colors(stats: MaskStats, image: Image.Image) -> None:
    indexed = None if image.format == "JPEG" else index_colors(image)
    if indexed and len(indexed[1]) <= MAX_MASK_COLORS:
        indices, colors = indexed
        color_array = np.array([*colors.values()])
        # High-bit-depth values are compared after conversion to 8 bits, unless too dark or close.
        is_high_bit_depth = (
            image.mode in HIGH_BIT_DEPTH_MODES and color_array.max() >= MIN_VISIBLE_INTENSITY
        )
        is_color_coded = not is_grayscale(color_array) or (
            is_high_bit_depth and np.unique(np.asarray(image)).size == len(colors)
        )
        if stats.is_inverted or (
            is_color_coded
            and not has_soft_edges(to_array(to_display_image(image).convert("L")), True)
        ):
            stats.is_color_coded, stats.colors = is_color_coded, set(colors.values())
            stats.corner_color = colors[indices[0, 0]]
            return
    try:
        read_binary_mask(image)
    except UserError:
        stats.has_too_many_instances = not read_merged_mask(image).all()


def _get_foreground_colors(mask: MaskStats) -> set[Color]:
    """Return the non-background colors. A black-and-white palette may be in either order."""
    if not mask.palette:
        return {(value, value, value) for value in mask.ids - {0}}
    if mask.colors <= {BLACK, WHITE}:
        return {WHITE} if len(mask.ids) > 1 else set()
    return {mask.palette[index] for index in mask.ids - {0}}


def _format_classes_option(names: Sequence[str], colors: Sequence[Color]) -> str:
    named = zip(names, colors, strict=True)
    return format_cli_options(
        {"classes": ",".join(f"{name}={_format_color(color)}" for name, color in named)}
    )


def _format_color(color: Color) -> str:
    return {BLACK: "black", WHITE: "white"}.get(color, f"#{bytes(color).hex()}")


def _merge_file_palettes(masks: list[MaskStats], problems: list[str]) -> dict[int, Color]:
    """Return the palette shared by `masks`, and append conflicts to `problems`.

    Conflicts occur when each file was quantized to a palette separately.
    """
    first_mask_by_id: dict[int, MaskStats] = {}
    for mask in masks:
        for index, color in mask.palette.items():
            other = first_mask_by_id.setdefault(index, mask)
            if other.palette[index] != color:
                problems.append(
                    f"{mask.path} maps id {index} to {color}, but {other.path.name} to "
                    f"{other.palette[index]}, so their ids may be different classes. "
                    "Save all masks with one palette, or specify the colors with --classes."
                )
                break
    colors = {index: mask.palette[index] for index, mask in first_mask_by_id.items()}
    return {} if not colors or is_grayscale(np.array([*colors.values()])) else colors


def _find_palette_conflicts(
    masks: list[MaskStats], ids: set[int], names: list[str], colors: list[Color]
) -> list[str]:
    """Report palette entries that contradict `colors`.

    A palette image with a color that is not in `colors` can only be read by index.
    """
    path_by_entry = {item: mask.path for mask in reversed(masks) for item in mask.palette.items()}
    return [
        f"{path} stores {color} as id {index}, but --classes assigns that color to "
        f"{names[expected_index]}, which is id {expected_index}. List the classes in the order "
        "of the file's palette, or specify every color in the masks."
        for (index, color), path in sorted(path_by_entry.items())
        if index in ids and color in colors and (expected_index := colors.index(color)) != index
    ]


def _infer_from_files(
    masks: list[MaskStats], root: Path, options: DataOptions, class_list: ClassList
) -> InferredSchema:
    (names, colors), ignore = _parse_label_options(options), set(options.ignore)
    if len(names) == 1:
        background = class_list.colors[class_list.background] if class_list.colors else BLACK
        return _build_merged_schema(masks, root, names, background)
    names, colors = _merge_declared_classes(names, colors, class_list)
    if colors and _are_color_coded(masks, colors, ignore):
        return _build_color_schema(names, colors, ignore), []
    if any(mask.is_inverted for mask in masks):
        raise build_ambiguous_colors_error(masks, root, names)
    if not names and any(mask.has_too_many_instances for mask in masks):
        raise build_ambiguity_error(
            f"The masks in {root} mark too many objects to be classes.", MERGE_SUGGESTION
        )
    if is_binary(len(names), bool(ignore)) and has_single_foreground_value(masks):
        schema, problems = _build_binary_schema(masks, root, names)
        return replace(schema, palette=tuple(colors or schema.palette)), problems
    ids = collect_ids(masks) - ignore
    has_unnamed_intensities = not are_class_indices(ids) and max(ids - {IGNORE_INDEX}) > len(names)
    has_one_value_per_mask = not (names or ignore) and all(
        len(mask.ids - {0}) <= 1 for mask in masks
    )
    if not colors and (
        any(mask.is_color_coded for mask in masks)
        or (has_unnamed_intensities and len(names) in (0, len(collect_colors(masks))))
        or (has_one_value_per_mask and (IGNORE_INDEX in ids or len(ids - {0}) == 1))
    ):
        raise build_ambiguous_colors_error(masks, root, names)
    return infer_index_schema(masks, names, colors, ignore, root, class_list.file)


def _infer_from_shapes(
    masks: list[ShapeAnnotation], root: Path, options: DataOptions, class_list: ClassList
) -> InferredSchema:
    """Infer the schema of shapes, which carry class names. Pixels outside all shapes get id 0."""
    (names, colors), ignore = _parse_label_options(options), set(options.ignore)
    used_names = {name for mask in masks for name in mask.names}
    declared = [name for name in class_list.names if is_foreground_class(name)]
    empty_message = f"No image in {root} has a foreground shape. Annotate at least one."
    problems = [] if any(map(is_foreground_class, used_names)) else [empty_message]
    if len(names) == 1:
        return replace(_build_binary_schema([], root, names)[0], merges_classes=True), problems
    default_names = ["background", *map(str, declared or ["foreground"])]
    if names and (
        names[0] in declared or (len(names) == len(declared) and not is_background(names[0]))
    ):
        names, colors = ["background", *names], colors and [BLACK, *colors]
    match_by_index = len(declared) == 1 or all(isinstance(name, int) for name in declared)
    if names and not (
        set(declared) <= set(names) or (match_by_index and len(names) == len(default_names))
    ):
        option = format_cli_options({"classes": ",".join(default_names)})
        raise build_ambiguity_error(
            f"--classes {','.join(options.classes)} does not match the classes in {root}.",
            {option: "in an order of your choice", **MERGE_SUGGESTION},
        )
    if len(names := names or default_names) > IGNORE_INDEX:
        raise build_ambiguity_error(
            f"{root} has {len(declared)} classes, but the maximum id is 254.", MERGE_SUGGESTION
        )
    if is_binary(
        len(names), bool(ignore) or (IGNORE_CLASS_NAME in used_names and declared == names[1:])
    ):
        return _build_binary_schema([], root, names)[0], problems
    summary = f"The shapes have {len(names) - 1} classes, plus the background."
    palette = tuple(colors or get_default_palette(len(names)))
    return LabelSchema(
        False, tuple(names), palette, _get_extra_ignored_ids(ignore), summary=summary
    ), problems


def _parse_label_options(options: DataOptions) -> tuple[list[str], list[Color] | None]:
    names, colors = parse_classes(options.classes)
    if not all(0 <= value <= IGNORE_INDEX for value in options.ignore):
        raise UserError(
            f"Cannot ignore {format_values(options.ignore)}. Pass ids from 0 to {IGNORE_INDEX}."
        )
    if len(names) == 1 and options.ignore:
        raise UserError(
            "Binary segmentation has no ignored ids. Name two classes, or omit --ignore."
        )
    return names, colors


def _merge_declared_classes(
    names: list[str], colors: list[Color] | None, class_list: ClassList
) -> tuple[list[str], list[Color] | None]:
    """Combine --classes with `class_list`. Declared classes may be renamed, but not reordered."""
    declared = list(map(str, class_list.names))
    if colors or not declared:
        return names, colors
    is_reordered = any(
        name in declared and declared.index(name) != index for index, name in enumerate(names)
    )
    if is_reordered or (names and class_list.colors and len(names) != len(declared)):
        raise UserError(
            f"--classes {','.join(names)} does not match {class_list.file}, which has "
            f"{','.join(declared)}. Omit --classes, or keep that order."
        )
    return names or declared, list(class_list.colors) or None


def _are_color_coded(masks: list[MaskStats], colors: list[Color], ignore: set[int]) -> bool:
    """Return True if `masks` store `colors`, and False if they store ids to display in them."""
    return not any(
        mask.ids
        and not mask.colors <= set(colors)
        and max(mask.ids - ignore - {IGNORE_INDEX}, default=0) <= len(colors)
        for mask in masks
    )


def _build_color_schema(names: list[str], colors: list[Color], ignore: set[int]) -> LabelSchema:
    binary = is_binary(len(names), bool(ignore))
    summary = "The masks are binary." if binary else f"The masks have {len(names)} classes."
    return LabelSchema(
        binary, tuple(names), tuple(colors), _get_extra_ignored_ids(ignore), True, summary=summary
    )


def _build_merged_schema(
    masks: list[MaskStats], root: Path, names: list[str], background: Color
) -> InferredSchema:
    colors = collect_colors(mask for mask in masks if not mask.palette)
    if any(mask.is_inverted for mask in masks) or (len(colors) > 1 and background not in colors):
        raise build_ambiguous_colors_error(masks, root, names)
    schema, problems = _build_binary_schema(masks, root, names)
    schema = replace(schema, palette=(background, WHITE), merges_classes=True)
    ids = collect_ids(masks)
    has_ignore_index_with_ids = any(
        IGNORE_INDEX in mask.ids and mask.ids - {0, IGNORE_INDEX} for mask in masks
    )
    if has_ignore_index_with_ids and are_class_indices(ids) and IGNORE_INDEX - 1 not in ids:
        summary = f"{schema.summary} The ignore index, {IGNORE_INDEX}, counts as background."
        schema = replace(schema, ignored_ids=(IGNORE_INDEX,), summary=summary)
    return schema, problems


def _build_binary_schema(masks: list[MaskStats], root: Path, names: list[str]) -> InferredSchema:
    classes = (*["background", "foreground"][: 2 - len(names)], *names)
    problems = []
    if all(mask.ids == {0} for mask in masks):
        problems.append(f"Every mask in {root} is empty. Mark the foreground white on black.")
    summary = "The masks are binary."
    return replace(LabelSchema.from_classes(), classes=classes, summary=summary), problems


def _get_extra_ignored_ids(ignore: set[int]) -> tuple[int, ...]:
    return tuple(sorted(ignore - {IGNORE_INDEX}))
