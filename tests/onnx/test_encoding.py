"""The graph gives the batch that `encode` does."""

import datetime
import locale
import subprocess
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.features.base import KINDS
from sparkfeat.onnx.encode import encoding_model
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularMLP
from tests.cases import PARTS
from tests.helpers import GOLDEN
from tests.onnx.feeding import assert_close_batch, feed, graph_encoder, session_of

pytestmark = pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")

SPELLINGS = ["5", "5.0", "7.00", "-0.0", "007", "True", "true", "FALSE", "", " ", "a|b", "\\N", "\\", "=", "\x01", "é"]
SPELLINGS += ["2024-07-01", "2024-07-01 00:00:00", "2024-07-01T16:00:00.0100Z", "2024-07-01 16:00:00.01+00:00", "-"]
SPELLINGS += ["2024-07-01T00:00:00.000", "2024-07-01 00:00:00.101", "München", "千と千尋", "x" * 513, "a\0b", "5.0\n"]
TEXTS = st.sampled_from([*SPELLINGS, None]) | st.text("aé1.|\\ ", max_size=6)
NUMBERS = st.floats() | st.floats(-20, 20) | st.none()


def checker(features, data):
    fitted = sf.fit(features, data)._inputs
    encode = graph_encoder(fitted)
    return lambda rows: assert_close_batch(encode(rows), fitted.encode(rows))


@pytest.fixture(scope="module", params=[0, 1])
def check_keys(request):
    known = [*SPELLINGS[request.param :: 2], None] * 2
    data = {"a": known, "b": known[::-1], "id": range(len(known)), "y": [n % 3 % 2 for n in range(len(known))]}
    features = [
        sf.Categorical("a", oov_buckets=1000, vocabulary="both"),
        sf.Categorical("b", oov_buckets=1000, vocabulary="both"),
        sf.Categorical("a", name="hashed", max_size=0, oov_buckets=99991),
        sf.Cross(["a", "b", "id"], buckets=10**9),
        sf.TargetEncoded("a", target="y", fold_by="id"),
        sf.TargetEncoded(["a", "b"], target="y", fold_by="id"),
        sf.GroupStats("b", column="id", stats=["mean", "count"]),
    ]
    check = checker(features, data)
    check(data)
    return check


@given(st.lists(st.tuples(TEXTS, TEXTS, st.integers(-(2**63), 2**63 - 1) | st.none()), min_size=1))
def test_keys_in_any_spelling(check_keys, rows):
    check_keys(dict(zip(["a", "b", "id"], map(list, zip(*rows, strict=True)), strict=True)))


def test_no_rows(check_keys):
    check_keys(pa.table({"a": pa.array([], pa.string()), "b": pa.array([], pa.string()), "id": pa.array([], "int64")}))


def test_folds_by_text():
    data = {"shop": ["a", "b"] * 20, "id": [f"{n:03}" for n in range(40)], "y": [n % 3 % 2 for n in range(40)]}
    check = checker([sf.TargetEncoded("shop", target="y", fold_by="id")], data)
    check({"shop": ["a"] * 9, "id": ["7", "007", "7.0", " +7 ", "-00", "True", "1.5", "x", None]})
    with pytest.raises(Exception, match="'id' holds a number such as 1.50"):
        check({"shop": ["a"], "id": ["1.50"]})


def test_numbers_meet_the_spellings_of_a_shared_vocabulary():
    features = [sf.Categorical(name, vocabulary="ids", oov_buckets=9) for name in ("text", "number")]
    check = checker(features, {"text": ["007", "8.0"], "number": [1, 2**60]})
    check({"text": ["7", "8", "1.0", "1"], "number": [7, 8, 2**60, 2**60 + 1]})


def test_garbled_text_has_the_right_id_or_is_refused():
    data = {"city": ["München", "KÃ¶ln"]}
    rows = {"city": ["MÃ¼nchen", "München", "Köln", "KÃ¶ln", "ZÃ¼rich", "à\xa0"]}
    checker([sf.Categorical("city")], data)(rows)
    with pytest.raises(Exception, match="'city' holds UTF-8 that was read as Latin-1"):
        checker([sf.Categorical("city", oov_buckets=5)], data)(rows)


