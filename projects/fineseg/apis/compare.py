"""`compare_models`: train several models with the same options, and tabulate scores and costs.

Functions import torch and mmseg themselves, after `import_stack` has checked the installation.
"""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fineseg.catalog import (
    CfgOptions,
    apply_overrides,
    format_overrides,
    load_config,
    parse_overrides,
)
from fineseg.checkpoint import migrations
from fineseg.checkpoint.work_dir import FINAL_WEIGHTS_FILE
from fineseg.data.pairing import DataOptions
from fineseg.data.scan import DatasetScan, scan_dataset
from fineseg.engine.run_manifest import TrainArguments, TrainingOptions, infer_training_options
from fineseg.errors import UserError
from fineseg.io.files import StrPath, write_text
from fineseg.io.output_writer import OutputWriter
from fineseg.metrics import ALL_METRICS, LOWER_IS_BETTER
from fineseg.utils.devices import describe_device, resolve_device
from fineseg.utils.serialization import to_stored
from fineseg.utils.stack import import_stack
from fineseg.utils.tables import Cell, NumberCell, Table, escape_markdown

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from mmengine import Config

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2

OUTPUT_FILES = ("comparison.md", "comparison.csv", "comparison.png")
PRIMARY_METRICS = ("IoU", "Dice", "mIoU", "mDice", "mAcc")

# The input size at which the costs of a native-resolution model are measured.
DEFAULT_COST_SIZE = (1024, 1024)


def resolve_pretrained_weights(cfg: Config, overrides: dict, allow_random_init: bool) -> list[str]:
    """Check that the pretrained weights of `cfg` are available, and return notes for the table.

    Runs before any training, so that no model is compared without its pretraining unnoticed.
    """
    from fineseg.engine.model_config import remove_pretrained, use_imagenet_weights
    from fineseg.models.pretrained import find_pretrained

    try:
        notes = use_imagenet_weights(cfg.model, allow_random_init=False)
        apply_overrides(cfg, overrides)
        pretrained = cfg.model.get("pretrained") if cfg.model.type == "Segmentor" else None
        sources = pretrained.values() if isinstance(pretrained, dict) else [pretrained]
        for source in filter(None, sources):
            find_pretrained(source)
    except UserError as error:
        if not allow_random_init:
            raise UserError(
                f"Cannot load the pretrained weights of {cfg.filename}. {error}\n"
                "To compare it without them, pass --from-scratch."
            ) from error
        remove_pretrained(cfg.model)
        return ["Trained from scratch: its pretrained weights are unavailable."]
    return notes


class RunMismatchError(UserError):
    """The output directory holds an incompatible run. Unlike a model's failure, this is fatal."""


def train_and_score(
    cfg: Config, arguments: TrainArguments, scan: DatasetScan | None, seed: int, work_dir: Path
) -> dict[str, float]:
    """Train one model with `seed`, and return its scores. Resume or reuse a run in `work_dir`.

    The final weights are scored: selecting the best ones on the same images would bias the scores.
    """
    from fineseg.engine.config_builder import build_test_config, build_train_config
    from fineseg.engine.launch import launch_test, launch_training

    arguments = replace(
        arguments, overrides=[*arguments.overrides, f"randomness.seed={seed}"], resume=True
    )
    run_info = {
        "format_version": FORMAT_VERSION,
        "inputs": _compute_run_fingerprint(cfg, arguments, scan),
    }
    run_info_path = work_dir / "run.json"
    if run_info_path.exists():
        stored_info = json.loads(run_info_path.read_text(encoding="utf-8"))
        if stored_info["format_version"] == 1:
            options = to_stored(arguments.training_options)
            is_same_run = migrations.matches_comparison_run(work_dir, cfg, options, scan)
        else:
            is_same_run = stored_info["inputs"] == run_info["inputs"]
        if not is_same_run:
            raise RunMismatchError(
                f"{work_dir} holds a run with a different config, training options or data. Choose "
                "another -o, or delete that directory."
            )
        if "scores" in stored_info:
            return stored_info["scores"]
        run_info = stored_info
    is_new_run = not run_info_path.exists()
    write_text(run_info_path, json.dumps(run_info))
    try:
        plan = build_train_config(cfg, arguments, work_dir=work_dir, validate=False)
        launch_training(plan.cfg, plan.manifest, resume_command="the same command")
    except Exception:
        if is_new_run and not any(work_dir.glob("*.pth")):  # allow a retry with a fixed config
            run_info_path.unlink()
        raise
    metrics = launch_test(build_test_config(plan.cfg, work_dir / FINAL_WEIGHTS_FILE))
    scores = {name: float(value) for name, value in metrics.items()}
    write_text(run_info_path, json.dumps({**run_info, "scores": scores}))
    return scores


