"""Interleaved timing of benchmark cases, and their results as tables and JSON."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fineseg.benchmark.context import BenchmarkContext
from fineseg.utils.profiling import Job
from fineseg.utils.serialization import stored_field, to_stored
from fineseg.utils.tables import Cell, NumberCell, Table

FORMAT_VERSION = 1
# The maximum difference from the baseline's output, relative to that output's root mean square.
RELATIVE_TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "bfloat16": 0.05, "INT8": 0.5}
FINESEG_CASE, ONNX_RUNTIME_CASE = "ours", "published, ONNX Runtime"
# Each measurement's column heading, scale and format.
_COLUMNS = {
    "seconds": ("ms", 1e3, ",.2f"),
    "speed_up": ("× plain", 1, ".2f"),
    "over_onnxruntime": ("× ONNX Runtime", 1, ".2f"),
    "over_best_peer": ("× best peer", 1, ".2f"),
    "decodes": ("decodes", 1, ".2f"),
    "peak_bytes": ("peak MiB", 2**-20, ",.0f"),
    "memory_share": ("of plain", 1, ".2f"),
    "start_up_seconds": ("start-up s", 1, ".1f"),
    "difference": ("difference", 1, ".1e"),
    "changed_pixels": ("pixels changed", 1, ".4%"),
    "multiply_adds": ("G multiply-adds", 1e-9, ".1f"),
    "launches": ("launches", 1, ",.0f"),
    "operators": ("operators", 1, ",.0f"),
    "host_synchronizations": ("host synchronizations", 1, ",.0f"),
    "parameter_groups": ("parameter groups", 1, ",.0f"),
    "bytes_moved": ("MB moved", 1e-6, ",.0f"),
}


@dataclass
class CaseResult:
    name: str = stored_field("name")
    precision: str = stored_field("precision")
    measurements: dict[str, float] = stored_field("figures")
    matches_baseline: bool = stored_field("agrees", default=True)
    failure: str | None = stored_field("failure", default=None)  # the error message

    def record_difference(self, difference: float, tolerance: float = 0) -> None:
        self.measurements["difference"] = difference
        self.matches_baseline = difference <= max(tolerance, RELATIVE_TOLERANCES[self.precision])


@dataclass
class BenchmarkSection:
    """One table of results."""

    name: str = stored_field("name")
    caption: str = stored_field("measured")
    entries: Sequence[CaseResult] = stored_field("entries")

    def add_speedups(self) -> BenchmarkSection:
        times = {
            entry.name: entry.measurements["seconds"]
            for entry in self.entries
            if "seconds" in entry.measurements
        }
        baseline_times = [
            seconds for name, seconds in times.items() if not name.startswith(FINESEG_CASE)
        ]
        reference_times = {
            "speed_up": times.get("plain"),
            "over_onnxruntime": times.get(ONNX_RUNTIME_CASE),
            "over_best_peer": min(baseline_times) if len(baseline_times) > 1 else None,
        }
        for entry in self.entries:
            if seconds := times.get(entry.name):
                entry.measurements |= {
                    key: reference / seconds
                    for key, reference in reference_times.items()
                    if reference
                }
        return self

    def to_text(self) -> str:
        keys = [key for key in _COLUMNS if any(key in entry.measurements for entry in self.entries)]

        def format_cell(entry: CaseResult, key: str) -> Cell:
            _, scale, format_spec = _COLUMNS[key]
            value = entry.measurements.get(key)
            return "" if value is None else NumberCell(value * scale, format_spec)

        table = Table(
            ["", "precision", *(_COLUMNS[key][0] for key in keys)],
            [
                [entry.name, entry.precision, *(format_cell(entry, key) for key in keys)]
                for entry in self.entries
            ],
        )
        failures = [
            f"{entry.name} could not run: {entry.failure}\n"
            for entry in self.entries
            if entry.failure
        ]
        return f"{self.name}: {self.caption}\n{table.to_text()}{''.join(failures)}"


@dataclass
class BenchmarkResults:
    model: str = stored_field("model")
    weights: str = stored_field("weights")
    hardware: str = stored_field("hardware")
    versions: dict[str, str] = stored_field("versions")
    sections: list[BenchmarkSection] = stored_field("sections", default_factory=list)

    def format_heading(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.model}, with {self.weights} weights\n{self.hardware}; {versions}\n"

    def find_problems(self) -> list[str]:
        """List the cases with wrong outputs, and fineseg's failed cases. A baseline may fail."""
        return [
            f"{section.name}: {entry.name} "
            + ("could not run" if entry.failure else "differs from plain")
            for section in self.sections
            for entry in section.entries
            if not entry.matches_baseline or (entry.failure and entry.name.startswith(FINESEG_CASE))
        ]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **to_stored(self)}, indent=2) + "\n"


@dataclass
class BenchmarkCase:
    precision: str
    job: Job
    image_count: int = 1  # per call of `job`
    # Called after the warm-up call of `job`, to check its output and update the `CaseResult`.
    validate: Callable[[CaseResult], None] = field(default=lambda entry: None)


def run_benchmarks(
    context: BenchmarkContext, factories: Mapping[str, Callable[[], BenchmarkCase]]
) -> list[CaseResult]:
    """Build, warm up and time each case. A case that raises is recorded as a failure."""
    entries, cases = {}, {}
    for name, factory in factories.items():
        start = time.perf_counter()
        try:
            case = factory()
            case.job()
            entry = CaseResult(
                name, case.precision, {"start_up_seconds": time.perf_counter() - start}
            )
            case.validate(entry)
            entries[name], cases[name] = entry, case
        except Exception as error:  # a missing compiler, too little memory, an unknown operator
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            entries[name] = CaseResult(name, "", {}, failure=cause)
    jobs = {name: case.job for name, case in cases.items()}
    for name, seconds in context.measure_seconds(jobs).items():
        entries[name].measurements["seconds"] = seconds / cases[name].image_count
    return list(entries.values())