def test_a_crossed_value_that_is_too_long_is_refused():
    check = checker([sf.Cross(["a", "b"], buckets=1000)], {"a": ["a"], "b": [1]})
    check({"a": ["é" * 511 + "x"], "b": [1]})
    with pytest.raises(Exception, match="'a' is crossed, and has a value of over 1,023 bytes"):
        check({"a": ["é" * 512], "b": [1]})


def test_keys_are_trimmed_as_the_fit_read_them(tmp_path):
    (path := tmp_path / "a.csv").write_text("n, shop\n1, a\n2, b c\n3, ?\n")
    fitted = sf.fit([sf.Categorical("shop")], path, null_values=["?"])
    rows = {"shop": [" a", "b c  ", "?", "  ", "", None]}
    assert graph_encoder(fitted)(rows)["x_cat"].tolist() == [[3], [4], [1], [1], [1], [1]]
    assert fitted.encode(rows)["x_cat"].tolist() == [[3], [4], [1], [1], [1], [1]]
    with pytest.raises(Exception, match="'shop' has quotes after a space"):
        graph_encoder(fitted)({"shop": [' "a"']})


def test_numbers_that_the_fit_took_for_null_are_null():
    features = [sf.Categorical("shop"), sf.Numeric("n", scale="none", missing_flag=True)]
    rows = {"shop": [7, -999], "n": [2.0, -999.0]}
    batch = graph_encoder(sf.fit(features, rows, null_values=["-999"]))(rows)
    assert batch["x_cat"].tolist() == [[3], [1]]
    assert batch["x_num"].tolist() == [[2, 0], [2, 1]]


@pytest.mark.slow
def test_features_of_the_first_release():
    fitted, raw = (
        sf.FittedFeatures.load(GOLDEN / "v1" / "features")._inputs,
        pq.read_table(GOLDEN / "v1" / "raw.parquet"),
    )
    assert_close_batch(graph_encoder(fitted)(raw), fitted.encode(raw))


@pytest.fixture(scope="module", params=["float64", "float32"])
def check_numbers(request):
    values = np.append(np.random.default_rng(0).normal(size=300), [0.7] * 100).astype(request.param)
    features = [sf.Numeric("x", name=scale, scale=scale) for scale in sf.features.numeric.SCALES]
    features += [sf.Numeric("x", log=True, clip=(-5, 9), missing_flag=True), sf.Numeric("tiny", log=True)]
    features += [sf.Bucketized("x", bins=[0, 0.7], name="given"), sf.Bucketized("x", bins=32, name="even")]
    return checker(features, {"x": values, "tiny": values * 1e-20})


@given(st.lists(NUMBERS.filter(lambda number: not 1e37 < abs(number or 0) < np.inf) | st.just(0.7), min_size=1))
def test_numbers_beyond_the_fitted_range(check_numbers, values):
    check_numbers({"x": pa.array(values, pa.float64()), "tiny": [3e-20] * len(values)})


@pytest.fixture(scope="module", params=["UTC", "Australia/Lord_Howe"])
def check_times(request):
    options = {"parts": PARTS, "timezone": request.param}
    features = [sf.Timestamp("text", **options), sf.Timestamp("zoned", **options)]
    features += [sf.Timestamp(name, unit="ms", **options) for name in ("count", "fraction")]
    zoned = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    texts = ["2024-01-01 09:00", "2024-01-01 09:00Z"]
    return checker(features, {"text": texts, "zoned": [zoned] * 2, "count": [2 * 10**12, 9], "fraction": [2e12, 9.0]})


