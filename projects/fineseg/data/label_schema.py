"""`LabelSchema`, which maps a dataset's mask values to classes and reads masks accordingly."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fineseg.data.formats.base import (
    IGNORE_CLASS_NAME,
    ClassList,
    ClassName,
    ShapeAnnotation,
    is_background,
)
from fineseg.data.pairing import DataOptions, Sample, build_ambiguity_error, format_cli_options
from fineseg.errors import UserError, build_conflict_error
from fineseg.io.binary_mask import read_binary_mask, read_merged_mask, read_two_color_mask
from fineseg.io.mask import IGNORE_INDEX, Color, MaskSource, read_label_map
from fineseg.ops.masks import FOREGROUND_THRESHOLD_UINT8
from fineseg.utils.serialization import from_stored, stored_field, to_stored
from fineseg.visualization.palette import get_default_palette, parse_color


@dataclass(frozen=True)
class LabelSchema:
    """How mask values map to classes. Checkpoints store it, so it must not contain paths."""

    # A binary schema has two classes, and its masks may have soft edges.
    is_binary: bool = stored_field("foreground")
    classes: tuple[str, ...] = stored_field("classes")
    palette: tuple[Color, ...] = stored_field("palette")
    # Ids in the files, besides 255, that mean unlabeled.
    ignored_ids: tuple[int, ...] = stored_field("ignored", default=())
    # Masks of every image mode are decoded by `palette` color instead of by id.
    is_color_coded: bool = stored_field("in_colours", default=False)
    # Every non-background id, color or class name is the foreground.
    merges_classes: bool = stored_field("merged", default=False)
    summary: str = field(default="", compare=False)

    @classmethod
    def from_classes(
        cls,
        classes: Sequence[str] | None = None,
        palette: Sequence[Sequence[int]] | None = None,
        ignored_ids: Sequence[int] = (),
    ) -> LabelSchema:
        """Return a multi-class schema, or the default binary schema if `classes` is empty."""
        if not classes:
            return cls(True, ("background", "foreground"), ((0, 0, 0), (255, 255, 255)))
        colors = tuple((r, g, b) for r, g, b in palette or get_default_palette(len(classes)))
        return cls(False, tuple(classes), colors, tuple(ignored_ids))

    def to_json(self) -> dict[str, Any]:
        return to_stored(self)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> LabelSchema:
        def to_tuples(value: Any) -> Any:
            return tuple(map(to_tuples, value)) if isinstance(value, list | tuple) else value

        return from_stored(cls, {key: to_tuples(value) for key, value in document.items()})

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def read(self, mask: MaskSource | ShapeAnnotation) -> np.ndarray:
        """Return the uint8 label map of `mask`, with `IGNORE_INDEX` at unlabeled pixels."""
        if self.is_binary:
            return (self.read_soft_mask(mask) > FOREGROUND_THRESHOLD_UINT8).view(np.uint8)
        if isinstance(mask, ShapeAnnotation):
            ids = {name: self._get_class_id(name, mask) for name in set(mask.names)}
            labels = mask.rasterize([ids[name] for name in mask.names])
        else:
            labels = read_label_map(mask, self.palette, self.is_color_coded)
        for ignored in self.ignored_ids:
            labels[labels == ignored] = IGNORE_INDEX
        return labels

    def read_soft_mask(self, mask: MaskSource | ShapeAnnotation) -> np.ndarray:
        """Return the foreground of `mask` as uint8 from 0 to 255, preserving soft edges."""
        if isinstance(mask, ShapeAnnotation):
            return mask.rasterize([255 * is_foreground_class(name) for name in mask.names])
        if self.is_color_coded:
            return read_two_color_mask(mask, self.palette)
        if self.merges_classes:
            return read_merged_mask(
                mask, self.palette[0], has_ignore_index=IGNORE_INDEX in self.ignored_ids
            )
        return read_binary_mask(mask)

    def _get_class_id(self, name: ClassName, mask: ShapeAnnotation) -> int:
        if isinstance(name, int) and name + 1 < self.num_classes:
            return name + 1
        if name in self.classes:
            return self.classes.index(name)
        if not is_foreground_class(name):
            return IGNORE_INDEX if name == IGNORE_CLASS_NAME else 0
        raise UserError(
            f"{mask} has the class {name}, which is not one of {', '.join(self.classes)}. "
            "Rename it to one of them, or train a new model."
        )

    def apply_options(self, options: DataOptions) -> LabelSchema:
        """Return this stored schema updated by `options`, which must not contradict it."""
        names, colors = parse_classes(options.classes)
        may_omit_background = self.is_binary or is_background(self.classes[0])
        expected_names = self.classes[-max(len(names), self.num_classes - may_omit_background) :]
        if names and tuple(names) != expected_names:
            raise build_conflict_error("--classes", ",".join(names), ",".join(self.classes))
        if colors and (self.is_binary or self.is_color_coded) and tuple(colors) != self.palette:
            named = zip(self.classes, self.palette, strict=True)
            recorded = ",".join(f"{name}=#{bytes(color).hex()}" for name, color in named)
            raise build_conflict_error("--classes", ",".join(options.classes), recorded)
        allowed_ids = self.ignored_ids if self.is_binary else (*self.ignored_ids, IGNORE_INDEX)
        if set(options.ignore) - set(allowed_ids):
            raise build_conflict_error(
                "--ignore", format_values(options.ignore), format_values(self.ignored_ids) or "none"
            )
        if colors and tuple(colors) != self.palette[-len(colors) :]:
            return replace(self, palette=tuple(colors), is_color_coded=True)
        return replace(self, merges_classes=True) if len(names) == 1 else self


def is_binary(class_count: int, has_ignored: bool = False) -> bool:
    """Return True if `class_count` classes, including the background, form a binary task."""
    return class_count <= 2 and not has_ignored


def is_foreground_class(name: ClassName) -> bool:
    return name != IGNORE_CLASS_NAME and not is_background(name)


def parse_classes(classes: Sequence[str]) -> tuple[list[str], list[Color] | None]:
    entries = [entry.partition("=") for entry in classes]
    names = [name.strip() for name, _, _ in entries]
    if "" in names or len(set(names)) < len(names) or len(names) > IGNORE_INDEX:
        raise UserError(
            f"--classes {','.join(classes)} has an empty or repeated name, or more than "
            f"{IGNORE_INDEX} names. List a unique name for each class, in id order."
        )
    if not any(equals for _, equals, _ in entries):
        return names, None
    colors = [color for _, _, text in entries if (color := parse_color(text))]
    if len(set(colors)) < max(2, len(names)):
        raise UserError(
            f"--classes {','.join(classes)} lacks a color, or repeats one. "
            "Each class, including the background, needs a unique color, as in "
            "ground=black,road=#804080."
        )
    return names, colors


def format_out_of_range_error(mask: object, ids: Collection[int], num_classes: int) -> str:
    return (
        f"{mask} contains {format_values(ids)}, out of range for {num_classes} classes. "
        "Fix the mask or, for a new run, name more --classes or pass the id to --ignore."
    )


def format_values(values: Collection[int]) -> str:
    return ", ".join(map(str, sorted(values)[:12])) + (", …" if len(values) > 12 else "")


def align_label_schema(
    schema: LabelSchema, class_list: ClassList, samples: Sequence[Sample]
) -> LabelSchema:
    """Adapt a model's `schema` to a dataset.

    Shapes and color-coded classes are matched by name. Class indices must be in the same order.
    """
    shape_names = {
        name for _, mask in samples if isinstance(mask, ShapeAnnotation) for name in mask.names
    }
    if schema.is_binary and not schema.merges_classes:
        names = (
            set(class_list.names) - {class_list.names[class_list.background]}
            if class_list.file
            else shape_names
        )
        foreground_names = [str(name) for name in names if is_foreground_class(name)]
        if len(foreground_names) > 1:
            raise build_ambiguity_error(
                f"The labels have the classes {', '.join(sorted(foreground_names))}, "
                "but the model is binary.",
                {format_cli_options({"classes": schema.classes[1]}): "to merge them"},
            )
    if not class_list.file:
        return schema
    if schema.merges_classes:
        background = (
            class_list.colors[class_list.background] if class_list.colors else schema.palette[0]
        )
        return replace(schema, palette=(background, schema.palette[1]))
    model_classes, dataset_classes = schema.classes, class_list.names
    if class_list.colors and (
        set(model_classes) == set(dataset_classes)
        or (schema.is_binary and len(dataset_classes) == 2)
    ):
        ordered_classes = model_classes if schema.is_binary else dataset_classes
        colors = dict(zip(ordered_classes, class_list.colors, strict=True))
        palette = tuple(colors[name] for name in model_classes)
        if palette == schema.palette:
            return schema
        return replace(schema, palette=palette, is_color_coded=True)
    if any(
        name in model_classes and model_classes.index(name) != index
        for index, name in enumerate(dataset_classes)
    ):
        raise UserError(
            f"{class_list.file} lists the classes {','.join(map(str, dataset_classes))}, but the "
            f"model has {','.join(model_classes)}. Export the labels in the model's class order."
        )
    return schema
