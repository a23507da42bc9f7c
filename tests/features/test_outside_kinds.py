"""A kind from outside the package is held to what it declares, and runs as its code now stands."""

import importlib
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import sparkfeat as sf
from sparkfeat.extend import ColumnFeature, Ids, Numbers, SummariseNumbers, read_numbers
from sparkfeat.spark import FeatureEncoder
from sparkfeat.torch import FeatureEmbedding
from tests.helpers import fit

IDS, NUMBERS = np.int64([2, 3]), np.float32([[0], [1]])
SOURCE = """
from dataclasses import dataclass
import numpy as np
from sparkfeat.extend import ColumnFeature, Ids

@dataclass(frozen=True)
class Constant(ColumnFeature):
    kind = "constant"
    def check(self, type_): pass
    def outputs(self, fit): return [Ids(self.name, table=self.name, cardinality=99, reserved=2)]
    def encode(self, fit, values): return [np.full(len(values), {})]
"""


@pytest.mark.parametrize(
    ("encoded", "message"),
    [
        ([IDS], "a list of 2, .* but gave a list of 1"),
        ([IDS[:, None], NUMBERS], r"integers \[2\] for 'c', but gave int64 \[2, 1\]"),
        ([IDS * 1.0, NUMBERS], r"integers \[2\] for 'c', but gave float64"),
        ([IDS + 1, NUMBERS], "ids from 0 to 3 for 'c', but gave 4"),
        ([IDS, NUMBERS.astype(float)], r"float32 \[2, 1\] for 'n', but gave float64"),
        ([IDS, NUMBERS[:1]], r"float32 \[2, 1\] for 'n', but gave float32 \[1, 1\]"),
        ([IDS, NUMBERS + np.nan], "finite numbers for 'n', but gave nan"),
    ],
)
def test_other_outputs_than_were_declared_are_refused(encoded, message):
    @dataclass(frozen=True)
    class Careless(ColumnFeature):
        kind = "careless"

        def check(self, type_):
            pass

        def outputs(self, fit):
            return [Ids("c", table="c", cardinality=4, reserved=2), Numbers(("n",))]

        def encode(self, fit, values):
            return encoded

    with pytest.raises(sf.SparkfeatError, match=f"The kind 'careless' must encode feature 'c' as {message}"):
        fit([Careless("c")], {"c": [1, 2]}).encode({"c": [1, 2]})


@pytest.mark.parametrize("place", ["notebook", "module"])
def test_workers_run_the_code_as_it_was_last_edited(spark, place, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for id_ in (5, 66):
        if place == "notebook":
            exec(SOURCE.format(id_), namespace := {"__name__": "__main__"})
        else:
            (tmp_path / "edited.py").write_text(SOURCE.format(id_))
            monkeypatch.delitem(sys.modules, "edited", raising=False)
            namespace = vars(importlib.import_module("edited"))
        df = spark.range(0, 2, 1, 2)
        model = FeatureEncoder([namespace["Constant"]("id")]).fit(df)
        assert [row.encoded.x_cat for row in model.transform(df).collect()] == [[id_]] * 2


@dataclass(frozen=True)
class AboveMean(ColumnFeature):
    kind = "above_mean"

    def check(self, type_):
        assert type_ in ("float64", "null")

    def request(self):
        return SummariseNumbers()

    def observe(self, values):
        return read_numbers(values, self.column)[:, None]

    def fit(self, statistics):
        return {"mean": statistics.distributions[0].mean}

    def outputs(self, fit):
        return [Ids(self.name, table=self.name, cardinality=4, reserved=2)]

    def encode(self, fit, values):
        return [2 + (read_numbers(values, self.column) > fit.parameters["mean"])]


def test_a_sequence_takes_an_outside_kind_on_both_engines(spark, tmp_path):
    features = [sf.Sequence(AboveMean("prices"), max_length=3)]
    data = {"prices": [[1.0, 9.0], [], [2.0, 2.0, 8.0, 2.0]]}  # The mean is 4.
    sf.fit(features, data).save(tmp_path)
    fitted = sf.FittedFeatures.load(tmp_path)
    expected = [[2, 3, 0], [0, 0, 0], [2, 3, 2]]
    assert fitted.encode(data)["prices"].tolist() == expected
    assert FeatureEmbedding(fitted, dim=5)(fitted.encode(data)).shape == (3, 5)

    df = spark.createDataFrame([(prices,) for prices in data["prices"]], "prices array<double>")
    model = FeatureEncoder(features).fit(df)
    assert model.fitted.fingerprint == fitted.fingerprint
    assert [row.encoded.prices for row in model.transform(df).collect()] == expected