@given(
    st.lists(st.datetimes() | st.datetimes(datetime.datetime(1890, 1, 1), datetime.datetime(2040, 1, 1)), min_size=1),
    st.sampled_from(["", "Z", "+02:00", "-0930", "+05"]),
    st.sampled_from([10, 16, 19, 26]),
    st.sampled_from("T "),
)
@pytest.mark.slow
def test_times(check_times, times, zone, length, separator):
    texts = [time.isoformat(separator)[:length] + (zone if length > 10 else "") for time in times]
    counts = [(time - datetime.datetime(1970, 1, 1)) // datetime.timedelta(milliseconds=1) for time in times]
    zoned = [text if zone or length == 10 else f"{text}Z" for text in texts]
    columns = {"text": texts, "zoned": zoned, "count": counts, "fraction": [count + 0.5 for count in counts]}
    check_times({name: [*values, None] for name, values in columns.items()})


def test_the_ends_of_int64_as_nanoseconds():
    check = checker([sf.Timestamp("at", parts=PARTS, unit="ns")], {"at": [2 * 10**18]})
    check({"at": [-(2**63), -1, 2**63 - 1]})


def test_a_column_that_is_a_sequence_and_an_array():
    check = checker([sf.Numeric("a"), sf.Sequence(sf.Numeric("a"), name="steps")], {"a": [[1.0, 2.0], [3.0, 5.0]]})
    check({"a": [[4.0, None], None]})
    check({"a": [None]})


@pytest.mark.slow
def test_the_seconds_around_a_change_of_the_clocks():
    features = [sf.Timestamp("at", parts=["hour"], timezone="Europe/Paris", unit="s")]
    changes = [datetime.datetime(year, 3, 31, 1, tzinfo=datetime.UTC).timestamp() for year in (2024, 2424, 9624)]
    encode = graph_encoder(sf.fit(features, {"at": [2 * 10**9]}))
    hours = encode({"at": [int(change) + step for change in changes for step in (-1, 0)]})["x_cat"] - 2
    assert hours.ravel().tolist() == [1, 3] * 3


@pytest.mark.parametrize("text", ["31/01/2024", "2023-02-29", "2024-01-01T25:00"])
def test_a_text_that_is_no_time_fails_the_run(text):
    encode = graph_encoder(sf.fit([sf.Timestamp("at", parts=["day"])], {"at": ["2024-01-01"]}))
    with pytest.raises(Exception, match="'at' must hold ISO 8601 text"):
        encode({"at": [text]})


@pytest.fixture(scope="module")
def prices():
    """Features that read a decimal as a key and as a number, and a function from texts to the graph's batch."""
    features = [sf.Categorical("p", oov_buckets=99991), sf.Numeric("p", name="n", scale="none")]
    fitted = sf.fit(features, {"p": [Decimal("1.75"), Decimal("1.50"), Decimal("100.00")]})
    model = encoding_model(fitted)
    session = session_of(model.SerializeToString())

    def encode(*texts):
        found = session.run(None, {"p": np.array(texts, object), "p_is_null": np.zeros(len(texts), bool)})
        return dict(zip(["x_cat", "x_num"], found, strict=True))

    return fitted, model, encode


DECIMAL_TEXTS = st.sampled_from(["1.75", "1.50", "1E+2", "0E-18", "-0.00", "0." + "0" * 30 + "10"]) | st.from_regex(
    r" ?[+-]?([0-27]{1,9}\.?|[0-27]{0,9}\.[0-27]{1,9})([eE][+-]?[01]?[0-9])? ?", fullmatch=True
)


@settings(max_examples=30, derandomize=True)
@given(st.lists(DECIMAL_TEXTS, min_size=1, max_size=4))
def test_a_decimal_in_any_spelling(prices, texts):
    fitted, _, encode = prices
    batches = [fitted.encode(pa.table({"p": pa.array([Decimal(text)], pa.decimal256(76, 36))})) for text in texts]
    assert_close_batch(encode(*texts), {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]})


@pytest.mark.parametrize("text", ["1.75 EUR", "1,75", "1,234.5", "$2", "0x10", "1.2.3", "", "nan", "1e", "٣"])
def test_text_that_is_no_number_fails_the_run(prices, text):
    with pytest.raises(Exception, match="'p' must hold a number such as 1.75"):
        prices[-1]("1.75", text)