def _compute_run_fingerprint(
    cfg: Config, arguments: TrainArguments, scan: DatasetScan | None
) -> str:
    settings = {key: value for key, value in cfg.to_dict().items() if key != "device"}
    checksums = scan and sorted(
        (info.digest, info.labels_checksum) for info in scan.sample_infos.values()
    )
    labels = scan and (scan.label_schema.to_json(), scan.value_range, scan.manifest.to_json())
    options_text = ", ".join(
        f"{key}={value!r}" for key, value in to_stored(arguments.training_options).items()
    )
    # Existing `run.json` files hold the hash of exactly this text, including "Budget".
    text = (
        f"({settings!r}, Budget({options_text}), {arguments.overrides!r}, {checksums!r}, "
        f"{labels!r})"
    )
    return hashlib.sha256(text.encode()).hexdigest()


def check_consistent_split(work_dirs: Sequence[Path]) -> None:
    """Reject a mix of format 1 runs and newer ones, which hold out different validation images.

    Only needed for a dataset without a val directory.
    """
    paths = [work_dir / "run.json" for work_dir in work_dirs]
    format_1_paths = [
        path for path in paths if path.exists() and migrations.is_format_1(path.read_bytes())
    ]
    if format_1_paths and format_1_paths != paths:
        raise RunMismatchError(
            f"{format_1_paths[0].parent} was scored on a different val split than new runs "
            "would use. Choose another -o."
        )


@dataclass(frozen=True)
class InferenceCost:
    parameters: int
    multiply_adds: int
    seconds: float
    peak_bytes: int
    backend: str


def measure_cost(cfg: Config, size: tuple[int, int], device: str) -> InferenceCost:
    """Measure inference on one image of `size`. Auxiliary heads are excluded."""
    import torch

    from fineseg.checkpoint.from_config import build_metadata
    from fineseg.checkpoint.io import build_model
    from fineseg.inference.backends.selection import BackendSelector
    from fineseg.models.deploy import InferenceNetwork, fuse_segmentor
    from fineseg.utils.profiling import (
        count_multiply_adds,
        measure_median_seconds,
        measure_peak_bytes,
    )

    metadata = build_metadata(cfg).with_input_size(size)
    model = build_model(metadata, None, Path(cfg.filename))
    parameters = sum(
        value.numel() for name, value in model.named_parameters() if "auxiliary_head" not in name
    )
    network = InferenceNetwork(fuse_segmentor(model), metadata)
    rgb = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    backend = BackendSelector(device=device).build_from_network(network)
    network.to(device)
    pixels = torch.from_numpy(rgb)[None].to(device)
    return InferenceCost(
        parameters,
        count_multiply_adds(lambda: network(pixels)),
        measure_median_seconds(lambda: backend(rgb), device),
        measure_peak_bytes(lambda: network(pixels), device),
        backend.summary,
    )


