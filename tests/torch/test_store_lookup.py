"""A predictor with a store gives what one without gives on joined rows."""

import datetime
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import sparkfeat as sf
from sparkfeat.torch import Predictor, TabularMLP, save_run
from tests.torch.shop import EVENTS, FIRST_USER, INPUTS, START, Shop

REQUEST = {"user": FIRST_USER + 1, "at": START + datetime.timedelta(days=20), "page": "home"}
ITEMS = [f"item {number}" for number in range(12)]


@pytest.fixture(scope="module")
def shop():
    return Shop()


@pytest.fixture(scope="module")
def offline(shop):
    return Predictor(shop.network, shop.fitted, events=EVENTS)


@pytest.fixture(scope="module")
def online(shop, tmp_path_factory):
    store = shop.store(tmp_path_factory.mktemp("store") / "events.db")
    return Predictor(shop.network, shop.fitted, events=EVENTS, store=store)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6)


def joined_candidates(shop, request, items):
    return EVENTS.join([request | {"item": item} for item in items], shop.tables)


def test_keys_and_a_time_give_the_predictions_of_the_joined_rows(shop, offline, store_location, tmp_path):
    shop.store(store_location)
    predictor = Predictor.load(shop.saved(tmp_path / "run"), store=store_location)
    expected = offline.predict(shop.joined)
    assert len(set(expected)) > 100
    assert_close(predictor.predict(shop.rows), expected)
    assert_close(predictor.probabilities(shop.rows)[:, 1], expected)
    assert predictor.store.events == EVENTS


FORMS = {
    "pandas": lambda rows, _: rows.to_pandas(),
    "polars": lambda rows, _: pl.from_arrow(rows),
    "lazy": lambda rows, _: pl.from_arrow(rows).lazy(),
    "dicts": lambda rows, _: rows.to_pylist(),
    "text times": lambda rows, _: [row | {"at": row["at"].isoformat()} for row in rows.to_pylist()],
    "text ids": lambda rows, _: [row | {"user": str(row["user"])} for row in rows.to_pylist()],
    "categories": lambda rows, _: rows.to_pandas().astype({"item": "category", "user": "category"}),
    "parquet": lambda rows, folder: pq.write_table(rows, folder / "rows.parquet") or folder / "rows.parquet",
    "csv": lambda rows, folder: pyarrow.csv.write_csv(rows, folder / "rows.csv") or folder / "rows.csv",
}


@pytest.mark.parametrize("form", FORMS)
def test_requests_may_come_in_any_form(shop, offline, online, form, tmp_path):
    assert_close(online.predict(FORMS[form](shop.rows, tmp_path)), offline.predict(shop.joined))
    assert online.predict(FORMS[form](shop.rows[:0], tmp_path)).shape == (0,)


@pytest.mark.parametrize(("user", "message"), [("ann", "holds the text 'ann'"), (float(FIRST_USER), "float64")])
def test_a_key_that_cannot_be_a_stored_one_is_not_taken_for_a_new_user(online, user, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        online.rank(REQUEST | {"user": user}, {"item": ITEMS})


def test_one_request_needs_no_label(shop, offline, online):
    row = shop.rows.drop(["bought"]).to_pylist()[0]
    assert_close(online.predict([row]), offline.predict(shop.joined[:1]))


def test_many_rows_are_looked_up_a_chunk_at_a_time(shop, offline, online):
    indices = np.arange(9000) % len(shop.rows)
    chunks = online._lookup.joined_chunks(shop.rows.take(indices), {}, 4096)
    assert [len(chunk["last_item"]) for chunk in chunks] == [4096, 4096, 808]
    assert_close(online.predict(shop.rows.take(indices)), offline.predict(shop.joined)[indices])


def test_a_new_event_changes_the_next_prediction(shop, tmp_path):
    predictor = Predictor(shop.network, shop.fitted, events=EVENTS, store=shop.store(tmp_path / "events.db"))
    request = [REQUEST | {"item": "item 3"}]
    before = predictor.predict(request)
    order = {"order": 999, "user": REQUEST["user"], "item": "item 3", "ordered": START, "amount": 5.0}
    predictor.store.add("orders", order)
    orders = pa.concat_tables([shop.tables["orders"], pa.Table.from_pylist([order])])
    joined = EVENTS.join(request, shop.tables | {"orders": orders})
    assert predictor.predict(request) != before
    assert_close(predictor.predict(request), Predictor(shop.network, shop.fitted).predict(joined))


def test_importance_looks_its_sample_up(shop, offline, online):
    pd.testing.assert_frame_equal(online.importance(shop.rows), offline.importance(shop.joined), atol=1e-6)


def test_threads_share_a_predictor(shop, offline, online):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: online.predict([row])[0], shop.rows.to_pylist()[:40]))
    assert_close(found, offline.predict(shop.joined)[:40])