def test_a_decimal_is_read_alike_where_the_point_is_a_comma(prices, tmp_path, monkeypatch):
    (tmp_path / "source").write_text('LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n')
    letters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
    (tmp_path / "letters").write_text(f"<code_set_name> ASCII\nCHARMAP\n{letters}END CHARMAP\n")
    # It reports the categories that the source leaves out, and writes the locale all the same.
    command = ["localedef", "-c", "-i", tmp_path / "source", "-f", tmp_path / "letters", tmp_path / "comma"]
    subprocess.run(command, capture_output=True, check=False)
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    before = locale.setlocale(locale.LC_NUMERIC)
    try:
        locale.setlocale(locale.LC_NUMERIC, "comma")
        assert locale.localeconv()["decimal_point"] == ","
        assert prices[-1]("1.75", "-1234.5")["x_num"].tolist() == [[1.75], [-1234.5]]
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)


def test_what_stands_past_a_list_of_decimals_is_not_read():
    rows = {"p": [[Decimal("1.5"), Decimal("2.5")], None]}
    fitted = sf.fit([sf.Sequence(sf.Categorical("p")), sf.Numeric("p", name="n", scale="none")], rows)
    session = session_of(encoding_model(fitted).SerializeToString())
    texts = np.array([["1.50", "2.5", "junk"], ["", "", ""]], object)
    found = session.run(None, {"p": texts, "p_is_null": np.zeros((2, 3), bool), "p_length": np.array([2, 0])})
    np.testing.assert_array_equal(found[0], fitted.encode(rows)["x_num"])


