import json

import numpy as np
import pyarrow as pa
import pytest

from sparkfeat.io.text.totals import Endings, find_totals


def total_of(content, rows_a_task):
    """The row of totals, from tasks that report in reverse order."""
    lines, reports = [line.split(";") for line in content.split("|")], []
    for start in range(0, len(lines), rows_a_task):
        rows, endings = lines[start : start + rows_a_task], Endings()
        cells = [pa.array(column) for column in zip(*rows, strict=True)]
        endings.update(cells, np.array(rows).T != "", pa.array(["f"] * len(rows)), pa.array([start] * len(rows)))
        reports.insert(0, json.loads(json.dumps(endings.to_json())))
    return [";".join(ending.last_full_row) for ending in find_totals(reports).values()]


@pytest.mark.parametrize("rows_a_task", [1, 100])
@pytest.mark.parametrize(
    "total", ["Total;;1234", "TOTAL;1;2", ";Grand total:;3.5", "Sum;-;$1,200", "Summe;1.234,5;100%", "Gesamt (EUR);;3"]
)
def test_a_last_row_of_totals_is_found_above_blank_rows_and_footnotes(total, rows_a_task):
    assert total_of(f"a;x;1|b;;2|{total}|;;|Source: tills;;", rows_a_task) == [total]


@pytest.mark.parametrize("rows_a_task", [1, 100])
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
def test_a_category_called_total_is_data(content, rows_a_task):
    assert total_of(content, rows_a_task) == []
