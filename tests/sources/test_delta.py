"""A Delta table gives the rows that its log says it has."""

import datetime
import json
import shutil
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.sources.delta import open_parquet_or_delta
from sparkfeat.sources.parquet import UniformTable
from sparkfeat.storage.delta_versions import as_of
from tests.helpers import run_python
from tests.sources.delta_log import Log, field, struct_of

N = [field("n", "long")]
JULY = datetime.datetime(2024, 7, 1, tzinfo=datetime.UTC)
HOUR = datetime.timedelta(hours=1)


def rows_of(path, columns=None):
    table = open_parquet_or_delta(path, columns)
    uniform = UniformTable(table, (), (), columns)
    return [row for group in range(len(table.groups)) for batch in uniform.read(group) for row in batch.to_pylist()]


def numbers(path):
    return [row["n"] for row in rows_of(path)]


def test_removed_rows_are_gone_and_a_checkpoint_stands_for_its_commits(tmp_path):
    write_deltalake(tmp_path, pa.table({"n": [1, 2]}))
    write_deltalake(tmp_path, pa.table({"n": [3, 4]}), mode="overwrite")
    DeltaTable(tmp_path).delete("n = 3")
    DeltaTable(tmp_path).create_checkpoint()
    write_deltalake(tmp_path, pa.table({"n": [5], "later": ["x"]}), mode="append", schema_mode="merge")
    assert numbers(as_of(tmp_path, 0)) == [1, 2]
    for version in (0, 1):
        (tmp_path / "_delta_log" / f"{version:020}.json").unlink()
    assert sorted(rows_of(tmp_path), key=lambda row: row["n"]) == [{"n": 4, "later": None}, {"n": 5, "later": "x"}]
    with pytest.raises(sf.SparkfeatError, match="at version 0, "):
        numbers(as_of(tmp_path, 0))


@settings(max_examples=15)
@given(st.sets(st.integers(0, 99), min_size=1) | st.just(set(range(100))), st.integers(7, 120), st.integers(8, 900))
def test_a_deletion_vector_takes_its_rows_out_of_any_row_groups(tmp_path_factory, deleted, group_rows, chunk_bytes):
    log = Log(tmp_path_factory.mktemp("table") / "a b ü")
    data = {"n": list(range(100)), "text": [f"t{n % 7}" for n in range(100)]}
    name = "x=ü %/part.parquet"
    whole = log.add(name, data, row_group_size=group_rows)
    log.commit(log.protocol("deletionVectors"), log.metadata([*N, field("text", "string")]), whole)
    log.commit(log.remove(name), log.add(name, deleted=deleted))
    table = open_parquet_or_delta(log.folder, None)
    batches = [b for g in range(len(table.groups)) for b in table.read(g, dict.fromkeys(data, ""), chunk_bytes, 1)]
    kept = [{"n": n, "text": f"t{n % 7}"} for n in range(100) if n not in deleted]
    assert [row for batch in batches for row in batch.to_pylist()] == kept
    assert sum(group.rows for group in table.groups) == len(kept)
    assert numbers(as_of(log.folder, 0)) == data["n"]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_are_renamed_dropped_and_added(tmp_path, mode):
    def stored(name, type_, id_):
        return pa.field(name if mode == "name" else f"any-{id_}", type_, metadata={"PARQUET:field_id": str(id_)})

    def fields(first, second, inner):
        item = struct_of(field(inner, "long", "c4", 4), *([field("new", "string", "c7", 7)] if inner == "sku" else []))
        items = {"type": "array", "elementType": item, "containsNull": True}
        return [first, second, field("items", items, "c3", 3), field("day", "date", "c5", 5)]

    item = pa.struct([stored("c4", pa.int64(), 4)])
    schema = pa.schema([stored("c1", pa.int64(), 1), stored("c2", pa.string(), 2), stored("c3", pa.list_(item), 3)])
    data = pa.table([[1, 2], ["old", "old"], [[{item[0].name: 9}, None], None]], schema=schema)
    log, settings = Log(tmp_path), {"columnMapping_mode": mode, "columnMapping_maxColumnId": "7"}
    before = fields(field("a", "long", "c1", 1), field("b", "string", "c2", 2), "id")
    file = log.add("ab/part.parquet", data, {"c5": "2024-07-01"})
    log.commit(log.protocol("columnMapping"), log.metadata(before, ["day"], **settings), file)
    after = fields(field("b", "long", "c1", 1), field("a", "string", "c6", 6), "sku")
    log.commit(log.metadata(after, ["day"], **settings))

    assert rows_of(as_of(tmp_path, 0))[0] == {"a": 1, "b": "old", "items": [{"id": 9}, None], "day": JULY.date()}
    assert rows_of(tmp_path) == [
        {"b": 1, "a": None, "items": [{"sku": 9, "new": None}, None], "day": JULY.date()},
        {"b": 2, "a": None, "items": None, "day": JULY.date()},
    ]
    assert rows_of(tmp_path, ["ITEMS.sku", "day"]) == [
        {"ITEMS.sku": [9, None], "day": JULY.date()},
        {"ITEMS.sku": None, "day": JULY.date()},
    ]


