import statistics

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from tests.helpers import fit

STATS = ["count", "frequency", "mean", "std", "min", "max"]
NUMBERS = st.floats(-(2.0**100), 2.0**100, width=32) | st.floats(1.7e9, 1.7e9 + 1e-3) | st.none()


@given(st.lists(st.tuples(st.sampled_from(["a", "b", None]), NUMBERS)), st.integers(1, 4))
def test_the_statistics_are_those_of_exact_arithmetic_whatever_the_partitioning(pairs, partitions):
    keys, numbers = zip(*pairs, ("a", 1.7e9), strict=True)
    feature = sf.GroupStats("key", column="n", stats=STATS, scale="none")
    fitted = fit([feature], {"key": keys, "n": numbers}, partitions)
    assert fitted.fingerprint == fit([feature], {"key": keys[::-1], "n": numbers[::-1]}).fingerprint

    everything = [number for number in numbers if number is not None]
    for key in ["a", "b", None, "unseen"]:
        own = [number for other, number in zip(keys, numbers, strict=True) if other == key and number is not None]
        own = own or everything
        deviation = statistics.stdev(own) if len(own) > 1 else 0
        expected = [keys.count(key), keys.count(key) / len(keys), statistics.mean(own), deviation, min(own), max(own)]
        np.testing.assert_allclose(fitted.encode({"key": [key]})["x_num"][0], expected, rtol=2e-7, atol=1e-44)


def test_standard_scaling_by_two_keys_equals_pandas(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"a": random.integers(0, 4, 300), "b": random.choice(["x", "y"], 300), "n": random.normal(size=300)}
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    fitted = sf.fit(
        [sf.GroupStats(["a", "b"], column="n", stats=["count", "mean", "deviation"])], tmp_path / "rows.csv"
    )
    plain = pd.concat([rows.groupby(["a", "b"])["n"].transform(name) for name in ("count", "mean", "std")], axis=1)
    np.testing.assert_allclose(
        fitted.encode(rows[["a", "b"]])["x_num"], (plain - plain.mean()) / plain.std(), atol=1e-6
    )


def test_a_group_that_was_cut_is_unseen_but_still_counts_among_all_the_rows():
    feature = sf.GroupStats("key", column="n", stats=["frequency", "max"], scale="none", min_count=2)
    batch = fit([feature], {"key": list("aabc"), "n": [1, 2, 9, 0]}).encode({"key": ["a", "c"]})
    assert batch["x_num"].tolist() == [[0.5, 2], [0, 9]]


@pytest.mark.parametrize(
    "other", [sf.Label("y", task="binary"), sf.TargetEncoded("key", target="y", fold_by="id", name="t")]
)
def test_a_label_is_refused(other):
    with pytest.raises(sf.SparkfeatError, match="reads the label 'y'.*Use TargetEncoded"):
        fit([sf.GroupStats("key", column="y", stats=["mean"]), other], {"key": ["a"], "y": [1], "id": [1]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stats": ["mean"]}, "needs a column="),
        ({"stats": ["median"]}, "stats must be one of"),
        ({"stats": ["mean"], "column": "key"}, "'key' must hold numbers"),
        ({"stats": ["count"], "scale": "robust"}, "scale must be one of"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit([sf.GroupStats("key", **options)], {"key": ["a"]})