@dataclass
class ComparisonEntry:
    """One model's scores and cost, or the error message in `failure`."""

    name: str
    notes: list[str] = field(default_factory=list)
    scores: list[dict[str, float]] = field(default_factory=list)  # by seed
    cost: InferenceCost | None = None
    failure: str = ""

    def compute_mean(self, metric: str) -> float:
        return float(np.mean([scores[metric] for scores in self.scores]))

    def compute_half_range(self, metric: str) -> float:
        return float(np.ptp([scores[metric] for scores in self.scores])) / 2


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_models`.

    Attributes:
        all_entries: Each model's scores by seed, and its cost. `entries` omits failed models.
        protocol: Sentences that describe how the scores and costs were measured.
    """

    all_entries: Sequence[ComparisonEntry]
    protocol: Sequence[str]

    def __repr__(self) -> str:
        return f"Comparison(models={[*self.scores]}, failures={[*self.failures]})"

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """The mean over seeds, by model name and metric."""
        return {
            entry.name: {metric: entry.compute_mean(metric) for metric in self.metrics}
            for entry in self.entries
        }

    @property
    def failures(self) -> dict[str, str]:
        """The error message of each model that failed, by name."""
        return {entry.name: entry.failure for entry in self.all_entries if entry.failure}

    @property
    def entries(self) -> list[ComparisonEntry]:
        return [entry for entry in self.all_entries if not entry.failure]

    @property
    def metrics(self) -> Sequence[str]:
        """The names of the metrics that every run reported."""
        runs = [scores for entry in self.entries for scores in entry.scores]
        names = dict.fromkeys([*PRIMARY_METRICS, *runs[0]]) if runs else {}
        return [name for name in names if all(name in run for run in runs) and "time" not in name]

    @property
    def notes(self) -> list[str]:
        notes = [f"{entry.name}: {note}" for entry in self.entries for note in entry.notes]
        backends = {entry.name: entry.cost.backend for entry in self.entries if entry.cost}
        for backend in dict.fromkeys(backends.values()):
            names = [name for name in backends if backends[name] == backend]
            notes.append(f"Timed with {backend}: {', '.join(names)}.")
        failures = [f"{name} failed: {message}" for name, message in self.failures.items()]
        return [*self.protocol, *notes, *failures]

    def build_table(self) -> Table:
        entries = self.entries
        columns: list[tuple[str, Sequence[Cell]]] = [("model", [entry.name for entry in entries])]
        for metric in self.metrics:
            base_metric = metric.rpartition("/")[2]  # without the subset prefix
            format_spec = (
                ".0f" if base_metric == "HCE" else ".3f" if base_metric in ALL_METRICS else ".1f"
            )
            means = [entry.compute_mean(metric) for entry in entries]
            lower_is_better = base_metric in LOWER_IS_BETTER
            columns.append((metric, _highlight_best(means, format_spec, lower_is_better)))
            if len(entries[0].scores) > 1:
                ranges = [entry.compute_half_range(metric) for entry in entries]
                columns.append((f"{metric} ±", [NumberCell(x, format_spec) for x in ranges]))
        costs = [entry.cost for entry in entries if entry.cost]
        for title, values, format_spec in (
            ("M parameters", [cost.parameters / 1e6 for cost in costs], ".2f"),
            ("G multiply-adds", [cost.multiply_adds / 1e9 for cost in costs], ".1f"),
            ("latency, ms", [cost.seconds / 1e-3 for cost in costs], ".1f"),
            ("peak memory, MB", [cost.peak_bytes / 1e6 for cost in costs], ".0f"),
        ):
            columns.append((title, _highlight_best(values, format_spec, lower_is_better=True)))
        titles, cells = zip(*columns, strict=True)
        return Table(titles, list(zip(*cells, strict=True)))

    def plot(self) -> Figure:
        from matplotlib.figure import Figure

        metric = self.metrics[0]
        figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
        axes = figure.add_subplot(xlabel="latency, ms", ylabel=metric)
        for entry, marker in zip(self.entries, cycle("osD^v")):
            assert entry.cost
            point = 1000 * entry.cost.seconds, entry.compute_mean(metric)
            label = entry.name.replace("$", r"\$")
            axes.errorbar(*point, entry.compute_half_range(metric), fmt=marker, ms=8, label=label)
        axes.margins(0.12)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper", frameon=False)
        return figure

    def write(self, output_directory: Path, writer: OutputWriter) -> None:
        table = self.build_table()
        notes = "".join(f"- {escape_markdown(note)}\n" for note in self.notes)
        markdown_path, csv_path, plot_path = (output_directory / name for name in OUTPUT_FILES)
        writer.write_text(markdown_path, f"{table.to_markdown()}\n{notes}")
        writer.write_text(csv_path, table.to_csv())
        if self.metrics:
            with writer.open_output(plot_path) as temporary_path:
                self.plot().savefig(temporary_path)


def _highlight_best(
    values: Sequence[float], format_spec: str, lower_is_better: bool
) -> list[NumberCell]:
    best = (min if lower_is_better else max)(values, default=0)
    return [NumberCell(value, format_spec, value == best and len(values) > 1) for value in values]


def compare_models(
    models: Sequence[StrPath],
    data: StrPath | None = None,
    *,
    output: StrPath = "work_dirs/compare",
    config_data: bool = False,
    steps: int | None = None,
    batch: int | None = None,
    size: int | None = None,
    own_scale: bool = False,
    seeds: Sequence[int] = (0,),
    same_optimizer: bool = False,
    from_scratch: bool = False,
    cost_size: tuple[int, int] | None = None,
    cfg_options: CfgOptions = (),
    device: str | None = None,
    imports: Sequence[str] = (),
    overwrite: bool = False,
    classes: Sequence[str] = (),
    ignore: Sequence[int] = (),
    photos: StrPath | None = None,
    masks: StrPath | None = None,
    val_photos: StrPath | None = None,
    val_masks: StrPath | None = None,
    value_range: Sequence[float] | None = None,
) -> Comparison:
    """Train, score and profile several models with the same options, as `fineseg compare` does.

    Without data, only costs are measured. The same call continues an interrupted comparison.

    Args:
        models: Configs' paths, or names from `fineseg models`. Defaults follow the first model.
        data: A directory of images and masks.
        output: The directory for the runs, the tables and the plot.
        config_data: Train on the first model's own data. Without `data`, any of `steps`, `batch`
            and `size` implies it.
        steps, batch, size, own_scale: As for `train_model`.
        seeds: Each model is trained once for each seed.
        same_optimizer: Use the first model's optimizer and schedule for every model.
        from_scratch: Continue if a model's pretrained weights cannot be downloaded.
        cost_size: The height and width at which costs are measured. By default, the first model's
            test size.
        cfg_options, device, imports: As for `train_model`.
        overwrite: Also replace files that fineseg did not write.
        classes, ignore, photos, masks, val_photos, val_masks, value_range: The labels and layout
            of `data`, as for `check_dataset`.

    Returns:
        The scores and costs. A model that fails is listed in `failures`, and the others continue.

    Raises:
        UserError: An option or the dataset is invalid, or `output` holds another comparison.
    """
    if data and config_data:
        raise UserError("--data and --config-data are mutually exclusive. Pass only one.")
    if isinstance(models, str | os.PathLike) or not (models and seeds):
        raise UserError("`models` and `seeds` must be non-empty lists.")
    import_stack(imports)
    from fineseg.checkpoint.from_config import build_metadata
    from fineseg.utils.profiling import describe_hardware

    arguments = TrainArguments(
        os.fspath(data) if data else None,
        DataOptions.from_arguments(
            classes, ignore, photos, masks, val_photos, val_masks, value_range
        ),
        TrainingOptions(steps, batch, size, own_scale),
        format_overrides(cfg_options),
    )
    output = Path(output)
    writer, device = OutputWriter(overwrite), resolve_device(device)
    writer.check(output / name for name in OUTPUT_FILES)
    overrides = {**parse_overrides(arguments.overrides), "device": device}
    configs = _index_configs_by_name([load_config(model, overrides) for model in models])
    entries, protocol = [ComparisonEntry(name) for name in configs], []
    logger.info(f"Running on {describe_device(device)}.")
    if data or config_data or steps or batch or size:
        protocol.append(
            _train_all_models(
                configs, entries, arguments, output, seeds, same_optimizer, from_scratch
            )
        )

    first_cfg = next(iter(configs.values()))
    height, width = cost_size or build_metadata(first_cfg).preprocessing.size or DEFAULT_COST_SIZE
    for entry in entries:
        with _record_failure(entry):
            if not entry.failure:
                entry.cost = measure_cost(configs[entry.name], (height, width), device)
    protocol.append(
        f"Costs for one {height}×{width} image, from pixels to prediction, as predict runs it on "
        f"{describe_hardware(device)}. Memory is the network's activations in torch."
    )
    comparison = Comparison(entries, protocol)
    comparison.write(output, writer)
    return comparison


def _train_all_models(
    configs: dict[str, Config],
    entries: list[ComparisonEntry],
    arguments: TrainArguments,
    output_directory: Path,
    seeds: Sequence[int],
    same_optimizer: bool,
    from_scratch: bool,
) -> str:
    """Train and score every model, and return a description of the protocol.

    Each of `configs` is updated in place to match its trained model.
    """
    from fineseg.engine.config_builder import copy_data_config, copy_schedule

    first_cfg, scan = next(iter(configs.values())), None
    work_dirs = {
        (name, seed): output_directory / name / f"seed_{seed}" for name in configs for seed in seeds
    }
    if arguments.data:
        scan = scan_dataset(arguments.data, arguments.options).require_valid().assign_splits()
        logger.info(scan.summary)
        if not scan.splits.val:
            check_consistent_split([*work_dirs.values()])
        inferred = infer_training_options(first_cfg, scan, arguments.training_options)
        # If the first config is a native-resolution one, the other models do not inherit that.
        training_options = replace(
            inferred, native_resolution=arguments.training_options.native_resolution, scale=None
        )
        data_summary = f"{len(scan.val)} validation images of {scan.splits.root.name}"
        training_summary = str(training_options)
    else:
        training_options = _resolve_training_options(first_cfg, arguments.training_options)
        data_summary = f"the test data of {entries[0].name}"
        training_summary = (
            f"{training_options.steps} steps, each on {training_options.batch_size} inputs"
        )
    arguments = replace(arguments, training_options=training_options)
    for entry in entries:
        cfg = configs[entry.name]
        overrides = parse_overrides(arguments.overrides)
        entry.notes = resolve_pretrained_weights(cfg, overrides, from_scratch)
        with _record_failure(entry):
            if not scan:
                copy_data_config(cfg, first_cfg)
            if same_optimizer and cfg is not first_cfg:
                copy_schedule(cfg, first_cfg)

    for seed in seeds:
        for entry in (entry for entry in entries if not entry.failure):
            logger.info(f"{entry.name}, seed {seed}: {training_summary}")
            cfg, work_dir = configs[entry.name], work_dirs[entry.name, seed]
            with _record_failure(entry):
                entry.scores.append(train_and_score(cfg, arguments, scan, seed, work_dir))
    for entry in (entry for entry in entries if not entry.failure):
        _apply_training_options(configs[entry.name], scan, training_options)

    protocol = f"Scores on {data_summary}, after {training_summary}"
    if same_optimizer:
        protocol += f", all with the optimizer of {entries[0].name}"
    if len(seeds) > 1:
        return f"{protocol}. Means of {len(seeds)} seeds, ± half their range."
    return f"{protocol}. Seed {seeds[0]}."


def _resolve_training_options(cfg: Config, requested: TrainingOptions) -> TrainingOptions:
    from mmseg.registry import DATASETS

    batch_size, loop_cfg = requested.batch_size or cfg.train_dataloader.batch_size, cfg.train_cfg
    steps = requested.steps or loop_cfg.get("max_iters")
    if not steps:
        sample_count = len(DATASETS.build(cfg.train_dataloader.dataset))
        steps = loop_cfg.max_epochs * -(-sample_count // batch_size)
    return replace(requested, steps=steps, batch_size=batch_size)


def _apply_training_options(
    cfg: Config, scan: DatasetScan | None, training_options: TrainingOptions
) -> None:
    """Update `cfg` with the class count and input size of its run, on which its cost depends."""
    from fineseg.engine.config_builder import adapt_for_training, apply_training_options

    if scan:
        adapt_for_training(cfg, scan, infer_training_options(cfg, scan, training_options))
    else:
        apply_training_options(cfg, training_options)


@contextmanager
def _record_failure(entry: ComparisonEntry) -> Iterator[None]:
    try:
        yield
    except RunMismatchError:
        raise
    except Exception as error:  # a zoo model, or the user's own, can raise anything
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        entry.failure = cause.strip().partition("\n")[0]
        logger.info(f"{entry.name} failed: {cause}")


def _index_configs_by_name(configs: Sequence[Config]) -> dict[str, Config]:
    """Key `configs` by file stem, without the schedule and dataset suffix if that is unique."""
    stems = [Path(cfg.filename).stem for cfg in configs]
    if duplicates := [stem for stem, count in Counter(stems).items() if count > 1]:
        raise UserError(f"Two models are named {duplicates[0]}. Rename or remove one.")
    short_names = [re.sub(r"_\d+xb\d+-.*", "", stem) for stem in stems]
    names = short_names if len(set(short_names)) == len(short_names) else stems
    return dict(zip(names, configs, strict=True))