def test_partition_values_have_the_tables_types(tmp_path):
    types = {"code": "string", "i": "integer", "flag": "boolean", "price": "decimal(4,2)", "at": "timestamp"}
    values = {"code": "007", "i": "7", "flag": "true", "price": "1.50", "at": "2024-07-01 00:00:00"}
    log = Log(tmp_path)
    files = [log.add("a.parquet", {"n": [0]}, values), log.add("b.parquet", {"n": [1]}, dict.fromkeys(values))]
    files.append(log.add("c.parquet", {"n": [2]}, dict.fromkeys(values, "")))
    log.commit(log.protocol(), log.metadata([*N, *(field(*pair) for pair in types.items())], list(types)), *files)
    assert rows_of(tmp_path) == [
        {"n": 0, "code": "007", "i": 7, "flag": True, "price": Decimal("1.50"), "at": JULY},
        *({"n": n, **dict.fromkeys(values)} for n in (1, 2)),
    ]
    assert sf.fit([sf.Categorical("code")], tmp_path).decode("code", [3]).tolist() == ["007"]


@pytest.mark.parametrize("is_in_checkpoint", [False, True])
def test_a_timestamp_partition_needs_a_known_zone(tmp_path, is_in_checkpoint):
    def table(name, text, writer):
        log = Log(tmp_path / name)
        start = [log.protocol(), log.metadata([*N, field("at", "timestamp")], ["at"])]
        log.commit({"commitInfo": {"engineInfo": writer}}, *start, log.add("a.parquet", {"n": [0]}, {"at": text}))
        log.commit({"commitInfo": {"engineInfo": writer}})
        if is_in_checkpoint:
            DeltaTable(log.folder).create_checkpoint()
            (log.folder / "_delta_log" / f"{0:020}.json").unlink()
        return log.folder

    assert rows_of(table("zoned", "2024-07-01T00:00:00.000000Z", "Apache-Spark"), ["at"]) == [{"at": JULY}]
    assert rows_of(table("own", "2024-07-01 00:00:00", "delta-rs:py-1.0.0"), ["at"]) == [{"at": JULY}]
    unknown = table("unknown", "2024-07-01 00:00:00", "Apache-Spark")
    assert rows_of(unknown, ["n"]) == [{"n": 0}]
    with pytest.raises(sf.SparkfeatError, match="partition 'at' holds '2024-07-01 00:00:00', in a zone.*DataFrame"):
        sf.fit([sf.Timestamp("at", parts=["hour"])], unknown)


