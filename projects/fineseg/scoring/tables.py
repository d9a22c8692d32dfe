"""Results as text, Markdown, CSV and LaTeX tables, with rankings and confidence intervals."""

import csv
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.metrics import ALL_METRICS, CLASS_METRICS, LOWER_IS_BETTER, average_scores
from fineseg.scoring.evaluator import BinaryEvaluator, Evaluator, MulticlassEvaluator
from fineseg.scoring.results import Difference, MulticlassResult, PublishedResult, Result, Results
from fineseg.utils.tables import (
    Cell,
    NumberCell,
    Table,
    escape_markdown,
    escape_unprintable,
    format_latex_cell,
    format_latex_row,
)

BOOTSTRAP_RESAMPLES = 2000
BOOTSTRAP_BATCH_SIZE = 100

EMPTY_CELL_VALUES = ("", "-", "–", "—")
CSV_METADATA_COLUMNS = ("images", "skipped", "resized", "published")  # also written by `--csv`

DAGGER = "†"
PUBLISHED_NOTE = f"{DAGGER} Published scores, not measured here."

MAX_LATEX_COLUMNS = 18  # further sets wrap to a new block

LatexRow = tuple[str, Mapping[tuple[str, str], NumberCell]]  # label, cells by (set, metric)

# A table that is wider than the text is scaled down, if the document has loaded graphicx.
LATEX_SHRINK_TEMPLATE = r"""{\setlength{\tabcolsep}{4pt}\sbox0{%%
%s}%%
\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi
\noindent\usebox0}
"""


def bootstrap_differences(
    result: Result, baseline: Result, metrics: Sequence[str]
) -> list[Difference]:
    """Return `result` minus `baseline` for `metrics`, with paired percentile bootstrap intervals.

    Pooled sets are resampled separately, since their scores are averaged. The seed is fixed, so
    tables are reproducible. With fewer than two common images, the list is empty.
    """
    pairs = [(result, baseline)]
    if result.subsets:
        pairs = [(a, b) for a in result.subsets for b in baseline.subsets if a.set == b.set]
    comparisons = [
        (a, b, stems)
        for a, b in pairs
        if (stems := [stem for stem in a.bootstrap_terms if stem in b.bootstrap_terms])
    ]
    count = sum(len(stems) for _, _, stems in comparisons)
    if count < 2:
        return []
    rng = np.random.default_rng(0)
    differences = average_scores(
        [_resample_differences(*comparison, rng) for comparison in comparisons]
    )
    intervals = []
    for metric in metrics:
        observed, resampled = differences[metric][0], differences[metric][1:]
        values = np.array([observed, *np.nanpercentile(resampled, [2.5, 97.5])]).tolist()
        intervals.append(
            Difference(result.set, result.method, baseline.method, count, metric, *values)
        )
    return intervals


def read_published(
    path: StrPath | None,
    evaluator: Evaluator,
    sets: Sequence[str],
    pools: Mapping[str, Sequence[str]],
) -> tuple[list[PublishedResult], list[str]]:
    """Return the published scores for `sets` and `pools`, and notes on unused sets and columns."""
    if path is None:
        return [], []
    header, lines = _read_csv(Path(path))
    metrics = CLASS_METRICS if evaluator.overlap_metric in CLASS_METRICS else ALL_METRICS
    columns = {name: header.index(name.lower()) for name in metrics if name.lower() in header}
    if not (columns and "method" in header and ("set" in header or len(sets) == 1)):
        raise UserError(
            f"{path} needs a header row with comma-separated column names, "
            f"such as: Method,Set,{','.join(evaluator.main_columns)}"
        )
    means: dict[tuple[str, str], dict[str, float]] = {}
    for line_number, cells in lines:
        location = f"{path}, line {line_number},"
        if len(cells) != len(header):
            raise UserError(f"{location} has {len(cells)} cells, not {len(header)}. Fix that line.")
        row = dict(zip(header, cells, strict=True))
        if (key := (row["method"], row.get("set", sets[0]))) in means:
            raise UserError(f"{location} repeats {key[0]} on {key[1]}. Keep one of the two lines.")
        texts = {name: cells[index] for name, index in columns.items()}
        means[key] = {
            metric: _parse_score(text, metric, location)
            for metric, text in texts.items()
            if text not in EMPTY_CELL_VALUES
        }

    for method in dict.fromkeys(method for method, _ in means):
        for name, set_names in pools.items():
            if all((method, set_name) in means for set_name in set_names):
                means.setdefault(
                    (method, name),
                    average_scores([means[method, set_name] for set_name in set_names]),
                )
    rows = [PublishedResult(*key, mean) for key, mean in means.items() if key[1] in (*sets, *pools)]
    if not rows:
        raise UserError(f"{path} has no line for {', '.join(sets)}. Use the same set names.")
    used = {"method", "set", "", *CSV_METADATA_COLUMNS, *map(str.lower, columns)}
    unused = {
        "sets": list(dict.fromkeys(name for _, name in means if name not in (*sets, *pools))),
        "columns": [title for title in header if title not in used],
    }
    notes = [
        f"Published {kind} that are not shown: {', '.join(names)}."
        for kind, names in unused.items()
        if names
    ]
    return rows, notes


