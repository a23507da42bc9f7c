"""What a refit measures anew, and what it leaves as it was."""

import datetime
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf
from sparkfeat.extend import ColumnFeature, Numbers, SummariseNumbers, read_numbers
from tests.cases import CASES, ROWS
from tests.helpers import fit, refit

FEATURES = [
    sf.Categorical("item", min_count=2),
    sf.Categorical("user", max_size=50),
    sf.Categorical("user", max_size=0, oov_buckets=64, name="hashed"),
    sf.Cross(["item", "user"], buckets=100),
    sf.Text("title", max_length=2),
    sf.Numeric("price", scale="quantile"),
    sf.Bucketized("price", bins=4, name="band"),
    sf.Sequence(sf.Numeric("paid"), max_length=2),
    sf.Timestamp("at", parts=["month"]),
    sf.TargetEncoded("item", target="liked"),
    sf.GroupStats("item", column="price", stats=["count", "mean"]),
    sf.Label("liked", task="binary"),
    sf.Label("stars", task="regression"),
    sf.Weight("weight"),
]


def window(day, rows=2000):
    random = np.random.default_rng(day)
    items = random.integers(20 * day, 20 * day + 30, rows)
    return {
        "item": items.tolist(),
        "user": (100 * day + random.zipf(1.5, rows) % 300).tolist(),
        "title": [f"film {item}" for item in items],
        "price": (10 * day + random.normal(size=rows)).tolist(),
        "paid": [[float(day + row % 3)] * (1 + day) for row in range(rows)],
        "at": [datetime.date(2024, 1 + day, 1)] * rows,
        "liked": (random.random(rows) < (items % 10) / (10 + 10 * day)).tolist(),
        "stars": (day + random.normal(size=rows)).tolist(),
        "weight": [1.0 + day] * rows,
    }


@pytest.fixture(scope="module")
def monday():
    return sf.fit(FEATURES, window(0))


