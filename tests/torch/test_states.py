"""A loader's state knows the rows that it was saved on."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.tfrecord import write_table
from sparkfeat.torch import Loader
from tests.helpers import GOLDEN, fit, write_parquet
from tests.torch.numbered import FITTED, rows_of

RAW = GOLDEN / "v5" / "raw-states"
TABLE = pa.table({"row": range(9), "shop": list("abcabcabc"), "price": [n / 2 for n in range(9)]})
SOURCES = {
    "parquet": RAW / "parquet",
    "tfrecord": RAW / "rows.tfrecord",
    "table": TABLE,
    "dictionary": TABLE.set_column(1, "shop", TABLE["shop"].dictionary_encode()),
}


@pytest.mark.parametrize("file", [RAW / "version-2.json", GOLDEN / "v6" / "loader-states.json"], ids=["2", "3"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_stored_state_of_raw_rows_resumes(file, source):
    stored = json.loads(file.read_text())[source]
    fitted = sf.FittedFeatures.load(RAW / "features")
    options = {"batch_size": 2, "shuffle": True, "seed": 3, "keep": ["row"]}
    loader = Loader(SOURCES[source], fitted, **options)
    loader.load_state_dict(stored["state"])
    assert [batch["row"].tolist() for batch in loader] == stored["remaining_rows"]
    with pytest.raises(sf.SparkfeatError, match="The state was saved with"):
        Loader(TABLE[1:], fitted, **options).load_state_dict(stored["state"])


def test_a_state_is_refused_after_categories_are_renamed():
    frame = pd.DataFrame({"y": pd.Categorical(["no", "yes", "no"])})
    fitted = fit([sf.Categorical("y")], frame)
    state = Loader(frame, fitted).state_dict()
    renamed = frame.assign(y=frame.y.cat.rename_categories(["yes", "no"]))
    with pytest.raises(sf.SparkfeatError, match="saved with data="):
        Loader(renamed, fitted).load_state_dict(state)


@pytest.mark.parametrize("name", ["rows.parquet", "rows.tfrecord"])
def test_a_state_follows_the_content_of_a_file_and_not_its_footer_or_its_place(tmp_path, name):
    def loader(folder, numbers):
        path = tmp_path / folder / name
        if name == "rows.parquet":
            write_parquet(path, {"n": numbers}, compression="none", use_dictionary=False)
        else:
            write_table(pa.table({"n": numbers}), path)
        return Loader(path, FITTED, batch_size=10_000)

    numbers = np.arange(20_000)
    first = loader("first", numbers)
    next(iter(first))
    copy = loader("copy", numbers)
    copy.load_state_dict(first.state_dict())
    assert rows_of(copy) == [numbers[10_000:].tolist()]

    numbers[[9_999, 10_000]] = 10_000, 9_999
    with pytest.raises(sf.SparkfeatError, match="saved with data="):
        loader("swapped", numbers).load_state_dict(first.state_dict())


@pytest.mark.filterwarnings("ignore:.*too large to mix")
def test_a_state_holds_in_another_layout_unless_that_changes_the_windows():
    def loader(texts, memory_mb):
        table = {"n": np.arange(len(texts)), "text": texts}
        return Loader(table, FITTED, shuffle=True, keep=["text"], memory_mb=memory_mb)

    plain = pa.array(["a long text that every row has"] * 10_000)
    first, other = loader(plain, 512), loader(plain.dictionary_encode(), 512)
    next(rest := iter(first))
    other.load_state_dict(first.state_dict())
    assert rows_of(other) == rows_of(rest)
    with pytest.raises(sf.SparkfeatError, match="saved with row_sizes="):
        loader(plain.dictionary_encode(), 1).load_state_dict(loader(plain, 1).state_dict())
