"""A run's options, dataset and split, which its work directory stores, and its test samples."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fineseg.checkpoint import migrations
from fineseg.checkpoint.metadata import ModelMetadata, Preprocessing
from fineseg.checkpoint.work_dir import RUN_MANIFEST_FILE
from fineseg.data.label_inference import fit_binary_schema
from fineseg.data.label_schema import LabelSchema
from fineseg.data.layout import DatasetSplits, find_splits
from fineseg.data.pairing import DataOptions, Sample
from fineseg.data.scan import DatasetScan, scan_dataset, scan_samples
from fineseg.data.splits import SplitManifest
from fineseg.engine.pipelines import get_train_size, uses_native_resolution
from fineseg.errors import UserError, build_conflict_error
from fineseg.io.files import StrPath
from fineseg.utils.concurrency import get_launcher_world_size
from fineseg.utils.devices import is_gpu, resolve_device
from fineseg.utils.serialization import from_stored, stored_field, to_stored

if TYPE_CHECKING:
    from mmengine import Config


DEFAULT_EPOCHS = 60
STEP_LIMITS = (500, 40_000)
MAX_SCALE = (2048, 1024)
# Training memory of the largest models, with a margin for fragmentation.
BYTES_PER_PIXEL = {"fp32": 6400, "mixed": 3400}
GPU_RESERVED_BYTES = 2.5 * 2**30  # weights, optimizer state, CUDA context and cuDNN workspace
CPU_MEMORY_BYTES = 13 * 2**30
MAX_CPU_BATCH_SIZE = 4  # a larger batch does not increase throughput

FORMAT_VERSION = 1
_PATH_OPTION_KEYS = ("photos", "masks", "val_photos", "val_masks")


@dataclass(frozen=True)
class TrainingOptions:
    """Training length and sizes. None is inferred with `--data`, and otherwise keeps the config."""

    steps: int | None = stored_field("steps", default=None)
    batch_size: int | None = stored_field("batch", default=None)  # per device
    size: int | None = stored_field("size", default=None)  # the side of a training input
    native_resolution: bool = stored_field("own_scale", default=False)
    # The resize target, as in mmseg's `Resize`.
    scale: tuple[int, int] | None = stored_field("scale", default=None)

    def __post_init__(self) -> None:
        for name, value in (("steps", self.steps), ("batch", self.batch_size), ("size", self.size)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise UserError(f"{name} must be a positive integer, not {value!r}.")

    def __str__(self) -> str:
        inputs = "native-resolution crops" if self.native_resolution else "inputs"
        return f"{self.steps} steps, each on {self.batch_size} {inputs} of {self.size}×{self.size}"


@dataclass(frozen=True)
class TrainArguments:
    """The requested arguments. Unset ones are inferred, or read from the manifest on resume."""

    data: str | None = None  # the dataset root, or None for the config's dataset
    options: DataOptions = field(default_factory=DataOptions)
    training_options: TrainingOptions = field(default_factory=TrainingOptions)
    overrides: Sequence[str] = ()  # as KEY=VALUE
    initial_weights: str | None = None  # weights to fine-tune
    resume: bool = False


def infer_training_options(
    cfg: Config, data: DatasetScan, requested: TrainingOptions
) -> TrainingOptions:
    """Fill in the unset fields of `requested` from the dataset and the device's memory."""
    long_side, short_side = data.median_size
    native_resolution = requested.native_resolution or uses_native_resolution(cfg.model)
    if native_resolution:
        preferred_size = min(512, max(256, short_side // 128 * 128))
    elif data.label_schema.is_binary:  # resized to a square of about the image's area
        preferred_size = max(256, int(np.ceil((long_side * short_side) ** 0.5 / 128)) * 128)
    else:
        preferred_size = max(64, short_side // 32 * 32)
    size = requested.size or min(preferred_size, get_train_size(cfg) or 512)
    capped_size = Preprocessing(MAX_SCALE, True, (), ()).get_input_size(long_side, short_side)
    scale = min((long_side, short_side), capped_size)
    if data.label_schema.is_binary:
        scale = size, size

    world_size = get_launcher_world_size(cfg.get("launcher", "none"))
    base_batch_size = (cfg.get("auto_scale_lr") or {}).get("base_batch_size", 8)
    preferred_batch_size = max(2, min(base_batch_size, len(data.train) // 2) // world_size)
    batch_size = requested.batch_size or max(
        1, min(preferred_batch_size, _estimate_max_batch_size(cfg, size))
    )
    sample_count = DEFAULT_EPOCHS * len(data.train)
    steps = int(np.clip(round(sample_count / (batch_size * world_size), -2), *STEP_LIMITS))
    return TrainingOptions(
        requested.steps or steps, batch_size, size, native_resolution, requested.scale or scale
    )


def _estimate_max_batch_size(cfg: Config, size: int) -> int:
    device = resolve_device(cfg.get("device"))
    if not is_gpu(device):
        bytes_per_sample = BYTES_PER_PIXEL["fp32"] * size**2
        return max(2, min(MAX_CPU_BATCH_SIZE, CPU_MEMORY_BYTES // bytes_per_sample))
    import torch

    available_bytes = torch.cuda.get_device_properties(device).total_memory - GPU_RESERVED_BYTES
    precision = "fp32" if cfg.get("amp") is False else "mixed"
    return int(available_bytes / BYTES_PER_PIXEL[precision] / size**2)


@dataclass(frozen=True)
class DatasetManifest:
    """The location, label schema, split and sample digests of a run's dataset."""

    root: str = stored_field("root")
    options: DataOptions = stored_field("options")
    label_schema: LabelSchema = stored_field("labelling")
    value_range: Sequence[float] | None = stored_field("value_range", default=None)
    # Includes images that have since been removed.
    manifest: SplitManifest = stored_field("sides", default_factory=SplitManifest)
    # Image path to (image digest, label checksum). None for a format 1 run.
    sample_digests: Mapping[str, tuple[str, int]] | None = stored_field("pairs", default=None)

    @classmethod
    def from_scan(cls, data: DatasetScan, previous_splits: SplitManifest) -> DatasetManifest:
        sample_digests = {
            _get_sample_key(sample, data.splits.root): (info.digest, info.labels_checksum)
            for sample, info in data.sample_infos.items()
        }
        root, manifest = str(data.splits.root), previous_splits | data.manifest
        return cls(
            root, data.options, data.label_schema, data.value_range, manifest, sample_digests
        )

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> DatasetManifest:
        return cls(
            document["root"],
            from_stored(DataOptions, document["options"]),
            LabelSchema.from_json(document["labelling"]),
            document["value_range"],
            SplitManifest.from_json(document["sides"]),
            document["pairs"],
        )

    def merge_options(self, requested: DataOptions, root: str) -> DataOptions:
        """Return `requested` merged over the stored options, without paths that no longer exist."""
        options = to_stored(self.options)
        for key in _PATH_OPTION_KEYS:
            if not (options[key] and Path(root, options[key]).exists()):
                options[key] = None
        return requested.merge_over(from_stored(DataOptions, options))

    def rescan(self, root: str, requested: DataOptions) -> tuple[DatasetScan, list[str]]:
        """Scan `root` again, and return the scan and messages about changed samples.

        Raises `UserError` if fewer than half of the stored samples are unchanged.
        """
        options = apply_recorded_range(self.merge_options(requested, root), self.value_range)
        data = scan_dataset(root, options, self.label_schema)
        if self.sample_digests is None:
            if Path(self.root).is_dir() and not self.has_root(root):
                raise build_conflict_error("--data", data.splits.root, self.root)
            return data.require_valid().assign_splits(SplitManifest.from_format_1(data.splits)), []
        stored = set(self.sample_digests.values())
        current = {(info.digest, info.labels_checksum) for info in data.sample_infos.values()}
        if 2 * len(stored & current) < len(stored):
            raise UserError(
                f"{data.splits.root} is a different dataset: it contains {len(stored & current)} "
                f"of the {len(stored)} samples that this run was trained with, unchanged. Pass the "
                f"run's dataset ({self.root}), or fine-tune with --from and another --work-dir."
            )
        added, removed = len(current - stored), len(stored - current)
        changes = f"{added} samples are new or changed, and {removed} were removed."
        previous_digests = self.get_digests(data.sample_infos, data.splits.root)
        data = data.require_valid().assign_splits(
            self.manifest.add_resaved_images(previous_digests)
        )
        return data, [changes] if stored != current else []

    def get_digests(self, samples: Iterable[Sample], root: Path) -> dict[Sample, str]:
        """Return the recorded digest of each sample whose path, relative to `root`, is recorded."""
        recorded = self.sample_digests or {}
        return {
            sample: entry[0]
            for sample in samples
            if (entry := recorded.get(_get_sample_key(sample, root)))
        }

    def has_root(self, root: StrPath) -> bool:
        return Path(root).is_dir() and Path(self.root).is_dir() and Path(root).samefile(self.root)


def apply_recorded_range(options: DataOptions, recorded: Sequence[float] | None) -> DataOptions:
    if (requested := options.value_range) and recorded and [*requested] != [*recorded]:
        raise build_conflict_error(
            "--range", *(f"{low:g} {high:g}" for low, high in (requested, recorded))
        )
    return replace(options, value_range=recorded or requested)


def _get_sample_key(sample: Sample, root: Path) -> str:
    return Path(os.path.relpath(sample.image_path, root)).as_posix()


@dataclass(frozen=True)
class RunManifest:
    """The content of `record.json`: everything that is needed to resume a run."""

    training_options: TrainingOptions = stored_field("budget")
    overrides: Sequence[str] = stored_field("settings", default=())  # --cfg-options
    initial_weights: str | None = stored_field("start", default=None)  # --from
    data: DatasetManifest | None = stored_field("data", default=None)  # None without --data

    def to_json(self) -> str:
        fields = to_stored(self)
        if data := self.data:
            fields["data"] |= {
                "options": data.options.get_specified(),
                "sides": data.manifest.to_json(),
            }
        return json.dumps({"format_version": FORMAT_VERSION, **fields}) + "\n"

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> RunManifest:
        training_options = from_stored(TrainingOptions, document["budget"])
        data = DatasetManifest.from_json(document["data"]) if document["data"] else None
        return cls(training_options, document["settings"], document["start"], data)

    @classmethod
    def read(cls, work_dir: Path) -> RunManifest | None:
        path = work_dir / RUN_MANIFEST_FILE
        if not path.is_file():
            return None
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, from a newer fineseg. Upgrade fineseg."
                )
            # JSON stores tuples as lists.
            if scale := fields["budget"].get("scale"):
                fields["budget"]["scale"] = (scale[0], scale[1])
            if data := fields["data"]:
                entries = data["pairs"].items()
                data["pairs"] = {name: (digest, checksum) for name, (digest, checksum) in entries}
            return cls.from_json(fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{path} is corrupt ({error!r}). Copy it again, or start a new run with --from."
            ) from error


def scan_training_data(
    root: str, options: DataOptions, resumed: DatasetManifest | None, initial_weights: str | None
) -> tuple[DatasetScan, DatasetManifest, list[str]]:
    """Scan and split a run's dataset. Return the scan, its manifest, and messages to log.

    Images keep the split that they had in the `resumed` run, or else for `initial_weights`.
    """
    if resumed:
        (data, notes), previous_splits = resumed.rescan(root, options), resumed.manifest
    else:
        data, notes = scan_dataset(root, options).require_valid(), []
        previous_splits = _read_split_manifest(initial_weights, data.splits)
        data = data.assign_splits(previous_splits)
        if not (data.train and data.val):  # `previous_splits` has every image in one split
            data = data.assign_splits()
            data = replace(data, manifest=SplitManifest(previous_splits.train) | data.manifest)
            notes = ["Data leakage: the initial weights have already seen these images."]
    if problems := data.find_split_problems():
        raise UserError(problems[0])
    return data, DatasetManifest.from_scan(data, previous_splits), [data.summary, *notes]


def _read_split_manifest(weights: str | None, layout: DatasetSplits) -> SplitManifest:
    if not weights:
        return SplitManifest()
    from fineseg.checkpoint.io import read_checkpoint

    metadata = ModelMetadata.from_meta(read_checkpoint(weights)["meta"], Path(weights))
    if not metadata or metadata.split_digests:
        return SplitManifest.from_json(metadata.split_digests if metadata else None)
    dataset_manifest = find_dataset_manifest(Path(weights), metadata, DataOptions())
    return _get_split_manifest(metadata, dataset_manifest, layout)


def _get_split_manifest(
    metadata: ModelMetadata, dataset_manifest: DatasetManifest | None, layout: DatasetSplits
) -> SplitManifest:
    """Return the weights' splits. For format 1, they are known only for the run's own dataset."""
    if not metadata.split_digests and dataset_manifest and dataset_manifest.has_root(layout.root):
        return SplitManifest.from_format_1(layout)
    return SplitManifest.from_json(metadata.split_digests)


@dataclass(frozen=True)
class SampleSelection:
    data: DatasetScan  # a scan of the selected samples only
    name: str
    summary: str


def find_dataset_manifest(
    weights: Path, metadata: ModelMetadata, options: DataOptions
) -> DatasetManifest | None:
    """Return the dataset manifest of the run that wrote `weights`, if it is in their directory."""
    if not metadata.split_digests:
        migrated = migrations.find_run_record(weights, options.classes)
        return DatasetManifest.from_json(migrated["data"]) if migrated else None
    run_manifest = RunManifest.read(weights.parent)
    dataset = run_manifest.data if run_manifest else None
    val_digests = SplitManifest.from_json(metadata.split_digests).val
    return dataset if dataset and val_digests <= dataset.manifest.val else None


def select_samples(
    root: str,
    options: DataOptions,
    split: str | None,
    metadata: ModelMetadata,
    dataset_manifest: DatasetManifest | None,
) -> SampleSelection:
    """Select and scan the samples under `root` to test on, with the weights' label schema."""
    data_root, requested = Path(os.path.abspath(root)), options  # noqa: PTH100 (keeps symlink names)
    matching_manifest = None
    if dataset_manifest and dataset_manifest.has_root(data_root):
        matching_manifest = dataset_manifest
        options = matching_manifest.merge_options(options, root)
    options = apply_recorded_range(options, metadata.preprocessing.value_range)
    splits = find_splits(data_root, options)
    all_samples = [*splits.train, *splits.val, *splits.test]
    previous_digests = (
        matching_manifest.get_digests(all_samples, data_root) if matching_manifest else {}
    )
    manifest = _get_split_manifest(metadata, dataset_manifest, splits)
    split, samples, summary = manifest.select_test_samples(splits, split, previous_digests)

    problems = list(splits.test_problems if split == "test" else splits.problems)
    label_schema = _resolve_label_schema(metadata, dataset_manifest, requested)
    if not label_schema:  # the metadata has only the class names
        options = replace(options, classes=options.classes or metadata.classes)
    elif not matching_manifest:
        label_schema = fit_binary_schema(label_schema, samples, data_root, options, splits.classes)
    data = scan_samples(replace(splits, problems=problems), samples, options, label_schema)
    data = data.require_valid()
    if data.label_schema.is_binary != metadata.is_binary:
        data = replace(data, label_schema=_get_multiclass_schema(data, metadata))
    return SampleSelection(data, f"{data_root.name}-{split}", summary)


def _resolve_label_schema(
    metadata: ModelMetadata, dataset_manifest: DatasetManifest | None, requested: DataOptions
) -> LabelSchema | None:
    if metadata.label_schema:
        return LabelSchema.from_json(metadata.label_schema)
    if dataset_manifest:
        return dataset_manifest.label_schema
    if metadata.is_binary:
        classes = ("background", *(requested.classes or ["foreground"]))[-2:]
        return replace(LabelSchema.from_classes(), classes=classes)
    # Raises `UserError` if the requested classes conflict with the weights' classes.
    LabelSchema.from_classes(metadata.classes).apply_options(DataOptions(requested.classes))
    return None


def _get_multiclass_schema(data: DatasetScan, metadata: ModelMetadata) -> LabelSchema:
    if metadata.is_binary:
        raise UserError(
            "These weights were trained on two classes, but are stored as binary. Convert them "
            "again with `fineseg convert WEIGHTS --model CONFIG`, using the run's config."
        )
    return LabelSchema.from_classes(metadata.classes, metadata.palette)
