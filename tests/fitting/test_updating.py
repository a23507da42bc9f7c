import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.statistics import keys
from sparkfeat.torch import FeatureEmbedding, TabularMLP, load_run, save_run
from tests.helpers import fit, update


def ids(fitted, values):
    return fitted.encode({"c": list(values)})["x_cat"][:, 0].tolist()


def test_known_values_keep_their_ids_and_new_ones_follow():
    first = fit([sf.Categorical("c")], {"c": list("aab")})
    second = update(first, {"c": list("bbbcdd")})
    assert (ids(first, "abcd"), ids(second, "abcd")) == ([3, 4, 2, 2], [3, 4, 6, 5])
    assert second.fits[0].statistics.counts.tolist() == [2, 4, 2, 1]
    assert second.decode("c", [5, 6]).tolist() == ["d", "c"]


@given(st.lists(st.lists(st.integers(0, 30), min_size=1), min_size=2, max_size=4), st.integers(1, 3), st.integers(1, 4))
def test_no_id_ever_changes_and_min_count_applies_to_each_update(days, min_count, partitions):
    fitted = fit([sf.Categorical("c", min_count=min_count)], {"c": days[0]})
    for day in days[1:]:
        before = fitted.decode("c", range(3, fitted.cardinalities["c"])).tolist()
        new = {value for value in day if day.count(value) >= min_count} - set(before)
        fitted = update(fitted, {"c": day}, partitions)
        after = fitted.decode("c", range(3, fitted.cardinalities["c"])).tolist()
        assert after == before + sorted(new, key=lambda value: (-day.count(value), str(value)))


def test_a_full_vocabulary_takes_none_and_warns():
    first = fit([sf.Categorical("c", max_size=3)], {"c": list("aab")})
    with pytest.warns(sf.SparkfeatWarning, match="'c' is at its max_size of 3, so it took 1 .* 'x'"):
        second = update(first, {"c": list("xyy")})
    with pytest.warns(sf.SparkfeatWarning, match="took none"):
        third = update(second, {"c": list("zzzz")})
    assert (ids(third, "abyxz"), third.fingerprint) == ([3, 4, 5, 2, 2], second.fingerprint)


def test_scaling_bins_and_classes_stay_and_their_columns_are_not_read():
    features = [sf.Categorical("c"), sf.Numeric("n"), sf.Bucketized("n", bins=2, name="b")]
    data = {"c": list("ab"), "n": [1, 3], "l": list("xy")}
    first = fit([*features, sf.Label("l", task="multiclass")], data)
    second = update(first, {"c": ["z"]})
    assert {k: v.tolist() for k, v in second.encode(data).items()} == {
        k: v.tolist() for k, v in first.encode(data).items()
    }
    assert second.cardinalities == {"c": 6, "b": 4}


def test_features_that_share_a_vocabulary_pool_their_new_values():
    features = [sf.Categorical("c", vocabulary="v", min_count=2)]
    features.append(sf.Sequence(sf.Categorical("s", vocabulary="v", min_count=2), count_in_full=True))
    second = update(fit(features, {"c": ["a"], "s": [["a"]]}), {"c": ["b", "c"], "s": [["b", "a"], None]})
    assert (second.decode("c", [3, 4]).tolist(), second.cardinalities) == (["a", "b"], {"c": 5, "s": 5})


@pytest.mark.parametrize(
    ("values", "message"),
    [([True], "fitted as int64, but now holds bool"), ([1.5], "holds 1.5"), (pa.array([], pa.int64()), "no rows")],
)
def test_data_that_cannot_extend_the_fit_is_refused(values, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        update(fit([sf.Categorical("c")], {"c": [1]}), {"c": values})


def test_the_limit_covers_old_and_new_values_together(monkeypatch):
    monkeypatch.setattr(keys, "MAX_KEYS", 5)
    with pytest.raises(sf.SparkfeatError, match="may hold 5 values"):
        update(fit([sf.Categorical("c")], {"c": [1, 2, 3]}), {"c": [4, 5, 6]})


FEATURES = [
    sf.Categorical("c", oov_buckets=5, vocabulary="v"),
    sf.Categorical("d", oov_buckets=2),
    sf.Sequence(sf.Categorical("s", oov_buckets=5, vocabulary="v")),
    sf.Cross(["c", "d"], buckets=7),
    sf.Numeric("n"),
    sf.Label("l", task="binary"),
]


def day(start, rows):
    numbers = list(range(start, start + rows))
    return {"c": numbers, "d": numbers, "s": [[n, -n] for n in numbers], "n": numbers, "l": [n % 2 for n in numbers]}


@pytest.mark.parametrize("options", [{}, {"dim": 3, "numeric": "piecewise", "sparse": True}])
@pytest.mark.filterwarnings("ignore:Column .* is unknown in")
def test_growing_changes_no_prediction_and_the_result_can_be_saved(options, tmp_path):
    first = fit(FEATURES, day(0, 4))
    update(update(first, day(2, 300)), day(900, 5)).save(tmp_path / "features")
    third = sf.FittedFeatures.load(tmp_path / "features")
    network = TabularMLP(first, hidden=[8], **options).eval()
    for weight in network.parameters():
        torch.nn.init.normal_(weight)
    grown, rows = network.grow(third), day(0, 1000)
    assert torch.equal(grown(third.encode(rows)), network(first.encode(rows)))
    assert [len(one.embedding.table("d")) for one in (network, grown)] == [4 + 4, 4 + 302 + 5]
    assert not {id(weight) for weight in grown.parameters()} & {id(weight) for weight in network.parameters()}
    save_run(tmp_path, grown, third)
    assert torch.equal(load_run(tmp_path)[0](third.encode(rows)), network(first.encode(rows)))


def test_growing_keeps_the_type_and_what_was_frozen():
    first = fit(FEATURES, day(0, 4))
    grown = FeatureEmbedding(first).double().requires_grad_(False).grow(update(first, day(4, 4)))
    assert {(weight.dtype, weight.requires_grad) for weight in grown.parameters()} == {(torch.float64, False)}


def test_only_descendants_can_grow_a_module():
    first = fit(FEATURES, day(0, 4))
    second, sibling = update(first, day(4, 4)), update(first, day(8, 9))
    for other in (first, sibling, fit(FEATURES, day(0, 8))):
        with pytest.raises(sf.SparkfeatError, match="do not descend"):
            FeatureEmbedding(second).grow(other)
