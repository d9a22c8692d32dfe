"""Prediction of files and directories. A failed input does not stop the others."""

import errno
import hashlib
import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import fineseg
from fineseg.errors import UserError, format_bullets, format_count
from fineseg.inference import writers
from fineseg.inference.loading import load
from fineseg.inference.predictor import (
    Prediction,
    Predictor,
    get_region_classes,
    prefetch_predictions,
)
from fineseg.inference.writers import (
    OutputSpec,
    OutputTarget,
    PredictFilesResult,
    build_output_specs,
    is_video,
    list_target_files,
)
from fineseg.io.files import StrPath, compute_file_digest
from fineseg.io.image import validate_value_range
from fineseg.io.listing import is_image, list_files
from fineseg.io.output_writer import (
    MAX_LISTED_PATHS,
    OutputWriter,
    get_path_key,
    require_writable_directory,
)
from fineseg.utils.concurrency import get_cpu_count, map_in_threads, reduce_gc_frequency
from fineseg.utils.devices import is_out_of_memory

logger = logging.getLogger(__name__)

OutputPlan = dict[Path, dict[OutputSpec, Path]]  # source -> output spec -> output path

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)

MAX_LISTED_SUFFIXES = 6
ESTIMATED_VIDEO_FRAMES = 100  # only used to choose the number of streams
MAX_IO_THREADS = 11  # for decoding and encoding, in addition to `Backend.in_flight`


def find_input_files(
    inputs: Iterable[Path], output_dir: Path, result: PredictFilesResult
) -> dict[Path, Path]:
    """Map each distinct input file to its path relative to the input directory."""
    files_by_location: dict[Path, tuple[Path, Path]] = {}
    for input_path in inputs:
        if input_path.is_file():
            names = {input_path: Path(input_path.name)}
        elif input_path.is_dir():
            files = _list_images_and_videos(input_path, output_dir, result)
            names = {path: path.relative_to(input_path) for path in files}
        else:
            result.problems.append(f"{input_path} does not exist. Check the path.")
            continue
        for path, name in names.items():
            # Deduplicate equivalent paths, but keep distinct symlinks to one file.
            files_by_location.setdefault(path.parent.resolve() / path.name, (path, name))
    return dict(files_by_location.values())


def plan_outputs(
    names: Mapping[Path, Path],
    outputs: Sequence[OutputSpec],
    writer: OutputWriter,
    problems: list[str],
) -> OutputPlan:
    """Plan the output paths, omitting a source whose output collides with an input or output.

    Raises `UserError` if an output would replace any other file that `writer` may not replace.
    """
    plan: OutputPlan = {source: {} for source in names}
    sources_by_path: defaultdict[str, list[Path]] = defaultdict(list)
    for source, name in names.items():
        for output in outputs:
            if reason := output.get_unsupported_reason(source):
                problems.append(reason)
            else:
                plan[source][output] = target = output.get_output_path(name)
                sources_by_path[get_path_key(target)].append(source)

    for source, targets in list(plan.items()):
        for target in targets.values():
            colliding_sources = sources_by_path[get_path_key(target)]
            if overwritten := [path for path in list_target_files(target) if writer.is_input(path)]:
                problems.append(
                    f"The output of {source} would overwrite the input {overwritten[0]}. "
                    "Use another -o."
                )
            elif len(colliding_sources) == 1:
                continue
            elif source == colliding_sources[0]:
                problems.append(
                    f"{' and '.join(map(str, colliding_sources))} would both be saved as {target}. "
                    "Rename one, or predict them separately."
                )
            del plan[source]
            break
    writer.check_replaceable(
        path
        for targets in plan.values()
        for target in targets.values()
        for path in list_target_files(target)
    )
    return {source: targets for source, targets in plan.items() if targets}


