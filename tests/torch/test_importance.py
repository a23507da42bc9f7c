import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import sparkfeat as sf
from sparkfeat.torch import Predictor, TabularMLP

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(RANDOM.normal(size=(4_000, 3)), columns=["small", "large", "<b>noise"])
ROWS["y"] = 0.6 * ROWS["small"] + 0.8 * ROWS["large"]
FITTED = sf.fit([*map(sf.Numeric, ROWS.columns[:3]), sf.Label("y", task="regression")], ROWS)


class Formula(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute = compute

    def forward(self, batch):
        return self.compute(batch)


EXACT = Predictor(Formula(lambda batch: batch["x_num"] @ torch.tensor([0.6, 0.8, 0])), FITTED)


def test_shuffling_a_term_of_a_sum_costs_twice_its_variance():
    table = EXACT.importance(ROWS)
    assert list(table.index) == ["large", "small", "<b>noise"]
    assert table["importance"].tolist() == pytest.approx([2 * 0.8**2, 2 * 0.6**2, 0], abs=0.05)
    assert 0 < table["std"]["large"] < 0.05
    assert table["std"]["<b>noise"] == 0
    page = table._repr_html_()
    assert (page.count("<rect"), "&lt;b&gt;noise" in page, "<b>noise" in page) == (3, True, False)
    assert type(table.head(2)) is pd.DataFrame


def test_the_sample_depends_on_the_seed_and_not_on_the_kind_of_table(tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    table = EXACT.importance(ROWS, max_rows=500)
    pd.testing.assert_frame_equal(table, EXACT.importance(tmp_path / "rows.csv", max_rows=500), atol=1e-6)
    assert not table.equals(EXACT.importance(ROWS, max_rows=500, seed=1))


def test_all_the_outputs_of_a_feature_move_together():
    rows = {"at": pd.date_range("2024-01-01", periods=50, freq="37min"), "y": RANDOM.normal(size=50)}
    rows["seen"] = [[1] * (n % 4) for n in range(50)]
    features = [sf.Timestamp("at", parts="time_of_day"), sf.Sequence(sf.Categorical("seen"))]
    fitted = sf.fit([*features, sf.Label("y", task="regression")], rows)

    def unchanged_by_whole_rows(batch):
        return batch["x_num"].square().sum(1) + (batch["seen"] > 0).sum(1) - batch["seen_length"]

    table = Predictor(Formula(unchanged_by_whole_rows), fitted).importance(rows)
    assert table["importance"].to_dict() == pytest.approx({"at": 0, "seen": 0}, abs=1e-6)


def test_lists_that_are_in_step_move_together():
    lists = [[value] * (index % 3) for index, value in enumerate(ROWS["small"][:100])]
    rows = {"prices": lists, "paid": lists, "y": ROWS["y"][:100].tolist()}
    features = [sf.Sequence(sf.Numeric("paid"), in_step_with="prices"), sf.Sequence(sf.Numeric("prices"))]
    fitted = sf.fit([*features, sf.Label("y", task="regression")], rows)
    gap = Formula(lambda batch: (batch["prices"] - batch["paid"]).sum(1))
    assert Predictor(gap, fitted).importance(rows)["importance"].to_dict() == {"prices": 0}


def test_rows_count_by_their_weight():
    rows = {"x": [0.0, 1.0, 5.0, 5.0], "y": [0, 1, 0, 1], "w": [1, 1, 0, 0]}
    fitted = sf.fit([sf.Numeric("x"), sf.Label("y", task="binary"), sf.Weight("w")], rows)
    predictor = Predictor(TabularMLP(fitted), fitted)
    relabelled = rows | {"y": [0, 1, 1, 1]}
    pd.testing.assert_frame_equal(predictor.importance(rows), predictor.importance(relabelled))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (ROWS.drop(columns="y"), {}, "Label column 'y' is not in the data"),
        (ROWS.drop(columns="small"), {}, "Column 'small' is not in the data"),
        (ROWS[:0], {}, "fewer than 2 rows"),
        (ROWS, {"repeats": 0}, "repeats must be a whole number"),
    ],
)
def test_bad_input_is_refused(data, options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        EXACT.importance(data, **options)
