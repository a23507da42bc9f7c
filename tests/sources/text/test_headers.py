import pytest

import sparkfeat as sf
from sparkfeat.columns.parsing import TextOptions
from sparkfeat.sources.text.csv import find_dialect, header_is_data


@pytest.mark.parametrize(
    ("content", "wanted", "sql", "is_data"),
    [
        ("1,2,3\n4,5,6", [], "SELECT 1, * FROM input", True),
        ("a,2024-01-31\nb,2024-02-01", [], "", True),
        ("red,small\nblue,small", [], "", True),
        ("1,1193,5\n1,661,3", ["5"], "", True),
        ("1.5,yes\n2.5,yes", ["yes"], "", True),
        ("a,b\na,1", ["a"], "", False),
        ("0,1,2\n4,5,6", ["1"], "", False),
        ("country,2019,2024\nNL,1,2", ["country"], "", False),
        ("country,2019,2024\nNL,1,2", [], "SELECT Country AS c FROM input", False),
        ("country,2019,2024\nNL,1,2", ["2024"], "", False),
    ],
)
def test_a_header_is_told_from_a_row_of_values(content, wanted, sql, is_data, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    assert header_is_data(find_dialect(tmp_path / "t.csv", wanted, TextOptions()), wanted, sql) == is_data


@pytest.mark.parametrize("sep", ["", r"\t", r"\s+", "\n", 1])
def test_a_separator_is_plain_text(sep):
    with pytest.raises(sf.SparkfeatError, match="sep must be one or more characters"):
        TextOptions(sep=sep)