def test_deletion_vectors_are_refused_under_an_older_deltalake(tmp_path, monkeypatch):
    log = Log(tmp_path)
    log.commit(log.protocol("deletionVectors"), log.metadata(N), log.add("a.parquet", {"n": [0, 1]}))
    log.commit(log.remove("a.parquet"), log.add("a.parquet", deleted=[0]))
    monkeypatch.setattr("deltalake.__version__", "1.6.6")
    assert numbers(as_of(tmp_path, 0)) == [0, 1]
    with pytest.raises(sf.SparkfeatError, match=r"deletion vectors.*deltalake 1\.6\.6.*deltalake>=1\.7"):
        numbers(tmp_path)


@pytest.mark.parametrize("staging", ["_commits", "_staged_commits"])
def test_commits_that_are_not_yet_backfilled_are_refused(tmp_path, staging):
    log = Log(tmp_path)
    protocol = log.protocol(for_writers=["coordinatedCommits-preview"])
    log.commit(protocol, log.metadata(N), log.add("0.parquet", {"n": [0]}), at=JULY.timestamp())
    log.commit(log.add("1.parquet", {"n": [1]}), at=(JULY + HOUR).timestamp())
    last = log.add("2.parquet", {"n": [2]})
    (tmp_path / "_delta_log" / staging).mkdir()
    (tmp_path / "_delta_log" / staging / f"{2:020}.{log.id}.json").write_text(json.dumps(last))
    for path in (tmp_path, as_of(tmp_path, 2), as_of(tmp_path, timestamp=JULY + 2 * HOUR)):
        with pytest.raises(sf.SparkfeatError, match="not yet backfilled version 2.*version=1"):
            numbers(path)
    assert (numbers(as_of(tmp_path, 1)), numbers(as_of(tmp_path, timestamp=JULY))) == ([0, 1], [0])
    log.commit(last)
    assert numbers(tmp_path) == [0, 1, 2]


def test_lists_of_a_fixed_size_and_maps_keep_their_rows_beside_nulls(tmp_path):
    lists, maps = [[1, 2], None, [3, 4], None], [[("a", 1)], None, [], [("b", None), ("c", 3)]]
    size = -1 if pa.__version__.startswith("14.") else 2  # That one cannot write a null of a fixed size.
    data = {
        "list": pa.array(lists, pa.list_(pa.int64(), size)),
        "map": pa.array(maps, pa.map_(pa.string(), pa.int64())),
    }
    array = {"type": "array", "elementType": "long", "containsNull": True}
    map_ = {"type": "map", "keyType": "string", "valueType": "long", "valueContainsNull": True}
    log = Log(tmp_path)
    log.commit(log.protocol(), log.metadata([field("list", array), field("map", map_)]), log.add("a.parquet", data))
    assert rows_of(tmp_path) == [{"list": one, "map": other} for one, other in zip(lists, maps, strict=True)]


def test_a_commit_counts_as_later_than_the_one_before(tmp_path):
    log = Log(tmp_path)
    log.commit(log.protocol(), log.metadata(N), log.add("0.parquet", {"n": [0]}), at=1000)
    log.commit(log.add("1.parquet", {"n": [1]}), at=3000)
    log.commit(log.add("2.parquet", {"n": [2]}), at=2000)
    assert numbers(as_of(tmp_path, timestamp=datetime.datetime.fromtimestamp(2500, datetime.UTC))) == [0]


@pytest.mark.parametrize("start", ["file://", "file:", ""])
def test_sparks_timestamps_are_instants_and_a_clone_has_its_files_elsewhere(tmp_path, start):
    source, clone = Log(tmp_path / "a b"), Log(tmp_path / "clone")
    file = source.add("a.parquet", {"at": [JULY, JULY + HOUR]}, deleted=[0], use_deprecated_int96_timestamps=True)
    file["add"]["path"] = (source.folder / "a.parquet").as_uri().replace("file://", start)
    clone.commit(clone.protocol("deletionVectors"), clone.metadata([field("at", "timestamp")]), file)
    assert rows_of(clone.folder) == [{"at": JULY + HOUR}]


