import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import FeatureEmbedding, Loader, TabularMLP
from tests.helpers import fit, write_parquet

FEATURES = [
    sf.Categorical("item", vocabulary="items"),
    sf.Sequence(sf.Categorical("history", vocabulary="items")),
    sf.Sequence(sf.Numeric("series", scale="none")),
]
FITTED = fit(FEATURES, {"item": [1, 2], "history": [[1, 2, 3], [1]], "series": [[1.0], [2.0]]})
ROWS = st.fixed_dictionaries(
    {
        "item": st.integers(0, 4),
        "history": st.none() | st.lists(st.none() | st.integers(0, 4), max_size=5),
        "series": st.none() | st.lists(st.floats(-9, 9), max_size=5),
    }
)


@pytest.mark.filterwarnings("ignore:.*of recent values")
@given(
    st.lists(ROWS, min_size=1, max_size=4), st.sampled_from(["mean", "sum", "max"]), st.sampled_from([None, "periodic"])
)
def test_a_pooled_row_is_the_same_in_any_batch(rows, pooling, numeric):
    torch.manual_seed(0)
    embed = FeatureEmbedding(FITTED, pooling=pooling, numeric=numeric)
    torch.nn.init.normal_(next(embed.tables.parameters()))  # The padding's row too.
    alone = torch.cat([embed(FITTED.encode([row])) for row in rows])
    torch.testing.assert_close(embed(FITTED.encode(rows)), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("pooling", "number"), [("mean", -2), ("sum", -4), ("max", -1)])
def test_pooling_agrees_with_embedding_bag(pooling, number):
    embed = FeatureEmbedding(FITTED, dim=3, pooling=pooling)
    batch = FITTED.encode({"item": [1, 1], "history": [[2, 3], []], "series": [[-1.0, -3.0], []]})
    bags = torch.nn.functional.embedding_bag(
        torch.tensor([4, 5]), embed.table("item"), torch.tensor([0, 2]), mode=pooling
    )
    torch.testing.assert_close(embed(batch)[:, 3:6], bags)
    assert embed(batch)[:, 6].tolist() == [number, 0]


def test_steps_come_with_their_mask():
    embed = FeatureEmbedding(FITTED, dim=3)
    batch = FITTED.encode({"item": [1, 1], "history": [[2, 3], [1]], "series": [[5.0], None]})
    values, mask = embed.steps(batch, "history")
    assert mask.tolist() == [[True, True], [True, False]]
    torch.testing.assert_close(values[mask], embed.table("item")[[4, 5, 3]])
    assert not values[~mask].any()
    assert [one.tolist() for one in embed.steps(batch, "series")] == [[[[5]], [[0]]], [[True], [False]]]
    with pytest.raises(sf.SparkfeatError, match="Did you mean 'history'"):
        embed.steps(batch, "histroy")


def test_the_mlp_refuses_a_sequence_of_labels():
    fitted = fit([sf.Numeric("n"), sf.Sequence(sf.Label("l", task="binary"))], {"n": [1], "l": [[0, 1]]})
    with pytest.raises(sf.SparkfeatError, match="'l' is a Sequence"):
        TabularMLP(fitted)


def test_the_loader_refuses_padding_past_its_memory_budget(tmp_path):
    fitted = fit([sf.Sequence(sf.Numeric("s"))], {"s": [[1.0]]})
    lists = pa.ListArray.from_arrays([0] + [100_000] * 100, np.zeros(100_000))
    with pytest.raises(sf.SparkfeatError, match="'s' would take 37 MiB.*limit is 8 MiB"):
        list(Loader(write_parquet(tmp_path / "a.parquet", {"s": lists}), fitted, memory_mb=8))


@pytest.mark.slow
def test_series_of_four_million_values_are_fitted_written_and_loaded(spark, tmp_path):
    random = np.random.default_rng(0)
    rows = [random.normal(5, 2, length).astype(np.float32) for length in (4_000_000, 3, 4_000_001)]
    write_parquet(tmp_path / "raw" / "a.parquet", {"s": rows})
    df = spark.read.parquet(str(tmp_path / "raw"))
    model = FeatureEncoder([sf.Sequence(sf.Numeric("s"))]).fit(df)
    write_dataset(model, df, tmp_path / "data")

    values = np.concatenate(rows).astype(np.float64)
    for path in ("data", "raw"):
        batches = list(Loader(tmp_path / path, model.fitted, batch_size=1, memory_mb=64))
        assert [batch["s_length"].item() for batch in batches] == list(map(len, rows))
        found = np.concatenate([batch["s"][0] for batch in batches])
        np.testing.assert_allclose(found, (values - values.mean()) / values.std(ddof=1), atol=1e-6)
