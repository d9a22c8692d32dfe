"""`benchmark_model`: run the selected benchmarks, for `fineseg benchmark`."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fineseg.benchmark.context import BenchmarkContext, BenchmarkOptions
from fineseg.benchmark.inference import benchmark_files, benchmark_network, count_operations
from fineseg.benchmark.results import BenchmarkResults
from fineseg.benchmark.training import benchmark_loader, benchmark_training
from fineseg.catalog import find_config, load_config
from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.io.output_writer import OutputWriter
from fineseg.utils.profiling import describe_hardware
from fineseg.utils.stack import get_installed_versions

logger = logging.getLogger(__name__)

BENCHMARKS = {
    "counts": count_operations,
    "network": benchmark_network,
    "training": benchmark_training,
    "loader": benchmark_loader,
    "files": benchmark_files,
}


def benchmark_model(
    model: StrPath,
    options: BenchmarkOptions = BenchmarkOptions(),  # noqa: B008
    only: Collection[str] = tuple(BENCHMARKS),
    *,
    cfg_options: Mapping[str, Any] | None = None,
    json: StrPath | None = None,
    overwrite: bool = False,
) -> BenchmarkResults:
    """Time a model, and log each table as soon as it is measured, as `fineseg benchmark` does.

    Args:
        model: A config's name or path.
        options: The device, weights, sizes and counts.
        only: The keys of `BENCHMARKS` to run.
        cfg_options: Overrides of the config, by dotted key.
        json: A file for the results, rewritten after each table.
        overwrite: Replace `json` even if fineseg did not write it.

    Returns:
        Every table. Its `find_problems()` lists the cases that failed or gave wrong results.

    Raises:
        UserError: If an input is missing, or `json` may not be replaced.
    """
    inputs = [path for path in (find_config(model), options.weights, options.image_path) if path]
    if missing := [path for path in inputs if not path.is_file()]:
        raise UserError(f"{missing[0]} is not a file. Check the path.")
    writer = OutputWriter(overwrite, inputs)
    writer.check([json])
    cfg = load_config(model, cfg_options)
    with TemporaryDirectory() as temporary_directory:
        context = BenchmarkContext(cfg, options, Path(temporary_directory))
        results = BenchmarkResults(
            Path(cfg.filename).stem,
            options.weights.name if options.weights else "random",
            f"{describe_hardware(context.device)}; torch's CPU threads: {torch.get_num_threads()}",
            get_installed_versions(
                ["torch", *(["triton"] if context.on_gpu else ["onnxruntime", "openvino"])]
            ),
        )
        logger.info(results.format_heading())
        with torch.cuda.device(context.device if context.on_gpu else -1):
            for benchmark in (benchmark for name, benchmark in BENCHMARKS.items() if name in only):
                for section in benchmark(context):
                    results.sections.append(section)
                    if json:
                        writer.write_text(json, results.to_json())
                    logger.info(section.to_text())
    return results