@dataclass(frozen=True)
class RankedRow:
    source: Result | PublishedResult
    scores: dict[str, NumberCell]

    @property
    def label(self) -> str:
        return self.source.method + (DAGGER if isinstance(self.source, PublishedResult) else "")


def get_number_format(metric: str) -> str:
    return ".1f" if metric == "HCE" else ".2f" if metric in CLASS_METRICS else ".3f"


def format_metric_header(metric: str) -> str:
    return metric + ("↓" if metric in LOWER_IS_BETTER else "↑")


def rank_results(results: Results) -> dict[str, list[RankedRow]]:
    """Return each set's rows, published first, with the best and second-best scores marked."""
    sets = {}
    for name, measured in results.group_by_set().items():
        published = [row for row in results.published if row.set == name]
        sources: list[Result | PublishedResult] = [*published, *measured]
        rows = [
            RankedRow(source, _build_score_cells(source.mean, results.evaluator.columns))
            for source in sources
        ]
        # A method that skipped images which another has is not ranked.
        skipped = max(measured, key=lambda result: len(result.images)).missing
        comparable = [
            row
            for row in rows
            if not isinstance(row.source, Result) or row.source.missing == skipped
        ]
        for metric in results.evaluator.columns:
            _rank_rows(
                [row for row in comparable if not math.isnan(row.scores[metric].value)], metric
            )
        sets[name] = rows
    return sets


def build_score_table(results: Results, arrows: bool = True) -> Table:
    rows: list[list[Cell]] = [
        [name, row.label, _count_images(row.source)["scored"], *row.scores.values()]
        for name, ranked_rows in rank_results(results).items()
        for row in ranked_rows
    ]
    titles = map(format_metric_header if arrows else str, results.evaluator.columns)
    return Table(["Set", "Method", "Images", *titles], rows)


def build_class_tables(results: Results) -> list[Table]:
    """Return a per-class table for each set: IoU by method, or all scores of a single method."""
    tables = []
    for name, set_results in results.group_by_set().items():
        scores = {
            result.method: result.compute_class_scores()
            for result in set_results
            if isinstance(result, MulticlassResult)
        }
        columns = {f"{method} IoU": (method, "IoU") for method in scores}
        if len(scores) == 1:
            (method,) = scores
            columns = {key: (method, key) for key in ("IoU", "precision", "recall")}
        rows: list[list[Cell]] = [
            [
                class_name,
                *(
                    NumberCell(scores[method][class_name][key], ".2f")
                    for method, key in columns.values()
                ),
            ]
            for class_name in next(iter(scores.values()), ())
        ]
        title = "Class" if len(results.group_by_set()) == 1 else f"Class in {name}"
        if rows:
            tables.append(Table([title, *columns], rows))
    return tables


def select_main_differences(results: Results) -> list[Difference]:
    return [
        difference
        for difference in results.differences
        if difference.metric in results.evaluator.main_columns
    ]


def build_difference_cells(difference: Difference) -> tuple[NumberCell, NumberCell, NumberCell]:
    spec = "+" + get_number_format(difference.metric)
    cell = NumberCell(difference.difference, spec, best=difference.low > 0 or difference.high < 0)
    return cell, NumberCell(difference.low, spec), NumberCell(difference.high, spec)


def format_difference_title(results: Results) -> str:
    baseline = escape_unprintable(results.differences[0].baseline)
    return f"Differences from {baseline}, marked where the 95% paired bootstrap interval excludes 0"


def build_difference_table(results: Results) -> Table:
    rows: list[list[Cell]] = [
        [difference.set, difference.method, difference.metric, *build_difference_cells(difference)]
        for difference in select_main_differences(results)
    ]
    return Table(["Set", "Method", "Metric", "Difference", "From", "To"], rows)


def collect_footnotes(results: Results) -> list[str]:
    return [PUBLISHED_NOTE, *results.notes] if results.published else list(results.notes)


