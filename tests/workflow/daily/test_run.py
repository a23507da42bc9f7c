"""`sparkfeat run`, and the chain of days."""

import itertools
import json
import shutil

import pyarrow as pa
import pytest
from deltalake import write_deltalake

import sparkfeat as sf
from sparkfeat.storage import commit, files
from sparkfeat.torch import Predictor, Retriever
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.daily.chain import Chain
from sparkfeat.workflow.daily.journal import Journal
from sparkfeat.workflow.jobs.spark import SparkBackend
from tests.helpers import GOLDEN, write_parquet
from tests.workflow.daily.shop import NEW_ITEMS, ROWS, Shop, day
from tests.workflow.jobs import test_retrieval
from tests.workflow.jobs.test_network import own_module

__all__ = ["own_module"]

pytestmark = NEW_ITEMS

TRAINING = {"checkpoint", "known-rows", "model", "metrics", "curves"}


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def test_a_rejected_day_leaves_the_earlier_model_served_and_the_next_day_goes_on_from_that(shop):
    assert (shop.run(4), shop.served()) == (0, 4)
    assert json.loads((shop.output(4) / "evaluation.json").read_text())["all"]["rows"] == ROWS
    shop.spoil(1, 2, 3)
    assert (shop.run(5), shop.served()) == (4, 4)
    shop.assert_predicted_by(5, 4)
    assert shop.rewritten(5, status=4) == set()

    shop.mend(1, 2, 3)
    assert (shop.run(6), shop.served(), shop.compared_with(6)) == (0, 6, 4)
    shop.assert_predicted_by(6, 6)
    first, last = (Predictor.load(run).fitted for run in (shop.output(4), shop.current))
    staying = {"item": [f"i{item}" for item in range(2, 11)], "price": [0.0] * 9}
    assert last.encode(staying)["x_cat"].tolist() == first.encode(staying)["x_cat"].tolist()
    assert (last.counts("item").sum(), last.cardinalities) == (2 * ROWS, first.cardinalities)


def test_after_a_rejected_change_of_the_events_the_earlier_model_predicts_from_its_own(shop):
    def count_sales(window):
        entry = {"kind": "window", "table": "sales", "by": "item", "functions": ["count"], "windows": [window]}
        tables = {"sales": {"path": str(shop.folder / "sales"), "time": "at"}}
        events = {"time": "at", "tables": tables, "entries": [entry | {"name": "sold"}]}
        shop.write(events=events, features=[*features, {"kind": "numeric", "column": f"sold_count_{window}"}])

    features = shop.document["features"]
    count_sales("2d")
    assert shop.run(4) == 0
    count_sales("3d")
    shop.spoil(1, 2, 3)
    assert (shop.run(5), shop.served()) == (4, 4)
    shop.assert_predicted_by(5, 4)


def test_a_day_whose_rows_have_not_arrived_names_them_and_runs_once_they_have(shop, capsys):
    shop.file(3).unlink()
    assert shop.run(4) == 1
    assert f"There are no rows in {shop.folder / 'sales'} from 2026-01-04 until 2026-01-05." in capsys.readouterr().err
    shop.mend(3)
    assert (shop.run(4), shop.served()) == (0, 4)


def test_a_day_whose_test_labels_are_flipped_too_is_rejected(shop):
    assert shop.run(4) == 0
    shop.spoil(1, 2, 3, 4)
    assert (shop.run(5), shop.served()) == (4, 4)


@pytest.mark.slow
def test_an_old_day_displaces_no_newer_model_and_gives_no_newer_day_work(shop):
    assert [shop.run(4), shop.run(6)] == [0, 0]
    assert shop.rewritten(4) == set()
    assert (shop.run(5), shop.compared_with(5), shop.served()) == (0, 4, 6)
    assert shop.rewritten(6) == set()
    assert (shop.run(6, "--restart"), shop.compared_with(6), shop.served()) == (0, 4, 6)


@pytest.mark.slow
def test_a_served_day_that_is_run_again_and_rejected_is_withdrawn(shop):
    assert [shop.run(4), shop.run(5)] == [0, 0]
    shop.spoil(1, 2, 3)
    assert (shop.run(5), shop.served()) == (4, 4)


def test_the_chain_goes_on_alike_when_old_outputs_are_deleted(shop, tmp_path):
    whole = Shop(tmp_path / "whole")
    assert [whole.run(4), whole.run(5), shop.run(4)] == [0, 0, 0]
    shutil.rmtree(shop.output(4))
    assert (shop.run(5), shop.served()) == (0, 5)
    assert len({(one.output(5) / "metrics.json").read_text() for one in (whole, shop)}) == 1
    shutil.rmtree(shop.output(5) / "prepared")
    assert shop.rewritten(5) == set()


