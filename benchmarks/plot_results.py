"""Plot the main table of docs/results.md as accuracy against latency.

python benchmarks/plot_results.py
"""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
METRIC_COLUMNS = ("HRF IoU", "DAVIS wF", "CamVid mIoU")
FINESEG_COLOR, PUBLISHED_COLOR, BASELINE_COLOR = "#0b6bcb", "#777777", "#d9730d"


def parse_results_table(markdown: str) -> list[dict[str, str]]:
    lines = re.findall(r"^\| Model .*\n(?:\|.*\n)+", markdown, re.MULTILINE)[0].splitlines()
    titles, _, *rows = ([cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]


def parse_number(cell: str) -> float:
    return float(cell.split()[0].strip("*"))


def main() -> None:
    rows = parse_results_table((DOCS_DIRECTORY / "results.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(11, 3.6), dpi=110, layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(METRIC_COLUMNS)), METRIC_COLUMNS, strict=True):
        for row in (row for row in rows if row[metric]):
            name, point = row["Model"], (parse_number(row["Latency"]), parse_number(row[metric]))
            if re.search(r"_r\d+", name):
                color = PUBLISHED_COLOR
            else:
                color = FINESEG_COLOR if "_" in name else BASELINE_COLOR
            axes.plot(*point, "o", color=color, markersize=8)
            # A baseline's label goes below its point, so that nearby labels do not overlap.
            offset = (0, -17 if color == BASELINE_COLOR else 8)
            axes.annotate(name, point, offset, textcoords="offset points", ha="center", color=color)
        axes.set(title=metric, xlabel="latency, ms", xscale="log")
        axes.margins(0.35, 0.2)
        low, high = axes.get_xlim()
        axes.set_xticks(
            [tick for tick in (10, 20, 50, 100, 200, 500, 1000, 2000) if low < tick < high]
        )
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    figure.savefig(DOCS_DIRECTORY / "images" / "recipes.png")


if __name__ == "__main__":
    main()