def with_lenient_look_ups(model):
    """A session in which no Gather can fail, as on CUDA: each index is taken modulo the size of its axis."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = []
    for number, node in enumerate(model.graph.node):
        if node.op_type == "Gather":
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            sizes, size, whole, index = (f"lenient/{number}/{name}" for name in ("sizes", "size", "whole", "index"))
            nodes.append(onnx.helper.make_node("Shape", [node.input[0]], [sizes], start=axis, end=axis + 1))
            nodes.append(onnx.helper.make_node("Squeeze", [sizes], [size]))
            nodes.append(onnx.helper.make_node("Cast", [node.input[1]], [whole], to=onnx.TensorProto.INT64))
            nodes.append(onnx.helper.make_node("Mod", [whole, size], [index]))
            node.input[1] = index
        nodes.append(node)
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "lenient", model.graph.input, model.graph.output, model.graph.initializer)
    )
    return session_of(model.SerializeToString())


def test_the_checks_need_no_look_up_to_fail(prices):
    with pytest.raises(Exception, match="'p' must hold a number"):
        with_lenient_look_ups(prices[1]).run(None, {"p": np.array(["oops"], object), "p_is_null": np.array([False])})


@pytest.mark.slow
def test_an_id_outside_its_table_needs_no_look_up_to_fail(tmp_path):
    rows = {"a": ["x", "y", "z"], "b": ["p", "p", "p"], "seen": [[1], [2, 3], []]}
    fitted = sf.fit([sf.Categorical("a"), sf.Categorical("b"), sf.Sequence(sf.Categorical("seen"))], rows)
    predictor = Predictor(FeatureEmbedding(fitted), fitted)
    predictor.export_onnx(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    session = with_lenient_look_ups(onnx.load(tmp_path / "model.onnx"))
    np.testing.assert_allclose(session.run(["prediction"], fitted.encode(rows))[0], predictor.predict(rows), atol=1e-6)
    for key, id_ in [("x_cat", 4), ("x_cat", -1), ("x_cat", 1 << 62), ("seen", 6)]:
        batch = fitted.encode(rows)
        batch[key][1, 1] = id_
        with pytest.raises(Exception, match=f"An id in {key} is out of data bounds"):
            session.run(None, batch)


@dataclass(frozen=True)
class Doubled(sf.Numeric):
    kind = "doubled"

    def encode(self, fit, *values):
        return [2 * super().encode(fit, *values)[0]]


del KINDS["doubled"]


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (sf.Text("title", max_length=2), "'title' is a Text, which an ONNX graph cannot encode"),
        (Doubled("n"), "'n' is a Doubled"),
        (sf.Sequence(Doubled("list")), "'list' is a Doubled"),
        (sf.Categorical("bytes"), "'bytes' holds bytes"),
        (sf.Cross(["n", "n_is_null"], buckets=2), "two values called 'n_is_null'"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(feature, message, tmp_path):
    fitted = sf.fit([feature], {"title": ["a"], "n": [1], "list": [[1]], "bytes": [b"a"], "n_is_null": [False]})
    with pytest.raises(sf.SparkfeatError, match=message):
        Predictor(FeatureEmbedding(fitted), fitted).export_onnx(tmp_path / "model.onnx", raw=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_whole_model_gives_the_predictors_numbers(tmp_path):
    data = {"x_cat": ["a", "b"], "id": [2**60, 5], "price": [1.0, 3.0], "seen": [[1], [2, 3]], "y": [0, 1], "z": [1, 9]}
    features = [sf.Categorical("x_cat"), sf.Categorical("id", oov_buckets=4), sf.Numeric("price", scale="quantile")]
    features += [sf.Sequence(sf.Categorical("seen")), sf.Label("y", task="binary"), sf.Label("z", task="regression")]
    fitted = sf.fit(features, data)
    torch.manual_seed(0)
    predictor = Predictor(TabularMLP(fitted, numeric="piecewise"), fitted)
    predictor.export_onnx(tmp_path / "model.onnx", raw=True)
    session = session_of(str(tmp_path / "model.onnx"))
    assert [(value.name, value.type) for value in session.get_inputs()][2:5] == [
        ("id", "tensor(int64)"),
        ("id_is_null", "tensor(bool)"),
        ("price", "tensor(double)"),
    ]
    assert session.get_modelmeta().custom_metadata_map == {"sparkfeat.fingerprint": fitted.fingerprint}
    rows = {"x_cat": ["b", "new", None], "id": [2**60, 2**60 + 1, None], "price": [2.0, 1e9, None]}
    for seen in ([[3, 9, None], [], None], [[], [], []]):
        inputs = feed(session, fitted, rows | {"seen": seen})
        found = session.run(["prediction_y", "prediction_z"], inputs)
        np.testing.assert_allclose(found, list(predictor.predict(rows | {"seen": seen}).values()), atol=1e-5)
    with pytest.raises(Exception, match="seen_length must count the values in its row"):
        session.run(None, inputs | {"seen_length": np.array([0, 1, 0])})


@pytest.fixture(scope="module")
def check_hashed_folds():
    random = np.random.default_rng(0)
    data = {"a": random.choice(["x", "y"], 200), "n": random.random(200), "y": random.random(200)}
    data["at"] = ["1969-12-31T23:00:00Z"] * 200
    features = [sf.Numeric("n", log=True), sf.Timestamp("at", parts=["hour"]), sf.TargetEncoded("a", target="y")]
    return checker(features, data)


@given(st.lists(st.tuples(st.sampled_from(["x", "007", None]), NUMBERS, st.datetimes() | st.none()), min_size=1))
def test_folds_from_a_rows_inputs(check_hashed_folds, rows):
    check_hashed_folds([{"a": a, "n": n, "at": at and f"{at.isoformat()}Z"} for a, n, at in rows])


def test_a_decomposed_text_has_the_right_id_or_is_refused():
    fitted = sf.fit([sf.Categorical("c", oov_buckets=9)], {"c": ["caf\u00e9"]})
    encode = graph_encoder(fitted)
    assert encode({"c": ["cafe\u0301", "caf\u00e9", None]})["x_cat"].tolist() == [[11], [11], [1]]
    with pytest.raises(Exception, match="'c' has an accent apart from its letter"):
        encode({"c": ["the\u0301"]})


@pytest.mark.parametrize(
    ("feature", "fitted_value", "value", "message"),
    [
        (sf.Timestamp("c", parts=["hour"]), "2024-07-01T09:00Z", "2024-07-01T09:00", "was fitted with a zone"),
        (sf.Timestamp("c", parts=["hour"]), "2024-07-01T09:00", "2024-07-01T09:00Z", "was fitted with no zone"),
        (sf.Timestamp("c", parts=["hour"], unit="ms"), 1_700_000_000_000, 1_700_000_000, "looks like a time in s"),
        (sf.Numeric("c"), 1.0, 1e300, "is too large for float32"),
    ],
)
def test_what_encode_refuses_fails_the_run(feature, fitted_value, value, message):
    with pytest.raises(Exception, match=f"'c' {message}"):
        graph_encoder(sf.fit([feature], {"c": [fitted_value]}))({"c": [value]})
