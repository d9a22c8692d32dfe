import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from fineseg.utils.tables import NumberCell, Table, format_latex_row

NAME = "<b>=1+1&_.png"
TABLE = Table(
    ["Name", "F↑"], [[NAME, NumberCell(0.98765, best=True)], ["a|b\n", NumberCell(5, ".1f")]]
)


def test_text():
    assert TABLE.to_text().splitlines() == [
        "Name               F↑",
        "<b>=1+1&_.png  *0.988",
        "a|b\\n             5.0",
    ]


def test_markdown():
    assert TABLE.to_markdown().splitlines() == [
        r"| Name              |        F↑ |",
        r"| ----------------- | --------: |",
        r"| \<b\>=1+1\&\_.png | **0.988** |",
        r"| a\|b\\n           |       5.0 |",
    ]


def test_latex():
    assert [format_latex_row(row) for row in (TABLE.header, *TABLE.rows)] == [
        r"Name & F$\uparrow$ \\",
        r"\textless{}b\textgreater{}=1+1\&\_.png & \textbf{0.988} \\",
        r"a\textbar{}b\textbackslash{}n & 5.0 \\",
    ]


def test_html():
    assert '<td>&lt;b&gt;=1+1&amp;_.png</td><td class="number"><b>0.988</b></td>' in TABLE.to_html()


def test_csv_keeps_precision_and_escapes_formulas():
    table = Table(
        ["=A1", "n"],
        [[NAME, NumberCell(-0.98765)], [" @x", NumberCell(1)], ["-1+1", NumberCell(2)]],
    )
    assert list(csv.reader(io.StringIO(table.to_csv()))) == [
        ["'=A1", "n"],
        [NAME, "-0.98765"],
        ["' @x", "1"],
        ["'-1+1", "2"],
    ]


@settings(derandomize=True, deadline=None)
@given(st.text("a \t\r\n\\|&%{}<>=+\"',", min_size=1))
def test_cell_text_cannot_change_table_shape(text):
    table = Table(["a", "b"], [[text, "x"]])
    (_, (field, last)) = csv.reader(io.StringIO(table.to_csv(), newline=""))
    assert (field, last) in [(text, "x"), ("'" + text, "x")]
    assert not field.lstrip().startswith(("=", "+"))
    *_, row = table.to_markdown().splitlines()
    assert row.replace("\\\\", "").replace("\\|", "").count("|") == 3
    row = format_latex_row(table.rows[0]).replace(r"\&", "").replace(r"\%", "")
    assert (row.count("&"), row.count("%"), row.count("\\\\")) == (1, 0, 1)
    assert table.to_html().count("<") == Table(["a", "b"], [["", "x"]]).to_html().count("<")
