"""Every accumulator gives one result, however its rows are split and its Arrow forms are cut and ordered."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkfeat.columns.keys import read_keys
from sparkfeat.statistics.base import KeyedStatistic, sum_by
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.statistics.numbers import SummariseNumbers
from sparkfeat.statistics.simple import CountCells, CountRows, FindExtremes, NoteOrder, NoteSpellings, Tally, counted

TEXTS = st.sampled_from([None, "a", "b", "007", "01", "5.0", "NA", "null"])
CASES = {
    CountRows(): (st.booleans(), lambda values: Tally(len(values), sum(values), values.count(False), any(values))),
    SummariseNumbers([0.5]): (st.floats(-1e9, 1e9) | st.just(np.nan), lambda values: np.array(values)[:, None]),
    CountKeys("v", max_size=3): (TEXTS, lambda values: read_keys(pa.array(values, pa.string()), "c")),
    FindExtremes(): (st.floats(), np.array),
    CountCells(most=3): (st.integers(0, 9), lambda values: {"digits": counted(np.array(values))}),
    NoteOrder("c"): (st.sampled_from("cab"), lambda _: pa.array(pd.Categorical([], list("cab"), ordered=True))),
    NoteSpellings(): (TEXTS, lambda values: {"c": read_keys(pa.array(values, pa.string()), "c")[0]}),
}


def gathered(statistic, parts, measure):
    merged = statistic.accumulator(1)
    for part in parts:
        accumulator = statistic.accumulator(1)
        accumulator.update(0, measure(part))
        form = accumulator.to_arrow()
        for row in reversed(range(len(form))):
            merged.merge(form.slice(row, 1))
    if not isinstance(statistic, KeyedStatistic):
        return merged.fields(0)
    selection = statistic.selection(1)
    selection.update(sum_by(["key"], [merged.to_arrow()]))
    return selection.totals(0), selection.vocabulary.keys.to_pylist(), selection.counts(0).tolist()


@pytest.mark.parametrize("statistic", CASES, ids=lambda statistic: type(statistic).__name__)
@given(data=st.data())
def test_merging_parts_equals_one_update(statistic, data):
    values, measure = CASES[statistic]
    parts = data.draw(st.lists(st.lists(values, min_size=1, max_size=6), min_size=1, max_size=4))
    whole = [value for part in parts for value in part]
    assert gathered(statistic, parts[::-1], measure) == gathered(statistic, [whole], measure)
