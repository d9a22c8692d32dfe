"""Column selection, published scores, the LaTeX table and the comparison figure."""

import csv
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from fineseg.errors import UserError
from fineseg.scoring import as_csv, as_latex, as_text, score_methods, write_figure
from fineseg.scoring.figures import FALSE_POSITIVE, ErrorView, select_crop_box, select_figure_rows
from scoring.helpers import run_score_cli, save_images


def parse_latex_rows(text):
    """Return the first table's rows, keyed by their first cell."""
    lines = text.partition(r"\end{tabular}")[0].splitlines()
    rows = [line.removesuffix(r" \\").split(" & ") for line in lines if " & " in line]
    return {label: cells for label, *cells in rows}


def score_with_published(root_dir, text, **options):
    (root_dir / "papers.csv").write_bytes(
        text if isinstance(text, bytes) else text.encode("utf-8-sig")
    )
    return score_methods(
        root_dir / "preds", root_dir / "targets", published=root_dir / "papers.csv", **options
    )


def test_metrics_option_selects_and_orders_columns(root_dir, capsys):
    outputs = ("--csv", root_dir / "s.csv", "--json", root_dir / "s.json")
    run_score_cli(
        root_dir / "preds", root_dir / "targets", "--metrics", "cldice,HCE", "BIoU", *outputs
    )
    assert capsys.readouterr().out.split()[3:7] == ["clDice", "HCE", "BIoU", "TE1"]
    header, row, *_ = csv.reader((root_dir / "s.csv").read_text().splitlines())
    mean = json.loads((root_dir / "s.json").read_text())["results"][0]["mean"]
    assert header[3:7] == ["clDice", "HCE", "BIoU", "Skipped"]
    assert list(map(float, row[3:6])) == [mean[name] for name in header[3:6]]
    assert "maxF" in mean
    assert "mBA" not in mean


def test_latex_table_layout(root_dir):
    text = (
        "Method,Set,s,MAE,Year\r\nA&B,TE1,0.999,,2020\r\n\r\nA&B,TE2,0.001,0.5,\r\nC,VD,0.5,-,\r\n"
    )
    results = score_with_published(root_dir, text, metrics=["S", "MAE"], pools={"TE": []})
    latex = as_latex(results)
    rows = parse_latex_rows(latex)
    assert rows[""] == [rf"\multicolumn{{2}}{{c}}{{{name}}}" for name in ("TE1", "TE2", "TE")]
    assert rows["Method"] == [r"S$\uparrow$", r"MAE$\downarrow$"] * 3
    assert rows[r"A\&B$^\dagger$"] == [r"\textbf{0.999}", "--", "0.001", "0.500", "0.500", "--"]
    styles = {
        method: [re.match(r"\\?([a-z]*)", cell)[1] for cell in rows[method][:3]]
        for method in ("best", "middle", "worst")
    }
    assert styles == {
        "best": ["underline", "textbf", "textbf"],
        "middle": ["", "underline", "underline"],
        "worst": ["", "", ""],
    }
    assert rows["worst"][4] == f"{results.group_by_set()['TE'][2].mean['S']:.3f}"
    assert r"$^\dagger$ Published scores" in latex
    for fragment in ("A&B†", "sets that are not shown: VD", "columns that are not shown: year"):
        assert fragment in as_text(results)
    assert [row[-1] for row in csv.reader(io.StringIO(as_csv(results)))][:3] == [
        "Published",
        "yes",
        "no",
    ]


def test_csv_output_is_valid_published_input(root_dir):
    first = score_methods(root_dir / "preds", root_dir / "targets")
    second = score_with_published(root_dir, as_csv(first))
    assert [row.mean for row in second.published] == [result.mean for result in first.results]
    assert second.notes == first.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header row"),
        ("Method;Set;S\nA;TE1;0,5", "comma-separated column names"),
        ("Method,S\nA,0.5", "Method,Set,maxF"),
        ("Method,Set,S\nA,TE1,0,5", "line 2, has 4 cells"),
        ("Method,Set,S\nA,TE1,83.1", "invalid S: 83.1. Use a value like 0.791"),
        ("Method,Set,HCE\nA,TE1,nan", "invalid HCE: nan"),
        ("Method,Set,S\nA,TE1,0.5\nA,TE1,0.6", "line 3, repeats A on TE1"),
        ("Method,Set,S\nA,te1,0.5", "no line for TE1, TE2"),
        (b"Method,Set,S\n\xe9,TE1,0.5", "in UTF-8"),
    ],
)
def test_invalid_published_csv_raises(root_dir, text, message):
    with pytest.raises(UserError, match=message):
        score_with_published(root_dir, text)


def test_figure_row_selection(root_dir):
    target = np.asarray(Image.open(root_dir / "targets/TE2/gt/2#a.b.png"))
    save_images(root_dir / "preds/middle/TE2", {"2#a.b": ~target})
    results = score_methods(root_dir / "preds", root_dir / "targets", pools={"TE": []})
    (stem, set_results), *rest = select_figure_rows(results, [])
    assert (stem, [result.set for result in set_results], len(rest)) == ("2#a.b", ["TE2"] * 3, 3)
    selected = select_figure_rows(results, ["5#a.b.png", "TE2/0#a.b"])
    assert [(stem, set_results[0].set) for stem, set_results in selected] == [
        ("5#a.b", "TE1"),
        ("0#a.b", "TE2"),
    ]
    for name, message in (("0#a.b", "Pass TE1/0#a.b or TE2/0#a.b"), ("cat", "no image named cat")):
        with pytest.raises(UserError, match=message):
            select_figure_rows(results, [name])


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (301, 203)])
def test_crop_contains_disagreement(shape):
    rng = np.random.default_rng(0)
    for _ in range(10):
        errors, (y, x) = np.zeros((2, *shape), np.uint8), rng.integers(shape)
        errors[:, : shape[0] // 2, : shape[1] // 2] = FALSE_POSITIVE
        errors[0, y, x] = FALSE_POSITIVE - errors[1, y, x]
        left, top, right, bottom = select_crop_box(
            [ErrorView(array, array, array, None) for array in errors]
        )
        assert 0 <= left <= x < right <= shape[1]
        assert 0 <= top <= y < bottom <= shape[0]


def test_figure_shows_each_column_and_crop(tmp_path):
    target = np.zeros((80, 80), np.uint8)
    target[:, :40] = 255
    wrong = target.copy()
    wrong[50:, 50:] = 255
    save_images(tmp_path / "set/im", {"a": np.full((80, 80, 3), (0, 0, 255), np.uint8)})
    for directory, array in (("set/gt", target), ("preds/right", target), ("preds/wrong", wrong)):
        save_images(tmp_path / directory, {"a": array})
    write_figure(tmp_path / "f.png", score_methods(tmp_path / "preds", tmp_path / "set"))
    figure = Image.open(tmp_path / "f.png").convert("RGB")
    columns = [figure.width * (column + 0.2) / 4 for column in range(4)]
    full, crop = ([figure.getpixel((x, figure.height * y)) for x in columns] for y in (0.3, 0.8))
    blue, black, white = (0, 0, 255), (0, 0, 0), (255, 255, 255)
    assert (full, crop) == ([blue, white, white, white], [blue, black, black, white])
