"""Parquet with views, encrypted columns or structs that show no fields is read by every route, or refused by name."""

import base64

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyarrow.parquet import encryption

import sparkfeat as sf
from sparkfeat.petastorm import make_batch_reader, make_transform_spec
from sparkfeat.spark import FeatureEncoder, read_input
from sparkfeat.torch import Loader
from tests.helpers import assert_same_batch, fit, in_order_of, joined, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore:.*(unsupported|not part of the schema)")

HAS_VIEWS = hasattr(pa, "string_view")
ROWS = {
    "row": [0, 1, 2, 3],
    "shop": ["a", None, "a shop with a long name", "a"],
    "tags": [["x", "y"], None, [], ["y"]],
    "device": [{"os": "ios"}, None, {"os": None}, {"os": "android"}],
    "label": [0, 1, 1, 0],
}
FEATURES = [sf.Categorical("shop"), sf.Sequence(sf.Categorical("tags"), max_length=2), sf.Categorical("device.os")]
FITTED = fit(FEATURES, ROWS)


def through_petastorm(path, fitted):
    spec = make_transform_spec(fitted, keep=["row"])
    with make_batch_reader(path.as_uri(), transform_spec=spec, reader_pool_type="dummy") as reader:
        return in_order_of(joined(reader), "row")


def require_the_rows(path):
    assert sf.fit(FEATURES, path).fingerprint == FITTED.fingerprint
    loaded = in_order_of(joined(Loader(path, FITTED, keep=["row"])), "row")
    assert_same_batch(loaded, FITTED.encode(ROWS))


def write_views(path):
    """Returns whether this pyarrow can. Otherwise deltalake writes some."""
    if not HAS_VIEWS:
        write_deltalake(path.with_name("delta"), pa.table(ROWS))
        DeltaTable(path.with_name("delta")).delete("row = 0")
        [file] = DeltaTable(path.with_name("delta")).file_uris()
        path.symlink_to(file)
        return False
    text = pa.string_view()
    types = {"shop": text, "tags": pa.list_view(text), "device": pa.struct({"os": text})}
    write_parquet(path, {name: pa.array(values, types.get(name)) for name, values in ROWS.items()})
    return True


def write_after_a_delete(path):
    write_deltalake(path, pa.table({name: [*values, 9 if name == "row" else None] for name, values in ROWS.items()}))
    DeltaTable(path).delete("row = 9")


def test_views_in_parquet(tmp_path):
    if write_views(path := tmp_path / "a.parquet"):
        require_the_rows(path)
        assert_same_batch(through_petastorm(path, FITTED), FITTED.encode(ROWS))
        plain = write_parquet(tmp_path / "plain.parquet", ROWS)
        assert sf.infer_features(path, label="label") == sf.infer_features(plain, label="label")
        return
    for read in (require_the_rows, lambda path: through_petastorm(path, FITTED)):
        with pytest.raises(sf.SparkfeatError, match=r"a.parquet has .* pyarrow 14.* too old .*string_view"):
            read(path)


@pytest.mark.parametrize("change", ["delete", "merge", "optimize"])
def test_a_delta_table_that_deltalake_changed(tmp_path, change):
    if change == "delete":
        write_after_a_delete(tmp_path)
    else:
        write_deltalake(tmp_path, pa.table(ROWS)[:2])
    if change == "merge":
        merge = DeltaTable(tmp_path).merge(pa.table(ROWS), "s.row = t.row", source_alias="s", target_alias="t")
        merge.when_matched_update_all().when_not_matched_insert_all().execute()
    if change == "optimize":
        write_deltalake(tmp_path, pa.table(ROWS)[2:], mode="append")
        DeltaTable(tmp_path).optimize.z_order(["row"])
    if HAS_VIEWS:
        require_the_rows(tmp_path)
        return
    with pytest.raises(sf.SparkfeatError, match="is too old to read, such as string_view"):
        require_the_rows(tmp_path)


