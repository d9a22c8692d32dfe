"""The files that `score` and `test` write from their results."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fineseg import scoring
from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.io.output_writer import OutputWriter
from fineseg.scoring.results import Results
from fineseg.utils.tables import escape_unprintable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoreOutputs:
    """The requested output paths. Each field is the command option of the same name."""

    report: StrPath | None = None
    json: StrPath | None = None
    csv: StrPath | None = None
    markdown: StrPath | None = None
    latex: StrPath | None = None
    figure: StrPath | None = None
    figure_images: Sequence[str] = ()
    curves: StrPath | None = None

    def get_files(self) -> list[StrPath]:
        """Return the requested paths, apart from `curves`, which is a directory."""
        paths = self.report, self.json, self.csv, self.markdown, self.latex, self.figure
        return [path for path in paths if path]

    def check(self, writer: OutputWriter, set_names: Iterable[str], binary: bool = True) -> None:
        """Raise `UserError` unless every output can be written. Call it before scoring."""
        paths = self.get_files()
        if self.figure:
            from fineseg.scoring.figures import get_figure_format

            get_figure_format(self.figure)
        elif self.figure_images:
            raise UserError("--figure-images requires a figure. Add --figure FILE.")
        if self.curves:
            from fineseg.scoring.figures import NO_CURVES_MESSAGE, get_curve_paths

            if not binary:
                raise UserError(NO_CURVES_MESSAGE)
            paths += get_curve_paths(self.curves, set_names)
        writer.check(paths)

    def write(self, writer: OutputWriter, results: Results, workers: int | None = None) -> None:
        """Log the tables first, so that they are not lost if a file cannot be written."""
        logger.info(scoring.as_text(results))
        for path, content in self._render_files(results, workers):
            if isinstance(content, str):
                writer.write_text(path, content)
            else:
                writer.write_bytes(path, content)

    def _render_files(
        self, results: Results, workers: int | None
    ) -> Iterator[tuple[StrPath, str | bytes]]:
        for name in ("json", "markdown", "csv", "latex"):
            if path := getattr(self, name):
                yield path, getattr(scoring, f"as_{name}")(results)
        if self.report:
            yield self.report, scoring.as_html(results, workers)
        if self.figure:
            from fineseg.scoring.figures import get_figure_format, render_figure, select_figure_rows

            rows = select_figure_rows(results, self.figure_images)
            names = (escape_unprintable(f"{methods[0].set}/{stem}") for stem, methods in rows)
            logger.info("The figure shows %s", ", ".join(names))
            yield self.figure, render_figure(results, rows, get_figure_format(self.figure))
        if self.curves:
            from fineseg.scoring.figures import render_curve_files

            yield from render_curve_files(self.curves, results)