@pytest.mark.parametrize("inputs", [[], [sf.Timestamp("at", parts=["month"])]], ids=["no feature", "a feature"])
def test_a_time_is_read_as_the_fit_read_its_text(shop, online, inputs):
    texts = [time.strftime("%d/%m/%Y %H:%M") for time in shop.rows["at"].to_pylist()]
    joined = shop.joined.drop(["at"]).append_column("at", pa.array(texts))
    fitted = sf.fit([*INPUTS, *inputs, sf.Label("bought", task="binary")], joined, day_first=True)
    network = TabularMLP(fitted)
    second_of_march = next(number for number, text in enumerate(texts) if text.startswith("02/03"))
    row = joined.slice(second_of_march, 1)
    found = Predictor(network, fitted, events=EVENTS, store=online.store).predict(row.drop(EVENTS.columns))
    assert_close(found, Predictor(network, fitted).predict(row))


def test_a_reading_option_applies_to_the_time(shop, offline, online):
    request = REQUEST | {"item": "item 1", "at": datetime.datetime(2024, 3, 9, 12)}
    found = online.predict([request | {"at": "09/03/2024 12:00"}], day_first=True)
    assert_close(found, offline.predict(EVENTS.join([request], shop.tables)))


def test_a_store_for_another_declaration_is_refused_at_once(shop, tmp_path):
    other = sf.EventStore(replace(EVENTS, delay="1h"), tmp_path / "events.db")
    with pytest.raises(sf.SparkfeatError, match="another declaration than the model: under 'delay'"):
        Predictor(shop.network, shop.fitted, events=EVENTS, store=other)


def test_a_store_may_lack_the_outcomes(shop, offline, online):
    store = sf.EventStore(replace(EVENTS, entries=EVENTS.entries[:-1]), online.store._client.database.name)
    predictor = Predictor(shop.network, shop.fitted, events=EVENTS, store=store)
    assert_close(predictor.predict(shop.rows), offline.predict(shop.joined))


def test_a_run_with_no_declaration_takes_no_store(shop, online, tmp_path):
    save_run(tmp_path / "run", shop.network, shop.fitted)
    with pytest.raises(sf.SparkfeatError, match="reads no features over time"):
        Predictor.load(tmp_path / "run", store=online.store)


def test_an_empty_store_is_an_error(shop, store_location):
    with pytest.raises(sf.SparkfeatError, match="never been given the table"):
        Predictor(shop.network, shop.fitted, events=EVENTS, store=store_location).predict(shop.rows)


@pytest.mark.parametrize("form", ["pandas", "dicts", "parquet", "csv"])
def test_rows_that_bring_a_derived_column_are_refused(shop, online, form, tmp_path):
    rows = FORMS[form](shop.rows.append_column("now_price", shop.joined["now_price"]), tmp_path)
    with pytest.raises(sf.SparkfeatError, match="'now_price', which this predictor looks up"):
        online.predict(rows)


@pytest.mark.parametrize("form", ["pandas", "dicts", "parquet", "csv"])
def test_without_a_store_a_missing_derived_column_says_how_to_get_it(shop, offline, form, tmp_path):
    for method in (offline.predict, offline.importance):
        with pytest.raises(sf.SparkfeatError, match=r"'now_price' is not in the data.*give store=.*join the rows"):
            method(FORMS[form](shop.rows, tmp_path))


@pytest.mark.parametrize("form", ["pandas", "parquet", "csv"])
def test_a_missing_key_is_named(shop, online, form, tmp_path):
    with pytest.raises(sf.SparkfeatError, match="Column 'user' is not in"):
        online.predict(FORMS[form](shop.rows.drop(["user"]), tmp_path))


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_rank_sorts_the_candidates_by_their_offline_predictions(shop, offline, online, form):
    expected = pd.DataFrame({"item": ITEMS, "slot": range(12)})
    expected["prediction"] = offline.predict(joined_candidates(shop, REQUEST, ITEMS))
    expected = expected.sort_values("prediction", ascending=False)
    candidates = form({"item": ITEMS, "slot": list(range(12))})
    pd.testing.assert_frame_equal(online.rank(REQUEST, candidates), expected, atol=1e-6)
    pd.testing.assert_frame_equal(online.rank(REQUEST, candidates, k=3), expected[:3], atol=1e-6)
    assert len(online.rank(REQUEST, candidates, k=100)) == 12


