"""DIS5K and users' own directories, as mmseg datasets."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from fineseg.data.label_schema import LabelSchema
from fineseg.data.layout import find_splits
from fineseg.data.pairing import DataOptions
from fineseg.data.splits import SplitManifest, compute_image_digest, unpack_digests
from fineseg.datasets.transforms import ResultsDict
from fineseg.errors import UserError, format_bullets
from fineseg.io.listing import index_images_by_stem
from fineseg.utils.serialization import from_stored

BINARY_METAINFO: ResultsDict = {
    "classes": ("background", "foreground"),
    "palette": [[0, 0, 0], [255, 255, 255]],
}


@DATASETS.register_module()
class DIS5KDataset(BaseSegDataset):
    """The DIS5K dataset in `data_root/<subset>/{im,gt}`, with labels 0 and 1.

    Args:
        subsets: One or more subset directories, such as "DIS-TR" or "DIS-VD".
        pipeline: Any mmseg pipeline. Its loading transforms are replaced with fineseg's.
    """

    METAINFO = BINARY_METAINFO

    def __init__(
        self, subsets: str | Sequence[str] = "DIS-TR", pipeline: Sequence[Any] = (), **kwargs: Any
    ) -> None:
        self.subsets = [subsets] if isinstance(subsets, str) else list(subsets)
        super().__init__(pipeline=replace_loading_transforms(pipeline, "LoadMask"), **kwargs)
        self._metainfo["subsets"] = self.subsets

    def load_data_list(self) -> list[ResultsDict]:
        return [
            info
            for subset in self.subsets
            for info in self._list_subset(Path(self.data_root, subset))
        ]

    @staticmethod
    def _list_subset(directory: Path) -> list[ResultsDict]:
        if not (directory / "im").is_dir() or not (
            images := index_images_by_stem(directory / "im")
        ):
            raise UserError(
                f"{directory / 'im'} holds no images. Put DIS5K in {directory.parent}, set each "
                "loader's `dataset.data_root` with --cfg-options, or use --data DIR."
            )
        masks = index_images_by_stem(directory / "gt")
        if unmatched := [path for stem, path in images.items() if stem not in masks]:
            raise UserError(
                f"These images need a mask in {directory / 'gt'}:{format_bullets(unmatched)}"
            )
        return [_build_data_info(path, masks[stem]) for stem, path in images.items()]


@DATASETS.register_module()
class FolderDataset(BaseSegDataset):
    """A dataset in any layout and annotation format that `fineseg check` detects.

    Args:
        split: "train", "val" or "test", or several of them.
        classes, palette, ignored: The arguments of `LabelSchema.from_classes`. Without
            `classes`, the masks are binary.
        labelling: A serialized `LabelSchema`, which overrides those three.
        options: A serialized `DataOptions` with the image and annotation paths.
        only, without: Concatenated digests of the images to keep or to exclude. With either, or
            with several splits, `split` names directories and `manifest` is not used.
        value_range: The values that map to black and white in high-bit-depth images.
        pipeline: Any mmseg pipeline. Its loading transforms are replaced with fineseg's.
        manifest: A serialized `SplitManifest`, which selects the samples of `split`.
    """

    def __init__(
        self,
        split: str | Sequence[str],
        classes: Sequence[str] | None = None,
        palette: Sequence[Sequence[int]] | None = None,
        ignored: Sequence[int] = (),
        labelling: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        only: str | None = None,
        without: str | None = None,
        value_range: Sequence[float] | None = None,
        pipeline: Sequence[Any] = (),
        manifest: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        self.manifest = SplitManifest.from_json(manifest)
        self.splits = [split] if isinstance(split, str) else list(split)
        self.options = from_stored(DataOptions, options or {})
        self.only, self.without = only, without
        self.label_schema = (
            LabelSchema.from_json(labelling)
            if labelling
            else LabelSchema.from_classes(classes, palette, ignored)
        )
        self.value_range = value_range
        self.METAINFO = metainfo = {
            "classes": self.label_schema.classes,
            "palette": [list(color) for color in self.label_schema.palette],
        }
        label_loader = "LoadMask" if self.label_schema.is_binary else "LoadLabels"
        super().__init__(
            metainfo=metainfo, pipeline=replace_loading_transforms(pipeline, label_loader), **kwargs
        )

    def load_data_list(self) -> list[ResultsDict]:
        layout = find_splits(self.data_root, self.options)
        if layout.problems and "test" not in self.splits:
            raise UserError(
                f"{layout.root} is not a valid dataset:{format_bullets(layout.problems)}"
            )
        samples = [sample for split in self.splits for sample in layout.get_samples(split)]
        if self.only is not None or self.without is not None:
            digests = unpack_digests(self.only or self.without or "")
            samples = [
                sample
                for sample in samples
                if (compute_image_digest(sample.image_path) in digests) == (not self.without)
            ]
        elif len(self.splits) == 1:
            samples = self.manifest.get_samples(layout, self.splits[0])
        if not samples:
            raise UserError(
                f"{layout.root} has none of this config's images. For other data, use --data DIR."
            )
        return [
            _build_data_info(sample.image_path, sample.mask, mask=sample.mask, name=name)
            for name, sample in layout.index_by_name(samples).items()
        ]

    def get_data_info(self, index: int) -> ResultsDict:
        # Added here, because the serialized data list would hold one copy per sample.
        shared = {"labelling": self.label_schema, "value_range": self.value_range}
        return {**super().get_data_info(index), **shared}


def replace_loading_transforms(steps: Any, label_loader: str = "LoadLabels") -> Any:
    """Return `steps` with `LoadPhoto` and `label_loader` instead of mmseg's loading transforms.

    mmseg's `LoadAnnotations` would treat a foreground value of 255 as `ignore_index`.
    """
    if isinstance(steps, list | tuple):
        return [replace_loading_transforms(step, label_loader) for step in steps]
    if not isinstance(steps, dict):
        return steps
    if "transforms" in steps:
        transforms = replace_loading_transforms(steps["transforms"], label_loader)
        return {**steps, "transforms": transforms}
    replacements = {"LoadAnnotations": label_loader, "LoadImageFromFile": "LoadPhoto"}
    return {"type": replacements[steps["type"]]} if steps["type"] in replacements else steps


def _build_data_info(image_path: Path, mask_path: os.PathLike[str], **extra: Any) -> ResultsDict:
    paths = {"img_path": str(image_path), "seg_map_path": os.fspath(mask_path)}
    return {**paths, **extra, "seg_fields": []}