@dataclass
class PredictionJob:
    predictor: Predictor
    model_key: tuple[object, ...]  # identifies the weights in cache keys
    writer: OutputWriter
    worker_count: int
    result: PredictFilesResult
    _coco_fragments: dict[Path, OutputTarget] = field(default_factory=dict)  # by source
    _multipage_messages: list[str] = field(default_factory=list)
    _is_disk_full: bool = False

    def run(self, plan: OutputPlan, names: Mapping[Path, Path]) -> None:
        def process(source: Path, prediction: Prediction | None = None) -> None:
            self._process_source(source, plan[source], prediction)

        def is_pending(source: Path) -> bool:
            targets = () if self._is_disk_full else self._make_targets(source, plan[source])
            return not all(target.is_up_to_date() for target in targets)

        # Threads decode and encode while the network runs.
        images = [source for source in plan if not is_video(source)]
        confidence = any(output.kind == "coco" for paths in plan.values() for output in paths)
        prefetched = prefetch_predictions(
            self.predictor, images, self.worker_count, confidence, is_pending
        )
        pairs = zip(images, prefetched, strict=True)
        completed = map_in_threads(lambda pair: process(*pair), pairs, self.worker_count)
        if len(images) > 1:  # a progress bar takes 30 ms to create
            from fineseg.utils.progress import track_progress

            completed = iter(track_progress(completed, "Predicting", len(images), "image"))
        for _ in completed:
            pass
        for video in filter(is_video, plan):
            process(video)
        if self._multipage_messages:
            self._report_multipage_images()
        if self._is_disk_full:
            self.result.problems.append("Free some disk space, then rerun the command to resume.")
        elif self._coco_fragments:
            fragments = self._coco_fragments
            self._write_coco_file(
                {names[source]: fragments[source] for source in plan if source in fragments}
            )
        self.result.written.sort()
        self.result.skipped.sort()

    def _make_targets(self, source: Path, paths: Mapping[OutputSpec, Path]) -> list[OutputTarget]:
        predictor = self.predictor
        digest = compute_file_digest(source)
        key_fields = self.model_key, predictor.engine.summary, predictor.value_range, digest
        return [
            OutputTarget(
                output, path, _compute_cache_key(key_fields, output.cache_key_fields), self.writer
            )
            for output, path in paths.items()
        ]

    def _process_source(
        self, source: Path, paths: Mapping[OutputSpec, Path], prediction: Prediction | None
    ) -> None:
        if self._is_disk_full:
            return
        try:
            targets = self._make_targets(source, paths)
            pending = [target for target in targets if not target.is_up_to_date()]
            self._record_paths(
                [target for target in targets if target not in pending], self.result.skipped
            )
            if pending and is_video(source):
                self._predict_video(source, pending)
            elif pending:
                self._predict_image(source, pending, prediction)
            self._coco_fragments.update(
                (source, target) for target in targets if target.output.kind == "coco"
            )
        except Exception as error:
            if not (
                isinstance(error, UserError | OSError | RuntimeError) or is_out_of_memory(error)
            ):
                raise
            self._is_disk_full |= getattr(error, "errno", None) in DISK_FULL_ERRNOS
            self.result.problems.append(_format_error(error, source))

    def _predict_image(
        self, source: Path, targets: list[OutputTarget], prediction: Prediction | None
    ) -> None:
        with_confidence = any(target.output.kind == "coco" for target in targets)
        prediction = prediction or self.predictor.predict(source, with_confidence)
        for target in targets:
            target.save(prediction)
            self._record_paths([target], self.result.written)
        if (page_count := prediction.image.page_count) > 1:
            self._multipage_messages.append(f"{source} has {page_count}")

    def _predict_video(self, source: Path, targets: list[OutputTarget]) -> None:
        from fineseg.inference.video import predict_video  # PyAV is slow to import

        predict_video(self.predictor, source, targets, self.worker_count, self.result)

    def _record_paths(self, targets: list[OutputTarget], results: list[Path]) -> None:
        results.extend(target.path for target in targets if target.output.kind != "coco")

    def _report_multipage_images(self) -> None:
        self.result.notes.append(
            "Only the first page or frame was predicted in "
            f"{format_count(len(self._multipage_messages), 'file')}. "
            "To predict the others, save each as a separate image."
            + format_bullets(sorted(self._multipage_messages)[:MAX_LISTED_PATHS])
        )

    def _write_coco_file(self, fragments: Mapping[Path, OutputTarget]) -> None:
        path = next(iter(fragments.values())).output.directory / writers.COCO_FILE
        cache_key = _compute_cache_key(
            [(name.as_posix(), fragment.cache_key) for name, fragment in fragments.items()]
        )
        if self.writer.is_up_to_date(path, cache_key):
            self.result.skipped.append(path)
            return
        classes = get_region_classes(self.predictor.description)
        with (
            self.writer.open_output(path, cache_key) as temporary_path,
            temporary_path.open("w", newline="") as file,
        ):
            paths = {name: fragment.path for name, fragment in fragments.items()}
            file.writelines(writers.merge_coco_fragments(paths, classes))
        self.result.written.append(path)


