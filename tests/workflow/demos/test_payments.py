"""The example in jobs/payments.py, and the protocol of its benchmark."""

import re

import pandas as pd
import pytest

import sparkfeat as sf
from benchmarks import payments as benchmark
from jobs import payments as example

CUT = pd.Timestamp("2024-02-19")  # The last of the eight simulated weeks starts here.


@pytest.fixture(scope="module")
def data():
    return example.simulate(customers=300)


def join(data, events=example.EVENTS):
    return events.join(data, {"payments": data, "verdicts": data})


def test_no_feature_changes_with_the_labels_that_are_confirmed_later(data):
    changed = data.assign(fraud=data["fraud"].where(data["confirmed"] < CUT, 1 - data["fraud"]))
    is_early = data["at"] <= CUT

    def early_features(events):
        return [join(version, events).loc[is_early, events.columns] for version in (data, changed)]

    pd.testing.assert_frame_equal(*early_features(example.EVENTS))

    declaration = example.EVENTS.to_dict()
    del declaration["tables"]["verdicts"]["known_at"]
    before, after = early_features(sf.EventFeatures.from_dict(declaration))
    assert not before.equals(after)


def test_every_training_label_is_known_when_the_test_starts(data):
    train, test = example.split(data, CUT)
    assert train["confirmed"].max() < CUT <= test["at"].min()
    assert sorted(set(train["at"].dt.day)) == list(range(5, 12))
    assert sorted(set(test["at"].dt.day)) == list(range(19, 26))


@pytest.mark.slow
def test_the_example_finds_most_frauds_in_a_parquet_file(tmp_path, capsys):
    data = example.simulate(customers=600)
    data.to_parquet(tmp_path / "payments.parquet")
    assert example.main([str(tmp_path / "payments.parquet"), "--output", str(tmp_path / "run")]) == 0
    precision = float(re.search(r"Average precision ([\d.]+)", capsys.readouterr().out)[1])
    assert data["fraud"].mean() < 0.03  # It is what guessing would score.
    assert precision > 0.5


def test_the_example_names_a_missing_column(data, tmp_path, capsys):
    data.drop(columns="confirmed").to_parquet(tmp_path / "payments.parquet")
    assert example.main([str(tmp_path / "payments.parquet"), "--output", str(tmp_path / "run")]) == 1
    assert "'confirmed'" in capsys.readouterr().err


def test_the_benchmark_leaves_a_customer_out_from_the_day_after_a_fraud_is_confirmed():
    days = ["2018-07-24", "2018-07-25", "2018-08-02", "2018-08-09", "2018-08-10", "2018-08-10", "2018-08-15"]
    rows = pd.DataFrame({"at": pd.to_datetime(days) + pd.Timedelta(hours=9), "customer": [1, 3, 2, 2, 2, 1, 1]})
    rows = rows.assign(fraud=[1, 0, 1, 0, 0, 0, 0], confirmed=rows["at"] + pd.Timedelta(days=7))
    train, test = benchmark.split(rows, pd.Timestamp("2018-07-25"))
    assert (list(train.index), list(test.index)) == ([1], [3, 5])


def test_the_handbooks_features_are_those_of_a_plain_filter(data):
    features = benchmark.handbook_features(data)
    for index, row in data[data["fraud"] == 1].tail(10).iterrows():
        age = (row["at"] - data["at"]) / pd.Timedelta(days=1)
        spent = data.loc[(data["customer"] == row["customer"]) & (age >= 0) & (age < 7), "amount"]
        labels = data.loc[(data["terminal"] == row["terminal"]) & (age >= 7) & (age < 37), "fraud"]
        found = features.loc[index, ["customer_count_7", "customer_mean_7", "terminal_count_30", "terminal_risk_30"]]
        assert list(found) == pytest.approx([len(spent), spent.mean(), len(labels), labels.mean()])
