"""Lists that are in step: their declaration, and the refusal of unequal lengths on every route."""

import pytest

import sparkfeat as sf
from sparkfeat.features.specs import from_spec
from sparkfeat.inference.proposal import _as_python
from sparkfeat.petastorm import make_spark_converter, make_transform_spec
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import Loader
from tests.helpers import write_parquet
from tests.onnx.feeding import assert_close_batch, graph_encoder

ITEMS = sf.Sequence(sf.Categorical("items"), max_length=20)
AMOUNTS = sf.Sequence(sf.Numeric("amounts"), max_length=20, in_step_with="items")
ROWS = {"items": [["tea", "jam"], None, []], "amounts": [[1.0, None], [], None]}
UNEQUAL = {"items": [["jam"], ["tea"] * 25], "amounts": [[1.0], [2.0] * 26]}  # Both are cut to 20.
REFUSAL = "Columns 'items' and 'amounts' are in step, but have 25 and 26 steps in row"
FITTED = sf.fit([ITEMS, AMOUNTS], ROWS)


def amounts(**options):
    return sf.Sequence(sf.Numeric("amounts"), **{"max_length": 20, "in_step_with": "items", **options})


def dataframe(spark, rows):
    return spark.createDataFrame(list(zip(*rows.values(), strict=True)), "items array<string>, amounts array<double>")


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([ITEMS, amounts(in_step_with="item")], "'item', which is no other Sequence.* Did you mean 'items'"),
        ([amounts(in_step_with="amounts")], "no other Sequence among the inputs. Declare one"),
        ([sf.Categorical("items"), AMOUNTS], "no other Sequence"),
        ([sf.Text("items", max_length=20), AMOUNTS], "no other Sequence"),
        ([sf.Sequence(sf.Label("items", task="binary"), max_length=20), AMOUNTS], "no other Sequence"),
        ([ITEMS, AMOUNTS, amounts(name="more", in_step_with="amounts")], "which is itself in step with 'items'"),
        ([ITEMS, amounts(max_length=None)], "the same max_length, but have None and 20"),
        ([ITEMS, amounts(truncate="end")], "the same truncate, but have 'end' and 'start'"),
    ],
)
def test_a_wrong_declaration_is_refused(features, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.fit(features, ROWS)


def test_the_leader_is_given_by_its_name():
    with pytest.raises(sf.SparkfeatError, match="'amounts': in_step_with must be"):
        amounts(in_step_with=ITEMS)


def test_python_and_yaml_show_the_leader():
    assert _as_python(AMOUNTS) == "sf.Sequence(sf.Numeric('amounts'), max_length=20, in_step_with='items')"
    element = {"kind": "numeric", "column": "amounts"}
    assert from_spec({"kind": "sequence", "element": element, "max_length": 20, "in_step_with": "items"}) == AMOUNTS


def test_a_null_list_is_as_long_as_an_empty_one():
    batch = FITTED.encode(ROWS)
    assert batch["items_length"].tolist() == batch["amounts_length"].tolist() == [2, 0, 0]
    with pytest.raises(sf.SparkfeatError, match=r"have 1 and 0 steps in row 0 of a batch of 1: \['tea'\] and \[\]"):
        FITTED.encode([{"items": ["tea"], "amounts": None}])


@pytest.mark.parametrize("pairs", [[1, 2, 3, 4], [[1, 2], [3, 4]]])
def test_lengths_are_in_steps_of_the_width(pairs):
    rows = {"items": [["tea", "jam"]], "amounts": [pairs]}
    fitted = sf.fit([amounts(width=2), ITEMS], rows)
    assert_close_batch(graph_encoder(fitted)(rows), fitted.encode(rows))
    with pytest.raises(sf.SparkfeatError, match="have 4 and 2 steps"):
        fitted.encode(rows | {"items": [["tea"] * 4]})


def test_labels_may_be_in_step_and_are_checked_where_they_are_given():
    label = sf.Sequence(sf.Label("liked", task="binary"), max_length=20, in_step_with="items")
    fitted = sf.fit([ITEMS, label], {"items": [["tea", "jam"]], "liked": [[0, 1]]})
    assert list(fitted.encode({"items": [["tea"]]})) == ["items", "items_length"]
    with pytest.raises(sf.SparkfeatError, match="'items' and 'liked' are in step, but have 1 and 2"):
        fitted.encode({"items": [["tea"]], "liked": [[0, 1]]})


def test_the_error_has_the_row_and_the_start_of_its_lists():
    with pytest.raises(sf.SparkfeatError) as refusal:
        FITTED.encode(UNEQUAL)
    assert f"{REFUSAL} 1 of a batch of 2: ['tea', 'tea', 'tea', ...] and [2.0, 2.0, 2.0, ...]." in str(refusal.value)


ROUTES = {
    "fit": lambda path: sf.fit([ITEMS, AMOUNTS], path),
    "one row": lambda _: FITTED.encode([{name: values[1] for name, values in UNEQUAL.items()}]),
    "a file": FITTED.encode,
    "the loader": lambda path: list(Loader(path, FITTED)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_unequal_lengths_are_refused_before_truncation(route, tmp_path):
    with pytest.raises(sf.SparkfeatError, match=REFUSAL):
        ROUTES[route](write_parquet(tmp_path / "rows.parquet", UNEQUAL))


def test_the_onnx_graph_refuses_unequal_lengths():
    encode = graph_encoder(FITTED)
    assert_close_batch(encode(ROWS), FITTED.encode(ROWS))
    with pytest.raises(Exception, match="Columns 'items' and 'amounts' are in step, but differ in length"):
        encode(UNEQUAL)


@pytest.mark.slow
def test_spark_and_petastorm_refuse_unequal_lengths(spark, tmp_path):
    encoder, df = FeatureEncoder([ITEMS, AMOUNTS]), dataframe(spark, UNEQUAL)
    model, path = encoder.fit(dataframe(spark, ROWS)), write_parquet(tmp_path / "rows.parquet", UNEQUAL)
    converter = make_spark_converter(df)

    def by_petastorm():
        with converter.make_torch_dataloader(transform_spec=make_transform_spec(FITTED), num_epochs=1) as batches:
            list(batches)

    for route in (
        lambda: encoder.fit(df),
        lambda: encoder.fit_parquet(spark, path),
        lambda: model.transform(df).collect(),
        lambda: write_dataset(model, df, tmp_path / "of a DataFrame"),
        lambda: write_dataset(model, path, tmp_path / "of files"),
        by_petastorm,
    ):
        with pytest.raises(Exception, match=REFUSAL):
            route()
    converter.delete()


def test_a_follower_is_selected_only_with_its_leader():
    assert list(FITTED.select(["items"]).encode({"items": [["tea"]]})) == ["items", "items_length"]
    with pytest.raises(sf.SparkfeatError, match="'amounts' is in step with 'items', which is not selected"):
        FITTED.select(["amounts"])


def test_a_follower_is_updated_alone_and_compared():
    shops = sf.Sequence(sf.Categorical("shops"), max_length=20, in_step_with="items")
    rows = {"items": [["tea"]], "shops": [["a"]]}
    updated = sf.update(sf.fit([ITEMS, shops], rows), {"shops": [["b"]]}, only="shops")
    assert updated.decode("shops", [3, 4]).tolist() == ["a", "b"]
    assert [drift.psi for drift in sf.compare(FITTED, ROWS).features] == pytest.approx([0, 0])
