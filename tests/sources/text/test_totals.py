import re

import pytest

import sparkfeat as sf

FEATURES = [sf.Categorical("shop")]


@pytest.fixture
def rows_of(tmp_path):
    def fit(content):
        (file := tmp_path / "sales.csv").write_text("shop;till;sold\n" + content.replace("|", "\n"))
        return sf.fit(FEATURES, file).fits[0].statistics.rows

    return fit


@pytest.mark.parametrize(
    "total", ["Total;;1234", "TOTAL;1;2", ";Grand total:;3.5", "Sum;-;$1,200", "Summe;1.234,5;100%", "Gesamt (EUR);;3"]
)
def test_a_last_row_of_totals_is_found_above_blank_rows_and_footnotes(total, rows_of):
    with pytest.raises(sf.SparkfeatError, match=f"ends in a row of totals: {re.escape(repr(total))}"):
        rows_of(f"a;x;1|b;;2|{total}|;;|Source: tills;;")


@pytest.mark.parametrize("total", ["Total sales;;3", "All shops;;3", "Total;both;3"])
def test_a_less_plain_row_of_totals_is_found_if_it_adds_up(total, rows_of):
    with pytest.raises(sf.SparkfeatError, match="ends in a row of totals"):
        rows_of(f"a;x;1|b;;2|{total}")
    assert rows_of(f"a;x;1|b;;5|{total}") == 3


@pytest.mark.parametrize(
    "content",
    [
        "Total;x;1|a;;2|Total;;3",
        "a;;1|Total;;1|b;;2",
        "a;x;1|Total;x;1",
        "a;;1|Total;2024-01-31;1",
        "a;;1|Total Recall;;1",
        "a;;1|Total;;",
        "Total;;1",
        "a;;1|Total;;1" + "|b;;" * 21,
    ],
)
def test_a_category_called_total_is_data(content, rows_of):
    assert rows_of(content) == content.count("|") + 1