def as_text(results: Results) -> str:
    """Return the tables of `results` as plain text."""
    parts = [
        table.to_text()
        for table in (*build_class_tables(results), build_score_table(results, arrows=False))
    ]
    if results.differences:
        parts.append(
            f"{format_difference_title(results)}\n{build_difference_table(results).to_text()}"
        )
    notes = [*map(escape_unprintable, collect_footnotes(results)), _format_protocol_note(results)]
    return "\n".join([*parts, *notes])


def as_markdown(results: Results) -> str:
    """Return the tables of `results` as Markdown."""
    parts = [
        table.to_markdown() for table in (build_score_table(results), *build_class_tables(results))
    ]
    if results.differences:
        parts += [escape_markdown(format_difference_title(results)) + ":\n"]
        parts += [build_difference_table(results).to_markdown()]
    notes = (*collect_footnotes(results), results.evaluator.protocol)
    return "\n".join(parts + [escape_markdown(note) + "\n" for note in notes])


def as_csv(results: Results) -> str:
    """Return `results` as CSV, with one row per set and method and unrounded scores."""
    evaluator = results.evaluator
    classes = evaluator.label_schema.classes if isinstance(evaluator, MulticlassEvaluator) else ()
    header = ["Set", "Method", "Images", *evaluator.columns, "Skipped", "Resized"]
    header += [f"IoU {name}" for name in classes]
    if results.published:
        header.append("Published")
    rows = []
    for name, ranked_rows in rank_results(results).items():
        for row in ranked_rows:
            source = row.source
            counts = _count_images(source)
            cells: list[Cell] = [name, source.method, counts["scored"]]
            cells += [*row.scores.values(), counts["missing"], counts["resized"]]
            if isinstance(source, MulticlassResult):
                cells += [
                    NumberCell(scores["IoU"]) for scores in source.compute_class_scores().values()
                ]
            else:
                cells += [""] * len(classes)
            if results.published:
                cells.append("no" if isinstance(source, Result) else "yes")
            rows.append(cells)
    return Table(header, rows).to_csv()


def as_latex(results: Results) -> str:
    """Return the tables of `results` as LaTeX, for the `booktabs` package."""
    comments = [
        r"Needs \usepackage{booktabs}. With graphicx too, it shrinks to the width of the text.",
        "The best score is bold, and the second best is underlined.",
        *textwrap.wrap(results.evaluator.protocol, 96),
        *results.notes,
    ]
    sets, metrics = list(results.group_by_set()), results.evaluator.main_columns
    note = PUBLISHED_NOTE if results.published else ""
    text = "".join(f"% {escape_unprintable(line)}\n" for line in comments)
    text += _format_latex_tabular(sets, metrics, _build_score_rows(results), note)
    if results.differences:
        compared_sets = list(dict.fromkeys(difference.set for difference in results.differences))
        table = _format_latex_tabular(
            compared_sets,
            metrics,
            _build_difference_rows(results),
            format_difference_title(results),
        )
        text += f"\n\\medskip\n{table}"
    return text