@pytest.fixture(scope="module")
def tuesday(monday, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuesday")
    sf.refit(monday, window(1)).save(folder)
    return sf.FittedFeatures.load(folder)


def test_the_rows_of_a_refit_have_not_drifted(monday, tuesday):
    assert len(sf.compare(monday, window(1)).drifted) > 10
    assert max(drift.psi for drift in sf.compare(tuesday, window(1)).features) < 1e-9


@pytest.mark.parametrize("options", [{"max_size": 2}, {"values": list("ab")}])
def test_common_values_that_found_no_room_in_a_refit_are_no_drift(options):
    rows = {"item": list("bcd") * 500}
    later = sf.refit(sf.fit([sf.Categorical("item", **options)], {"item": list("ab")}), rows, keep_for=1)
    assert sf.compare(later, rows).features[0].psi < 1e-9


def test_counts_are_those_of_the_window(tuesday):
    rows = window(1)
    ids = tuesday.encode(rows)["x_cat"]
    for column, name in enumerate(["item", "user"]):
        expected = np.bincount(ids[:, column], minlength=tuesday.cardinalities[name])
        assert tuesday.counts(name).tolist() == expected.tolist()
    assert "fitted on 2,000 rows." in tuesday._repr_html_()


def test_scaling_bins_and_hashes_stay(monday, tuesday):
    names = ["hashed", "item_x_user", "price", "band", "paid", "at", "liked", "stars"]
    before, after = monday.select(names), tuesday.select(names)
    assert after.fingerprint == before.fingerprint
    np.testing.assert_equal(after.encode(window(1, 10)), before.encode(window(1, 10)))
    grids = [[own.grids for own in fitted.layout.outputs if isinstance(own, Numbers)] for fitted in (monday, tuesday)]
    assert grids[0] == grids[1]


def test_target_encodings_and_group_statistics_are_those_of_a_new_fit(tuesday):
    rows = window(1)
    expected = sf.fit(FEATURES, rows).encode(rows)["x_num"][:, 1:]
    np.testing.assert_array_equal(tuesday.encode(rows)["x_num"][:, 1:], expected)


def test_the_mean_weight_is_that_of_the_window(tuesday):
    assert tuesday.layout.weights.mean == 2


def test_the_partitioning_and_a_second_refit_change_nothing(monday, tuesday):
    assert refit(monday, window(1), partitions=3).fingerprint == tuesday.fingerprint
    again = sf.refit(tuesday, window(1))
    assert again.fingerprint == tuesday.fingerprint
    assert again.layout.outputs == tuesday.layout.outputs


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
def test_a_refit_on_the_fitted_rows_changes_no_kind(case):
    fitted = sf.fit(CASES[case], ROWS)
    again = sf.refit(fitted, ROWS)
    assert again.fingerprint == fitted.fingerprint
    assert again._repr_html_() == fitted._repr_html_()
    np.testing.assert_equal(again.encode(ROWS), fitted.encode(ROWS))


def test_a_new_item_that_is_much_liked_gets_its_own_encoding_and_the_prior_moves():
    encoded = sf.TargetEncoded("item", target="liked", fold_by="row", smoothing=0, scale="none")
    fitted = sf.fit([encoded], {"item": ["old"] * 100, "liked": [0, 1] * 50, "row": list(range(100))})
    rows = {"item": ["new"] * 1000 + ["dull"] * 250, "liked": [1] * 1000 + [0] * 250, "row": list(range(1250))}
    batch = sf.refit(fitted, rows).encode({"item": ["new", "dull", "old"], "row": [None] * 3})
    assert batch["x_num"][:, 0].tolist() == pytest.approx([1, 0, 0.8])


def test_four_rows_a_day_pass_a_min_count_of_five_in_a_window_of_two_days():
    fitted = sf.fit([sf.Categorical("item", min_count=5)], {"item": ["a"] * 5})
    later = sf.refit(fitted, {"item": ["a", *["b"] * 4] * 2})
    assert later.encode({"item": ["a", "b"]})["x_cat"].tolist() == [[3], [4]]


def test_a_class_of_a_target_keeps_its_column_when_the_window_lacks_it():
    encoded = sf.TargetEncoded("item", target="size", fold_by="row", smoothing=0, scale="none")
    rows = {"item": ["a"] * 60, "row": list(range(60))}
    fitted = sf.fit([encoded], rows | {"size": ["L", "M", "S"] * 20})
    later = sf.refit(fitted, rows | {"size": ["M", "S", "S"] * 20})
    assert later.numeric_names == ["size_by_item_L", "size_by_item_M", "size_by_item_S"]
    assert later.encode({"item": ["a"], "row": [None]})["x_num"][0].tolist() == pytest.approx([0, 1 / 3, 2 / 3])
    with pytest.raises(sf.SparkfeatError, match="holds 'XL', which is not among the fitted classes"):
        sf.refit(fitted, rows | {"size": ["M", "S", "XL"] * 20})


def test_the_positive_class_of_a_target_stays_when_the_column_loses_its_order(tmp_path):
    encoded = sf.TargetEncoded("item", target="risk", fold_by="row", smoothing=0, scale="none")
    rows = pd.DataFrame({"item": "a", "row": range(60), "risk": ["low", "low", "high"] * 20})
    sf.fit([encoded], rows.assign(risk=pd.Categorical(rows.risk, ["low", "high"], ordered=True))).save(tmp_path)
    later = sf.refit(sf.FittedFeatures.load(tmp_path), rows)
    assert later.encode({"item": ["a"], "row": [None]})["x_num"].item() == pytest.approx(1 / 3)


def test_groups_that_were_spelled_as_text_are_not_refitted_from_numbers():
    fitted = sf.fit([sf.GroupStats("code", stats=["count"])], {"code": ["007", "008"]})
    with pytest.raises(sf.SparkfeatError, match="Column 'code' was fitted as text"):
        sf.refit(fitted, {"code": [7, 8]})


@pytest.mark.parametrize(
    ("label", "first", "fewer", "other"),
    [
        (sf.Label("y", task="multiclass"), list("abc"), ["c"], list("cd")),
        (sf.Label("y", task="binary"), list("ac"), ["c"], list("acd")),
        (sf.Label("y", task="multilabel"), [["a", "c"]], [["c"]], [["d"]]),
        (sf.Sequence(sf.Label("y", task="multiclass")), [["a", "c"]], [["c"]], [["d"]]),
    ],
)
def test_classes_keep_their_numbers_and_a_new_one_is_refused(label, first, fewer, other):
    fitted = sf.fit([label], {"y": first})
    assert sf.refit(fitted, {"y": fewer}).fingerprint == fitted.fingerprint
    with pytest.raises(sf.SparkfeatError, match="holds 'd', which is not among the fitted classes"):
        sf.refit(fitted, {"y": other})
    with pytest.raises(sf.SparkfeatError, match="has 1 null"):
        sf.refit(fitted, {"y": [*fewer, [None] if isinstance(fewer[0], list) else None]})


def test_a_listed_class_may_first_come_in_a_refit():
    fitted = sf.fit([sf.Label("y", task="multiclass", classes=list("cba"))], {"y": list("ab")})
    rows = {"y": list("cca") * 200}
    later = sf.refit(fitted, rows)
    assert later.encode({"y": list("abc")})["y"].tolist() == [2, 1, 0]
    assert sf.compare(later, rows).drifted == []


@dataclass(frozen=True)
class Centred(ColumnFeature):
    """It reads the statistics as it encodes, and has no parameters."""

    kind = "centred"

    def check(self, type_):
        pass

    def request(self):
        return SummariseNumbers()

    def observe(self, values):
        return read_numbers(values, self.column)[:, None]

    def outputs(self, fit):
        return [Numbers((self.name,))]

    def encode(self, fit, values):
        return [(self.observe(values) - fit.statistics.distributions[0].mean).astype(np.float32)]


def test_a_custom_kind_encodes_as_before_and_gets_a_new_baseline():
    rows = {"price": list(range(1000, 2000))}
    later = sf.refit(sf.refit(sf.fit([Centred("price")], {"price": [1, 3]}), {"price": [50]}), rows)
    assert later.encode({"price": [5, 6]})["x_num"].tolist() == [[3], [4]]
    assert later.encode([{"price": 5}])["x_num"].tolist() == [[3]]
    assert sf.compare(later, rows).drifted == []


def test_arrays_keep_their_width_through_a_window_of_nulls():
    fitted = sf.fit([sf.Numeric("size", scale="minmax")], {"size": [[0, 0], [2, 4]]})
    empty = sf.refit(fitted, {"size": [None, None]})
    assert empty.encode({"size": [[1, 1]]})["x_num"].tolist() == [[0.5, 0.25]]
    assert sf.compare(empty, {"size": [[1, 1]] * 600}).drifted == ["size"]
    with pytest.raises(sf.SparkfeatError, match="Column 'size'"):
        sf.refit(empty, {"size": [[1, 2, 3]]})


def test_times_that_encode_would_refuse_are_refused():
    fitted = sf.fit([sf.Timestamp("at", parts=["hour"])], {"at": ["2024-07-01T16:00:00Z"]})
    with pytest.raises(sf.SparkfeatError, match="zone"):
        sf.refit(fitted, {"at": ["2024-07-01T16:00:00"]})


def test_text_files_are_read_as_for_the_fit(tmp_path):
    (tmp_path / "first.csv").write_text("item;price\na;1,5\nb;2,5\n")
    (tmp_path / "later.csv").write_text("item|price\nb|1.000\nc|3.000\n")
    features = [sf.Categorical("item"), sf.GroupStats("item", column="price", stats=["mean"], scale="none")]
    later = sf.refit(sf.fit(features, tmp_path / "first.csv"), tmp_path / "later.csv", sep="|")
    batch = later.encode({"item": ["b", "c"]})
    assert (batch["x_cat"].tolist(), batch["x_num"].tolist()) == ([[4], [3]], [[1000], [3000]])


def test_a_selection_is_refitted_from_its_own_columns(monday, tuesday):
    later = sf.refit(monday.select(["item"]), {"item": window(1)["item"]})
    assert later.fingerprint == tuesday.select(["item"]).fingerprint


def test_a_window_without_rows_or_without_a_column_is_refused():
    fitted = fit([sf.Categorical("item"), sf.Label("y", task="binary")], {"item": ["a", "b"], "y": [0, 1]})
    with pytest.raises(sf.SparkfeatError, match="has no rows"):
        sf.refit(fitted, {"item": [], "y": []})
    with pytest.raises(sf.SparkfeatError, match="Column 'y' is not in the data"):
        sf.refit(fitted, {"item": ["a"]})