@pytest.mark.parametrize("setting", ["false", "true", "True"])
def test_a_time_chooses_the_version(tmp_path, setting):
    in_commit = setting != "false"
    log = Log(tmp_path / "t")
    for n in range(3):
        time = (JULY + n * HOUR).timestamp()
        info = {"commitInfo": {"inCommitTimestamp": round(time * 1000)} if in_commit else {}}
        protocol = log.protocol(for_writers=["inCommitTimestamp"] if in_commit else [])
        start = [] if n else [protocol, log.metadata(N, enableInCommitTimestamps=setting)]
        log.commit(info, *start, log.add(f"{n}.parquet", {"n": [n]}), at=None if in_commit else time)
    for time, expected in [(JULY, [0]), ("2024-07-01T03:59:59+02:00", [0, 1]), (datetime.date(2024, 7, 2), [0, 1, 2])]:
        assert numbers(as_of(log.folder, timestamp=time)) == expected
    assert numbers(tmp_path / "t@20240701010000000") == numbers(tmp_path / "t@v1") == [0, 1]
    for options in ({"version": 1}, {"versionAsOf": "1"}, {"timestampAsOf": "2024-07-01 01:30", "format": "delta"}):
        assert sf.fit([sf.Numeric("n")], log.folder, **options).data_version == 1
    for options, message in [
        ({"timestamp": JULY - HOUR}, "has no version at 2024-06-30 23:00.*begins at 2024-07-01 00:00"),
        ({"timestamp": "2999-01-01"}, "is in the future"),
        ({"timestamp": "July"}, "timestamp must be a time such as"),
        ({"version": 3}, "has no version 3. Its latest is 2"),
        ({"version": -1}, "version must be a whole number"),
        ({"version": 1, "timestamp": JULY}, "is chosen twice"),
    ]:
        with pytest.raises(sf.SparkfeatError, match=message):
            sf.fit([sf.Numeric("n")], log.folder, **options)


def test_other_data_has_no_versions(tmp_path):
    (path := tmp_path / "a.csv").write_text("n\n1\n")
    assert sf.fit([sf.Numeric("n")], path).data_version is None
    with pytest.raises(sf.SparkfeatError, match="is no Delta table, so it has no versions"):
        sf.fit([sf.Numeric("n")], path, version=0)


@pytest.mark.parametrize("feature", ["typeWidening", "catalogManaged", "ofTheFuture"])
def test_a_table_feature_that_cannot_be_read_is_named(tmp_path, feature):
    log = Log(tmp_path)
    log.commit(log.protocol(feature), log.metadata(N), log.add("a.parquet", {"n": [1]}))
    with pytest.raises(sf.SparkfeatError, match=rf"(?i){feature[:7]}.*give the DataFrame"):
        sf.fit([sf.Numeric("n")], tmp_path)