def _resample_differences(
    result: Result, baseline: Result, stems: list[str], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each metric's observed difference, followed by its difference in every resample."""
    count = len(stems)
    terms = [
        np.array([source.bootstrap_terms[stem] for stem in stems], float)
        for source in (result, baseline)
    ]

    def compute_differences(weights: np.ndarray) -> dict[str, np.ndarray]:
        scores, baseline_scores = (
            result.compute_scores_from_terms(weights @ rows / count) for rows in terms
        )
        return {name: scores[name] - baseline_scores[name] for name in scores}

    probabilities = np.full(count, 1 / count)
    batches = [compute_differences(np.ones((1, count)))] + [
        compute_differences(rng.multinomial(count, probabilities, BOOTSTRAP_BATCH_SIZE))
        for _ in range(BOOTSTRAP_RESAMPLES // BOOTSTRAP_BATCH_SIZE)
    ]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _read_csv(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the lowercase header, and the non-empty rows with their line numbers."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [[cell.strip() for cell in row] for row in csv.reader(file)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} cannot be read. Save it as CSV, in UTF-8.") from error
    (_, header), *lines = [line for line in enumerate(rows, 1) if any(line[1])] or [(0, [])]
    return [title.lower().rstrip("↑↓ ") for title in header], lines


def _parse_score(text: str, metric: str, location: str) -> float:
    # The E-measure can slightly exceed 1.
    max_value = math.inf if metric == "HCE" else 100 if metric in CLASS_METRICS else 1.01
    try:
        if 0 <= (value := float(text)) <= max_value and math.isfinite(value):
            return value
    except ValueError:
        pass
    example = "1016" if metric == "HCE" else "79.1" if metric in CLASS_METRICS else "0.791"
    raise UserError(
        f"{location} has an invalid {metric}: {text}. Use a value like {example}, or omit it."
    )


def _build_score_cells(mean: dict[str, float], columns: tuple[str, ...]) -> dict[str, NumberCell]:
    return {name: NumberCell(mean.get(name, math.nan), get_number_format(name)) for name in columns}


def _rank_rows(rows: list[RankedRow], metric: str) -> None:
    """Mark the best and second-best `metric`. Scores that are equal after rounding tie."""
    if len(rows) > 1:
        rounded = [float(str(row.scores[metric])) for row in rows]
        ranking = sorted(set(rounded), reverse=metric not in LOWER_IS_BETTER)
        for row, rank in zip(rows, map(ranking.index, rounded), strict=True):
            row.scores[metric] = replace(row.scores[metric], best=rank == 0, second=rank == 1)


def _count_images(source: object) -> dict[str, NumberCell]:
    """Count the scored, missing and resized images. A published row has NaN for each."""
    if not isinstance(source, Result):
        return dict.fromkeys(("scored", "missing", "resized"), NumberCell(math.nan, "d"))
    stems = {"scored": source.images, "missing": source.missing, "resized": source.resized}
    return {key: NumberCell(len(names), "d") for key, names in stems.items()}


def _format_protocol_note(results: Results) -> str:
    evaluator = results.evaluator
    if not isinstance(evaluator, BinaryEvaluator):
        return "In percent, as mmseg's IoUMetric."
    sentences = ["DIS5K protocol."]
    if lower := [name for name in evaluator.columns if name in LOWER_IS_BETTER]:
        sentences.append(f"Lower is better for {' and '.join(lower)}.")
    if {"IoU", "Dice"} & set(evaluator.columns):
        sentences.append(
            f"IoU and Dice are of all pixels, at the threshold {evaluator.threshold:g}."
        )
    return " ".join(sentences)


def _build_score_rows(results: Results) -> list[list[LatexRow]]:
    """Return the group of published rows, then the group of measured rows."""
    groups: dict[bool, dict[str, dict[tuple[str, str], NumberCell]]] = {True: {}, False: {}}
    for name, ranked_rows in rank_results(results).items():
        for row in ranked_rows:
            cells_by_key = groups[isinstance(row.source, PublishedResult)].setdefault(row.label, {})
            cells_by_key |= {(name, metric): number for metric, number in row.scores.items()}
    return [list(group.items()) for group in groups.values() if group]


def _build_difference_rows(results: Results) -> list[list[LatexRow]]:
    groups: dict[str, list[dict[tuple[str, str], NumberCell]]] = {}
    for difference in select_main_differences(results):
        rows = groups.setdefault(difference.method, [{}, {}, {}])
        for cells_by_key, number in zip(rows, build_difference_cells(difference), strict=True):
            cells_by_key[difference.set, difference.metric] = number
    bounds = "interval from", "interval to"
    return [list(zip((name, *bounds), rows, strict=True)) for name, rows in groups.items()]


def _format_latex_tabular(
    sets: list[str], metrics: Sequence[str], groups: list[list[LatexRow]], note: str
) -> str:
    block_count = math.ceil(len(sets) / max(MAX_LATEX_COLUMNS // len(metrics), 1))
    sets_per_block = math.ceil(len(sets) / block_count)
    lines = [rf"\begin{{tabular}}{{l{'r' * sets_per_block * len(metrics)}}}"]
    for first in range(0, len(sets), sets_per_block):
        lines += _format_latex_block(sets[first : first + sets_per_block], metrics, groups)
    table = LATEX_SHRINK_TEMPLATE % "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])
    return table + (
        f"\\par\\noindent{{\\footnotesize {format_latex_cell(note)}\\par}}\n" if note else ""
    )


def _format_latex_block(
    sets: list[str], metrics: Sequence[str], groups: list[list[LatexRow]]
) -> list[str]:
    width = len(metrics)
    titles = (rf" & \multicolumn{{{width}}}{{c}}{{{format_latex_cell(name)}}}" for name in sets)
    rules = (rf"\cmidrule(lr){{{2 + i * width}-{1 + (i + 1) * width}}}" for i in range(len(sets)))
    lines = [r"\toprule", "".join(titles) + r" \\", " ".join(rules)]
    lines.append(
        format_latex_row(["Method", *list(map(format_metric_header, metrics)) * len(sets)])
    )
    for group in groups:
        lines.append(r"\midrule")
        for label, cells_by_key in group:
            keys = [(name, metric) for name in sets for metric in metrics]
            cells: list[Cell] = [cells_by_key.get(key, NumberCell(math.nan)) for key in keys]
            lines.append(format_latex_row([label, *cells]))
    return lines