def predict_files(
    weights: StrPath,
    inputs: Iterable[StrPath],
    output_dir: StrPath,
    save: str | Sequence[str] | None = None,
    background: str | None = None,
    device: str | None = None,
    imports: Sequence[str] = (),
    own_scale: bool = False,
    *,
    threshold: float | None = None,
    crop: bool = False,
    format: str = "png",
    value_range: Sequence[float] | None = None,
    engine: str = "auto",
    threads: int | None = None,
    tta: bool = False,
    overwrite: bool = False,
) -> PredictFilesResult:
    """Predict images, directories and videos, and save the results, as `fineseg predict` does.

    Args:
        weights: A .safetensors, .pth or .onnx file.
        inputs: Images, videos, or directories of them.
        output_dir: The output directory. With several kinds, each gets a subdirectory.
        save: One or more of "mask", "soft", "cutout", "overlay" and "coco". The default is
            "cutout" for a binary model, and otherwise "overlay".
        background: The cutout's background: a color, an image path, or "blur".
        device: Such as "cpu" or "cuda:1". The default is a GPU if there is one.
        imports: Modules that register the model's custom components.
        own_scale: Predict each image at its native resolution, in tiles.
        threshold: The foreground probability for masks, regions and `crop`. The default is stored
            in the weights.
        crop: Crop each cutout to its foreground.
        format: "png", "jpeg" or "webp", for cutouts and overlays.
        value_range: The values of black and white in high-bit-depth images.
        engine: The backend that runs the network, as in `load`.
        threads: The maximum number of CPU threads.
        tta: Average the probabilities over scales and horizontal flips, as in `load`.
        overwrite: Replace files that fineseg did not write, and recompute up-to-date outputs.

    Returns:
        The outputs that were written or skipped. A failed input does not raise, and is listed
        in `problems`.

    Raises:
        UserError: Before anything is written, if an option is invalid, the weights cannot be
            loaded, or an output would replace a file that fineseg did not write.
    """
    result = PredictFilesResult()
    weights, output_directory = Path(weights).expanduser(), Path(output_dir)
    require_writable_directory(output_directory)
    value_range = None if value_range is None else validate_value_range(value_range)
    build_specs = partial(
        build_output_specs,
        output_dir=output_directory,
        format=format,
        background=background,
        crop=crop,
        threshold=threshold,
    )
    kinds = [save] if isinstance(save, str) else list(save or ())
    outputs = build_specs(kinds or ["cutout"])
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    names = find_input_files(map(Path, inputs), output_directory, result)
    writer = OutputWriter(overwrite, inputs=[*names, weights, background])
    if "coco" in kinds:
        writer.check([output_directory / writers.COCO_FILE])

    # A video's default output path depends on the model, so it is planned after loading.
    kind_depends_on_model = not (kinds or background or crop)
    deferred = {
        source: names[source] for source in names if kind_depends_on_model and is_video(source)
    }
    immediate = {source: names[source] for source in names if source not in deferred}
    plan = plan_outputs(immediate, outputs, writer, result.problems)
    if not plan and not deferred:
        return result

    expected_images = sum(
        ESTIMATED_VIDEO_FRAMES if is_video(source) else 1 for source in (*plan, *deferred)
    )
    with reduce_gc_frequency(), ThreadPoolExecutor(1) as executor:
        digest = executor.submit(compute_file_digest, weights)
        predictor = load(
            weights,
            device,
            imports,
            expected_images,
            own_scale,
            engine,
            threads,
            value_range=value_range,
            parallel=True,
            tta=tta,
        )
    if kind_depends_on_model and not predictor.description.is_binary:
        (cutout,), outputs = outputs, build_specs(["overlay"])
        plan = {source: {outputs[0]: targets[cutout]} for source, targets in plan.items()}
    for output in outputs:
        output.check_model(predictor.description)
    if deferred:
        plan |= plan_outputs(deferred, outputs, writer, result.problems)
    logger.info("Predicting with %s.", predictor.engine.summary)

    module_digests = map(_compute_module_digest, imports)
    model_key = (fineseg.__version__, digest.result(), own_scale, *module_digests)
    if tta:
        model_key = (*model_key, "tta")
    worker_count = get_worker_count(predictor, threads)
    PredictionJob(predictor, model_key, writer, worker_count, result).run(plan, names)
    return result


def get_worker_count(predictor: Predictor, threads: int | None) -> int:
    return predictor.engine.in_flight + min(
        MAX_IO_THREADS, max(1, (threads or get_cpu_count()) - 1)
    )


def _list_images_and_videos(
    directory: Path, output_dir: Path, result: PredictFilesResult
) -> list[Path]:
    files = list_files(directory)
    resolved_input, resolved_output = directory.resolve(), output_dir.resolve()
    # Exclude the outputs of an earlier run.
    if resolved_input == resolved_output:
        writer = OutputWriter()
        files = [path for path in files if not writer.get_cache_keys(path)]
    elif resolved_input in resolved_output.parents:
        files = [path for path in files if resolved_output not in path.resolve().parents]
    supported = [path for path in files if is_image(path) or is_video(path)]
    if suffix_counts := Counter(
        path.suffix.lower() or path.name for path in sorted({*files} - {*supported})
    ):
        summary = ", ".join(
            f"{count} {suffix}" for suffix, count in suffix_counts.most_common(MAX_LISTED_SUFFIXES)
        )
        if len(suffix_counts) > MAX_LISTED_SUFFIXES:
            summary += ", and more"
        result.notes.append(
            f"Skipped {format_count(suffix_counts.total(), 'file')} in {directory} "
            f"(not an image or video): {summary}."
        )
    if not supported:
        result.problems.append(f"{directory} contains no images or videos. Check the path.")
    return supported


def _compute_cache_key(*fields: object) -> str:
    return hashlib.sha256(ascii(fields).encode()).hexdigest()[:24]


def _format_error(error: Exception, source: Path) -> str:
    if is_out_of_memory(error):
        return (
            f"Out of memory while predicting {source}. Close other programs, downscale it, or "
            "try --device cpu --threads 1."
        )
    return str(error) if str(source) in str(error) else f"{source}: {error}"


def _compute_module_digest(name: str) -> str:
    """Hash a custom module's source, which may change between runs with the same weights."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return compute_file_digest(file) if file else name