def test_a_day_with_other_features_starts_anew_and_is_still_compared(shop):
    assert shop.run(4) == 0
    del shop.document["features"][1]
    assert (shop.run(5), shop.compared_with(5), shop.served()) == (4, 4, 4)


@pytest.mark.slow
def test_the_digest_on_spark_is_of_the_rows_of_the_window(spark, shop):
    config = load_config(shop.write(), {"day": str(day(4))})

    def digest():
        return SparkBackend(spark).digest(config.data["test"], config.features, ["item", "bought", "absent"])

    before = digest()
    shop.mend(8)
    write_parquet(
        shop.file(3), {name: values[::-1] for name, values in shop.sales(3).items()} | {"price": [0.0] * ROWS}
    )
    assert digest() == before
    shop.spoil(3)
    assert digest() != before


def test_a_table_that_gains_later_days_changes_nothing_but_a_changed_row_does(shop):
    assert shop.run(4) == 0
    shop.mend(8, 0)
    assert shop.rewritten(4) == set()
    shop.spoil(3)
    assert shop.rewritten(4) & {"features", "prepared", "evaluation"} == {"prepared", "evaluation"}


@pytest.mark.slow
def test_only_the_steps_that_a_change_reaches_are_done_again(shop):
    assert shop.run(4) == 0
    shop.document["drift"] = {"threshold": 0}
    assert shop.rewritten(4, "--fail-on-drift", status=3) == {"report"}
    assert shop.rewritten(4, "--fail-on-drift", status=3) == set()
    shop.document["evaluate"] = {"by": "at"}
    assert shop.rewritten(4) == {"evaluation"}
    shop.spoil(4)
    assert shop.rewritten(4) == {"report", "predictions"}
    (shop.output(4) / "predictions" / "_SUCCESS").unlink()
    assert shop.rewritten(4) == {"predictions"}
    shop.document["train"]["seed"] = 1
    assert shop.rewritten(4) == {*TRAINING, "evaluation", "predictions", "current"}
    shop.spoil(0)
    assert shop.rewritten(4) == {*TRAINING, "evaluation", "predictions", "current", "features", "prepared", "report"}


@pytest.mark.slow
def test_a_delta_table_is_read_at_one_version_and_a_later_day_changes_nothing(shop):
    shop.document["data"]["train"] = table = str(shop.folder / "delta")
    write_deltalake(table, pa.concat_tables(pa.table(shop.sales(number)) for number in range(4)))
    assert shop.run(4) == 0
    write_deltalake(table, pa.table(shop.sales(4)), mode="append")
    assert shop.rewritten(4) == set()
    write_deltalake(table, pa.table(shop.sales(1)), mode="append")
    assert "model" in shop.rewritten(4)


@pytest.mark.slow
def test_a_day_that_is_stopped_at_every_write_ends_as_one_that_is_not(tmp_path, monkeypatch):
    """An attempt that got nowhere is followed by one with a write more, so that each step is cut at each write."""
    whole, cut = Shop(tmp_path / "whole"), Shop(tmp_path / "cut")
    assert [whole.run(4), whole.run(5), cut.run(4)] == [0, 0, 0]
    move, left = files.move, 0

    def move_or_stop(source, target):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(files, "move", move_or_stop)
    monkeypatch.setattr(commit, "move", move_or_stop)
    seen, allowed = set(), 1
    for attempt in itertools.count():
        left = allowed
        if cut.run(5) == 0:
            break
        assert attempt < 200
        Predictor.load(cut.current)
        documents = ["steps.json", "checkpoint/checkpoint.json", "../current/days.json", "../current/model/model.json"]
        state = tuple(files.read_if_there(cut.output(5) / name) for name in documents)
        allowed = allowed + 1 if state in seen else 1
        seen.add(state)
    assert (attempt > 20, cut.served()) == (True, 5)
    rows = cut.sales(5)
    assert Predictor.load(cut.current).predict(rows).tolist() == Predictor.load(whole.current).predict(rows).tolist()


@pytest.mark.slow
def test_no_model_is_lost_to_a_day(shop, capsys):
    assert [shop.run(4, command=step) for step in ("fit", "train")] == [0, 0]
    assert shop.run(4) == 1
    assert "holds a training that `sparkfeat run` did not start" in capsys.readouterr().err
    shutil.copytree(shop.output(4) / "model", shop.current / "model")
    assert shop.run(5) == 1
    assert "holds a model that `sparkfeat run` did not put there" in capsys.readouterr().err
    shutil.rmtree(shop.current)
    assert shop.run(4, "--restart") == 0
    shop.document["output"] = str(shop.output(4))
    assert shop.run(5) == 1
    assert f"is the output of {day(4)}" in capsys.readouterr().err