@pytest.mark.slow
def test_views_on_spark(spark, tmp_path):
    write_after_a_delete(delta := tmp_path / "table")
    if not write_views(path := tmp_path / "a.parquet"):
        with pytest.raises(sf.SparkfeatError, match="is too old to read"):
            FeatureEncoder(FEATURES).fit_parquet(spark, path)
        return
    assert FeatureEncoder(FEATURES).fit_parquet(spark, path).fitted.fingerprint == FITTED.fingerprint
    for table in (path, delta):
        rows = read_input(spark, table, FEATURES).select(*ROWS).collect()
        assert [row.asDict(recursive=True) for row in rows] == pa.table(ROWS).to_pylist()


def test_a_stored_run_end_type(tmp_path):
    """Other writers than pyarrow store such a column's values, and its type in the Arrow schema."""
    table = pa.table(ROWS)
    stored = table.schema.set(1, pa.field("shop", pa.run_end_encoded(pa.int32(), pa.string())))
    table = table.replace_schema_metadata({"OTHER:schema": base64.b64encode(stored.serialize())})
    path = write_parquet(tmp_path / "a.parquet", table)
    content = path.read_bytes().replace(b"ARROW:schema", b"FIRST:schema")
    path.write_bytes(content.replace(b"OTHER:schema", b"ARROW:schema"))
    require_the_rows(path)
    assert_same_batch(through_petastorm(path, FITTED), FITTED.encode(ROWS))


def test_a_struct_that_pandas_stored_as_nulls_has_null_fields(tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.iloc[[1]].to_parquet(tmp_path / "a.parquet", index=False)
    frame.iloc[[0, 2, 3]].to_parquet(tmp_path / "b.parquet", index=False)
    require_the_rows(tmp_path)
    by_os = fit([sf.Categorical("device.os")], ROWS)
    assert_same_batch(through_petastorm(tmp_path, by_os), by_os.encode(ROWS))
    with pytest.raises(sf.SparkfeatError, match="'device.oss' is not in .*b.parquet. Did you mean 'device.os'"):
        sf.fit([sf.Categorical("device.oss")], tmp_path)


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_a_missing_struct_or_list_of_structs_leaves_the_types_of_its_fields(tmp_path, missing):
    rows = {"user": [{"id": 7}, None], "items": [[{"sku": "a"}], None]}
    pd.DataFrame(rows)[:1].to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"user": [missing], "items": [missing]}).to_parquet(tmp_path / "b.parquet")
    features = [sf.Categorical("user.id"), sf.Sequence(sf.Categorical("items.sku"), max_length=1)]
    fitted = sf.fit(features, tmp_path)
    assert fitted.fingerprint == fit(features, rows).fingerprint
    assert_same_batch(joined(Loader(tmp_path, fitted)), fitted.encode(rows))


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key, master_key):
        return base64.b64encode(key)


def write_encrypted(path, plaintext_footer):
    keys = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["shop"]}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda _: PlainKeys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), keys)
    return write_parquet(path, ROWS, encryption_properties=properties, row_group_size=3)


def test_an_encrypted_column_is_named_and_the_others_are_read(tmp_path):
    path = write_encrypted(tmp_path / "a.parquet", plaintext_footer=True)
    others = sf.fit(FEATURES[1:], path)
    expected = fit(FEATURES[1:], ROWS).encode(ROWS)
    assert_same_batch(joined(Loader(path, others)), expected)
    assert "encrypted column 'shop'" in str(sf.infer_features(path, label="label"))
    for read in (
        lambda: sf.fit(FEATURES, path),
        lambda: Loader(path, FITTED),
        lambda: through_petastorm(path, FITTED),
    ):
        with pytest.raises(sf.SparkfeatError, match="a.parquet has the encrypted column 'shop'"):
            read()


def test_an_encrypted_footer_is_named(tmp_path):
    path = write_encrypted(tmp_path / "a.parquet", plaintext_footer=False)
    with pytest.raises(sf.SparkfeatError, match="a.parquet is encrypted"):
        sf.fit(FEATURES, path)
