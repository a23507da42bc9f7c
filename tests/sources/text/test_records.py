"""The CSV tokenizer, against Python's own writer."""

import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from sparkfeat.sources.text.csv import Syntax

CELLS = st.text('ab ,;"\n\t\\é', max_size=6)
ROWS = st.lists(st.lists(CELLS, min_size=2, max_size=4), min_size=1, max_size=5)


def written(rows, sep, quoting):
    csv.writer(text := io.StringIO(), delimiter=sep, quoting=quoting, lineterminator="\n").writerows(rows)
    return text.getvalue()


def cells(cut):
    return [[cell or "" for cell in row] for row in cut.records.rows.to_pylist()]


@given(ROWS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_was_written_comes_back(rows, sep, quoting):
    cut = Syntax(sep, '"', '"', trim=quoting == csv.QUOTE_ALL).cut(written(rows, sep, quoting))
    assert (cells(cut), cut.rest, cut.strays) == (rows, "", [])


@given(ROWS, st.data())
def test_a_block_may_end_at_any_line(rows, data):
    text, syntax = written(rows, ",", csv.QUOTE_ALL), Syntax(",", '"', '"')
    end = data.draw(st.sampled_from([place + 1 for place, character in enumerate(text) if character == "\n"]))
    first = syntax.cut(text[:end])
    assert cells(first) + cells(syntax.cut(first.rest + text[end:])) == rows