def test_a_day_is_not_listed_if_another_passed_while_it_ran(shop):
    assert shop.run(4) == 0
    chain = Chain(load_config(shop.write(), {"day": str(day(6))}))
    earlier = chain.earlier()
    assert shop.run(5) == 0
    with pytest.raises(sf.SparkfeatError, match="Another day has passed the gate"):
        chain.record(True, earlier)


@pytest.mark.slow
def test_an_own_network_goes_through_the_days_and_is_trained_again_when_its_code_changes(shop, own_module):
    shop.document["train"] = {"epochs": 2, "batch_size": 32, "network": "own_net:Net"}
    assert (shop.run(4), shop.run(5), shop.served(), shop.compared_with(5)) == (0, 0, 5, 4)
    assert shop.rewritten(5) == set()
    own_module.write_text(own_module.read_text() + "# An edit.\n")
    assert "model" in shop.rewritten(5)


@pytest.mark.slow
def test_a_retriever_goes_through_the_days(tmp_path):
    daily = {"day": "${day}", "current": str(tmp_path / "current")}
    job = test_retrieval.write_job(tmp_path, daily=daily, output=str(tmp_path / "${day}"), drift={"ignore": ["item"]})
    assert [main(["run", job, "--set", f"day={name}"]) for name in (20260101, 20260102)] == [0, 0]
    assert (tmp_path / "20260102" / "comparison.json").exists()
    assert json.loads((tmp_path / "20260102" / "metrics.json").read_text())["history"][0]["epoch"] == 0
    assert Retriever.load(tmp_path / "current").recommend([{"last_item": ["i1", "i2"]}], 1).tolist() == [["i3"]]


@pytest.mark.slow
def test_single_commands_refit_and_gate(shop, capsys):
    shop.document |= {"daily": None}
    assert shop.run(4) == 0
    shop.document |= {"warm_start": str(shop.output(4)), "keep_for": 1}
    shop.spoil(1, 2, 3)
    assert [shop.run(5, command=step) for step in ("fit", "train")] == [0, 0]
    fitted = sf.FittedFeatures.load(shop.output(5) / "features")
    earlier, gone = sf.FittedFeatures.load(shop.output(4) / "features"), {"item": ["i0"], "price": [0.0]}
    assert fitted.counts("item").sum() == 2 * ROWS
    assert fitted.encode(gone)["x_cat"].tolist() == earlier.encode(gone)["x_cat"].tolist()
    assert shop.run(5, "--against", shop.output(4), command="evaluate") == 0
    assert shop.run(5, "--against", shop.output(4), "--fail-if-worse", command="evaluate") == 4
    assert shop.run(5, "--run", shop.output(4), "--against", shop.output(5), "--fail-if-worse", command="evaluate") == 0
    assert shop.run(5, "--fail-if-worse", command="evaluate") == 1
    assert "Add --against RUN" in capsys.readouterr().err
    assert shop.run(5, "--restart") == 4


def test_a_feature_is_left_out_of_the_drift_check_by_a_key_or_a_flag(shop):
    shop.document["drift"] = None
    assert shop.run(4, command="fit") == 0
    prices = shop.folder / "prices.parquet"
    write_parquet(prices, shop.sales(1) | {"price": shop.sales(1)["price"] + 9})
    flags = ["--data", prices, "--fail-on-drift", "--threshold", 2]
    assert [shop.run(4, *flags, *more, command="report") for more in ([], ["--ignore", "price"])] == [3, 0]
    shop.document["drift"] = {"ignore": ["price"]}
    assert shop.run(4, *flags, command="report") == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"warm_start": "earlier"}, "daily chooses the earlier run, so warm_start cannot"),
        ({"daily": {"day": "monday", "current": "c"}}, "daily.day must be a date or a time"),
        ({"daily": {"day": "${day}", "current": "o/c"}, "output": "o"}, "must be outside the day's output"),
        ({"split": None}, "there are none. Add a test split"),
        ({"drift": {"ignore": ["prise"]}}, "Did you mean 'price'"),
        ({"daily": None, "keep_for": 2}, "keep_for is for the refit of a warm start"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(shop, capsys, changes, message):
    shop.document |= changes
    assert shop.run(4) == 1
    assert message in capsys.readouterr().err


def test_the_stored_files_of_the_first_version_open(shop):
    golden = GOLDEN / "v9" / "days"
    shutil.copytree(golden, shop.current)
    chain = Chain(load_config(shop.write(), {"day": "2026-01-06"}))
    assert [passed.day for passed in chain.days()] == ["2026-01-05", "2026-01-06"]
    assert chain.earlier().run == "/data/runs/2026-01-05"
    assert Journal(golden).once("register", ["model", 1], [], lambda: "again") == "7"
