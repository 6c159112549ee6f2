import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from lowkey.console import printable
from lowkey.files import unescaped, write_csv


def written(text):
    write_csv(file := io.StringIO(), ["cell"], [[text]])
    return list(csv.reader(io.StringIO(file.getvalue())))[1][0]


@given(st.text("'\\=+-@ \t\r\n\0\x1b\x9b\udce9x1btu.é"))
def test_a_cell_is_inert_and_reads_back_unchanged(text):
    cell = written(text)
    assert unescaped(cell) == text and printable(cell) == cell
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) or float(cell) == float(text)


def test_only_what_could_be_obeyed_is_marked():
    plain = ["-1", "+0.5", "a-b", r"img\x1b.png", "é"]
    assert list(map(written, plain)) == plain
    assert list(map(written, ["-1+A1", "a\x1b[2J"])) == ["'-1+A1", r"'a\x1b[2J"]
    assert unescaped("'s-Hertogenbosch") == "'s-Hertogenbosch"