def test_rank_works_without_a_store(shop, offline, online):
    joined = joined_candidates(shop, REQUEST, ITEMS)
    of_request = ["page", "spent_count_7d", "spent_sum_7d", "last_item"]
    ranked = offline.rank(joined.select(of_request).to_pylist()[0], joined.drop(of_request))
    assert list(ranked["item"]) == list(online.rank(REQUEST, {"item": ITEMS})["item"])
    with pytest.raises(sf.SparkfeatError, match="give store="):
        offline.rank(REQUEST, {"item": ITEMS})


def test_equal_candidates_keep_their_order_and_a_frame_is_not_changed(online):
    candidates = pd.DataFrame({"item": ["item 1", "item 2"] * 32}, index=[f"row {n}" for n in range(64)])
    ranked = online.rank(REQUEST, candidates)
    for _, equal in ranked.groupby("prediction"):
        assert list(equal.index) == [name for name in candidates.index if name in equal.index]
    assert ranked["prediction"].nunique() < 8
    assert list(candidates.columns) == ["item"]


def test_long_ids_beside_a_null_come_back_whole(online):
    request = {"item": "item 1", "at": REQUEST["at"], "page": "home"}
    ranked = online.rank(request, [{"user": FIRST_USER}, {"user": None}]).sort_index()
    assert ranked["user"][0] == FIRST_USER


@pytest.mark.parametrize("empty", [[], {"item": []}, pd.DataFrame({"item": ITEMS})[:0]], ids=["list", "dict", "frame"])
def test_no_candidates_give_an_empty_frame(online, empty):
    ranked = online.rank(REQUEST, empty, k=5)
    assert (len(ranked), ranked.columns[-1]) == (0, "prediction")


def test_more_candidates_cost_redis_no_further_keys_of_the_request(shop, redis_server):
    predictor = Predictor(shop.network, shop.fitted, events=EVENTS, store=shop.store(f"{redis_server.url}#ranked"))

    def bytes_sent(candidates):
        predictor.rank(REQUEST, {"item": ITEMS})
        redis_server.client.config_resetstat()
        predictor.rank(REQUEST, {"item": candidates})
        return redis_server.client.info("stats")["total_net_output_bytes"]

    assert bytes_sent(ITEMS * 500) == bytes_sent(ITEMS) > 1000


def test_one_new_user_with_many_candidates_is_no_skew(shop, online):
    predictor = Predictor(shop.network, shop.fitted, events=EVENTS, store=online.store)
    request = REQUEST | {"user": 1}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        predictor.rank(request, {"item": ITEMS * 20})
    with pytest.warns(UserWarning, match="'spent_sum_7d' is null|'last_item' is empty"):
        list(map(predictor.rank, [request] * 30, [{"item": ITEMS[:2]}] * 30))


@pytest.mark.parametrize(
    ("request_", "candidates", "options", "message"),
    [
        ([REQUEST], {"item": ITEMS}, {}, "request must be one dict"),
        (REQUEST, ITEMS, {}, "candidates must be a DataFrame"),
        (REQUEST | {"item": "a"}, {"item": ITEMS}, {}, "'item' is in both"),
        (REQUEST, {"item": ["a"], "prediction": [1]}, {}, "a column 'prediction' already"),
        (REQUEST, {"items": ITEMS}, {}, "'item' is not in the request or the candidates. Did you mean 'items'"),
        (REQUEST | {"item": "a"}, {"id": [1, 2]}, {}, "reads none of the candidates' columns"),
        (REQUEST, {"item": ["a"], "now_price": [1.0]}, {}, "'now_price', which this predictor looks up"),
        (REQUEST, {"item": ITEMS}, {"k": -1}, "k must be a whole number"),
        (REQUEST, {"item": ITEMS}, {"label": "bougt"}, "Did you mean 'bought'"),
    ],
)
def test_rank_refuses_bad_input(online, request_, candidates, options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        online.rank(request_, candidates, **options)


def test_rank_takes_one_of_several_labels_if_it_is_a_number():
    data = {"item": ["a", "b", "c"], "stars": [1.0, 2.0, 5.0], "size": ["S", "M", "L"]}
    labels = [sf.Label("stars", task="regression"), sf.Label("size", task="multiclass")]
    fitted = sf.fit([sf.Categorical("item"), *labels], data)
    predictor, candidates = Predictor(TabularMLP(fitted), fitted), {"item": data["item"]}
    ranked = predictor.rank({}, candidates, label="stars")
    assert list(ranked["prediction"]) == sorted(predictor.predict(candidates)["stars"], reverse=True)
    with pytest.raises(sf.SparkfeatError, match="Give the one to rank by as label="):
        predictor.rank({}, candidates)
    with pytest.raises(sf.SparkfeatError, match="'size' is multiclass"):
        predictor.rank({}, candidates, label="size")
