"""The CSV tokenizer, against Python's own writer and reader."""

import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from sparkfeat.sources.text.csv import Tokenizer

CELLS = st.text('ab ,;"\n\t\\é', max_size=6)
ROWS = st.lists(st.lists(CELLS, min_size=2, max_size=4), min_size=1, max_size=5)


def written(rows, sep, quoting):
    csv.writer(text := io.StringIO(), delimiter=sep, quoting=quoting, lineterminator="\n").writerows(rows)
    return text.getvalue()


def cells(split):
    return [[cell or "" for cell in row] for row in split.records.rows.to_pylist()]


@given(ROWS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_was_written_comes_back(rows, sep, quoting):
    split = Tokenizer(sep, '"', '"', trim=quoting == csv.QUOTE_ALL).split(written(rows, sep, quoting))
    assert (cells(split), split.rest, split.strays) == (rows, "", [])


@given(ROWS, st.data())
def test_a_block_may_end_at_any_line(rows, data):
    text, tokenizer = written(rows, ",", csv.QUOTE_ALL), Tokenizer(",", '"', '"')
    end = data.draw(st.sampled_from([place + 1 for place, character in enumerate(text) if character == "\n"]))
    first = tokenizer.split(text[:end])
    assert cells(first) + cells(tokenizer.split(first.rest + text[end:])) == rows


@given(st.text('a,"\n', max_size=12))
def test_any_text_is_read_or_refused_as_by_python_s_strict_reader(text):
    text += "\n"
    split = Tokenizer(",", '"', '"', trim=False).split(text)
    try:
        expected = [row or [""] for row in csv.reader(io.StringIO(text), strict=True)]
    except csv.Error:
        assert split.strays or split.rest
    else:
        assert (cells(split), split.rest, split.strays) == (expected, "", [])