def test_a_vacuumed_file_is_named(tmp_path):
    write_deltalake(tmp_path, pa.table({"n": [1]}))
    [file] = tmp_path.glob("*.parquet")
    opened = open_parquet_or_delta(tmp_path, None)
    write_deltalake(tmp_path, pa.table({"n": [2]}), mode="overwrite")
    DeltaTable(tmp_path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    for read in (lambda: list(opened.scan(0, {"n": "int64"}, 1000)), lambda: numbers(as_of(tmp_path, 0))):
        with pytest.raises(sf.SparkfeatError, match=f"{file.name} is missing.*version 0.*VACUUM.*DataFrame"):
            read()


def test_a_table_with_no_files_and_a_missing_column(tmp_path):
    log = Log(tmp_path)
    log.commit(log.protocol(), log.metadata(N))
    with pytest.raises(sf.SparkfeatError, match="no rows to fit on"):
        sf.fit([sf.Numeric("n")], tmp_path)
    with pytest.raises(sf.SparkfeatError, match="'nn' is not in version 0 of .* Did you mean 'n'"):
        sf.fit([sf.Numeric("nn")], tmp_path)


def test_the_lineage_has_the_version_of_the_fit_or_its_update(tmp_path):
    write_deltalake(table := tmp_path / "t", pa.table({"shop": ["a"]}))
    fitted = sf.fit([sf.Categorical("shop")], table)
    write_deltalake(table, pa.table({"shop": ["b"]}), mode="append")
    sf.update(fitted, shutil.copytree(table, tmp_path / "moved")).save(tmp_path / "features")
    assert (fitted.data_version, sf.FittedFeatures.load(tmp_path / "features").data_version) == (0, 1)
    stored = json.loads((tmp_path / "features" / "features.json").read_text())["lineage"]["snapshot"]
    assert stored == {"table": DeltaTable(table).metadata().id, "version": 1}


@pytest.mark.slow
def test_a_forked_process_opens_a_table_and_the_extra_is_named(tmp_path):
    write_deltalake(tmp_path, pa.table({"n": [1]}))
    code = """
        import os
        import sparkfeat as sf
        fit = lambda: print(sf.fit([sf.Numeric("n")], sys.argv[1]).data_version, flush=True)
        try:
            fit()
            os.wait() if os.fork() else (fit(), os._exit(0))
        except ModuleNotFoundError as error:
            print(error)
    """
    assert run_python(code, tmp_path).split() == ["0", "0"]
    assert "pip install '.[delta]'" in run_python(code, tmp_path, without=["deltalake"])


def test_files_that_differ_only_in_their_field_ids_keep_their_own_columns(tmp_path):
    def stored(*ids):
        keys = [{"PARQUET:field_id": str(id_)} for id_ in ids]
        return pa.schema([pa.field(name, pa.int64(), metadata=key) for name, key in zip("xy", keys, strict=True)])

    log = Log(tmp_path)
    fields = [field("a", "long", "c1", 1), field("b", "long", "c2", 2)]
    log.commit(
        log.protocol("columnMapping"),
        log.metadata(fields, columnMapping_mode="id", columnMapping_maxColumnId="2"),
        log.add("first.parquet", pa.table([[1], [2]], schema=stored(1, 2))),
        log.add("second.parquet", pa.table([[2], [1]], schema=stored(2, 1))),
    )
    assert rows_of(tmp_path) == [{"a": 1, "b": 2}] * 2


def test_a_change_feeds_column_needs_no_id_but_the_tables_columns_do(tmp_path):
    numbered = pa.field("c1", pa.int64(), metadata={"PARQUET:field_id": "1"})
    updated = pa.table([[1, 2], [None, None]], schema=pa.schema([numbered, ("_change_type", pa.string())]))
    log = Log(tmp_path)
    fields = [field("n", "long", "c1", 1), field("m", "long", "c2", 2)]
    metadata = log.metadata(fields, columnMapping_mode="id", columnMapping_maxColumnId="2", enableChangeDataFeed="true")
    log.commit(log.protocol("columnMapping", for_writers=["changeDataFeed"]), metadata, log.add("a.parquet", updated))
    assert rows_of(tmp_path) == [{"n": 1, "m": None}, {"n": 2, "m": None}]
    log.commit(log.add("b.parquet", updated.append_column("c2", pa.array([3, 4]))))
    with pytest.raises(sf.SparkfeatError, match="b.parquet: .*by id, but 'c2' has none"):
        rows_of(tmp_path)
    log.commit(log.remove("b.parquet"), log.add("c.parquet", {"n": [5]}))
    with pytest.raises(sf.SparkfeatError, match="c.parquet: .*by id, but 'n' has none"):
        rows_of(tmp_path)


def test_a_folder_with_an_escape_is_not_taken_for_its_neighbour(tmp_path):
    for n, name in enumerate(["a b", "a%20b"]):
        log = Log(tmp_path / name)
        log.commit(log.protocol(), log.metadata(N), log.add(f"{n}.parquet", {"n": [n]}))
    with pytest.raises(sf.SparkfeatError, match="takes the %20 in its path for an escape"):
        numbers(tmp_path / "a%20b")
