"""The loader on TFRecord files."""

import gzip

import hypothesis
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.tfrecord import write_table
from sparkfeat.torch import Loader
from tests.helpers import fit, joined
from tests.tfrecord.records import example, framed, write_records

FITTED = fit([sf.Numeric("n", scale="none")], {"n": [0.0, 4.0]})


@settings(max_examples=25)
@given(
    files=st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["ours", "plain", "gzip"])), min_size=1, max_size=4),
    padding=st.sampled_from([0, 1 << 20]),
    world_size=st.integers(1, 3),
)
@hypothesis.example(files=[(0, "gzip")], padding=0, world_size=1)
def test_ranks_see_each_record_once_and_resume(files, padding, world_size, tmp_path_factory):
    folder, total = tmp_path_factory.mktemp("records"), 0
    for name, (rows, form) in enumerate([*files, (3, "plain")]):
        numbers, total = range(total, total + rows), total + rows
        if form == "ours":
            write_table({"n": np.array(numbers), "pad": [bytes(padding)] * rows}, folder / str(name))
        else:
            content = framed(example({"n": [n], "pad": [bytes(padding)]}) for n in numbers)
            (folder / str(name)).write_bytes(gzip.compress(content, 1) if form == "gzip" else content)

    def loader(rank):
        return Loader(folder, FITTED, batch_size=4, shuffle=True, rank=rank, world_size=world_size, keep=["n"])

    ranks = [[batch["n"].tolist() for batch in loader(rank)] for rank in range(world_size)]
    assert len(set(map(len, ranks))) == 1
    assert sorted(n for batches in ranks for batch in batches for n in batch) == list(range(total))
    first, resumed = loader(0), loader(0)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(0)
    assert [batch["n"].tolist() for batch in resumed] == ranks[0][1:]


def test_a_column_is_a_list_or_a_scalar_as_its_feature_needs(tmp_path):
    fitted = fit([sf.Sequence(sf.Categorical("tags")), sf.Categorical("c")], {"tags": [["a", "b"]], "c": [7]})
    path = write_records(tmp_path / "a", [example({"tags": [b"b"], "c": [7]}), example({"tags": [b"a"], "c": []})])
    batch = joined(Loader(path, fitted))
    assert (batch["tags"].tolist(), batch["x_cat"].tolist()) == ([[4], [3]], [[3], [1]])


def test_a_missing_column_is_named_with_the_nearest(tmp_path):
    with pytest.raises(sf.SparkfeatError, match="Column 'n' is not in .*Did you mean 'N'"):
        Loader(write_records(tmp_path / "a", [example({"N": [1]})]), FITTED)


def test_a_file_damaged_after_it_was_counted_raises_in_the_loop(tmp_path):
    write_table({"n": np.arange(20_000)}, path := tmp_path / "a")
    loader, content = Loader(path, FITTED), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(sf.SparkfeatError, match=f"^{path}, record 10,"):
        list(loader)
    path.write_bytes(content[:100])
    with pytest.raises(sf.SparkfeatError, match="has changed"):
        list(loader)
