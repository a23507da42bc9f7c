"""The types of a stored table. One `add` shows little of them, so they widen as events come.

A column keeps the type in which it first came, until a value needs a wider one. The metadata of its field may say:

    empty      It has had only nulls, so any type may replace this one
    untyped    Its type was guessed from a file, as in `events.untyped`
    spells     For such text: the types of keys that it can be matched with. A key is stored by its text, so "1.5"
               is found by the number 1.5, but "1.50" is not
"""

import base64
import contextlib
import functools

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.types import PER_SECOND, family, stem, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.entries import AsOf, EventTable
from sparkfeat.events.plan import Pass, Plan, inexact_key_error
from sparkfeat.events.tables import LocalTable
from sparkfeat.events.untyped import Untyped, keys_of_text

_EMPTY, _UNTYPED, _SPELLS = b"empty", b"untyped", b"spells"
_KEY_TYPES = ["int64", "float64", "bool", "date", "timestamp_ntz"]


def schema_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


@functools.lru_cache(maxsize=256)
def read_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def stored_types(schema: pa.Schema) -> dict[str, str]:
    """As `Plan.passes` takes them."""
    types = {}
    for field in schema:
        if _has(field, _EMPTY) and pa.types.is_floating(field.type):  # pandas' type for any column with no value.
            types[field.name] = "null"
        else:
            types[field.name] = Untyped(type_name(field.type)) if _has(field, _UNTYPED) else type_name(field.type)
    return types


def require_spelled_keys(step: Pass, table: EventTable, schema: pa.Schema) -> None:
    """Refuses rows with typed keys, if the table's came as text that spells them in another way."""
    for feed in (feed for feed in step.feeds if feed.table == table):
        for name, type_ in zip(feed.keys, step.key_types, strict=True):
            field, spelled = schema.field(name), "int64" if stem(type_) == "decimal" else type_
            if _has(field, _SPELLS) and type_ != "string" and spelled not in _spelled_types(field):
                raise SparkfeatError(
                    f"Key column {name!r} of the table {table.name!r} came from a file as text, not all of which is "
                    f"plainly {type_}, as the rows' keys are. Give those as text, or fill the store from typed data."
                )


def in_stored_types(
    given: LocalTable, stored: pa.Schema, table: EventTable, plan: Plan
) -> tuple[dict[str, pa.Array], pa.Schema]:
    """New events in types that also hold the stored ones, and the table's schema from then on."""
    columns, fields, needs = {}, [], plan.table_needs(table)
    for name, values in given.columns.items():
        label, is_untyped = f"{name!r} of the table {table.name!r}", name in given.untyped
        field = stored.field(name) if name in stored.names else pa.field(name, pa.null(), metadata={_EMPTY: b""})
        if isinstance(values.type, pa.BaseExtensionType):
            values = values.storage
        if values.null_count == len(values):
            field = field.with_type(values.type) if pa.types.is_null(field.type) and not is_untyped else field
            values = pa.nulls(len(values), field.type)
        elif _has(field, _EMPTY):
            field = pa.field(name, values.type, metadata={_UNTYPED: b""} if is_untyped else None)
        elif values.type != field.type and not _is_same_clock(values, field, table, plan):
            try:
                values = _widened(_met(values, is_untyped, field, label), field.type, needs[name] == "key", label)
            except pa.ArrowException:
                way_out = f"If it is text, give types={{{name!r}: 'text'}} for each file." if is_untyped else "Cast it."
                raise SparkfeatError(
                    f"Column {label} holds {_shown(values.type)}, but the store has {_shown(field.type)} there, and "
                    f"neither can hold the other's values. {way_out}"
                ) from None
            field = field.with_type(values.type)
        if _has(field, _UNTYPED) and type_name(field.type) == "string" and needs[name] == "key":
            types = [type_ for type_ in _spelled_types(field) if _spells(values.drop_null(), type_)]
            field = field.with_metadata({_UNTYPED: b"", _SPELLS: " ".join(types)})
        columns[name] = values
        fields.append(field)
    return columns, pa.schema(fields)


def _has(field: pa.Field, mark: bytes) -> bool:
    return mark in (field.metadata or {})


def _shown(type_: pa.DataType) -> str:
    return str(type_) if hasattr(type_, "unit") else type_name(type_)


def _spelled_types(field: pa.Field) -> list[str]:
    return field.metadata[_SPELLS].decode().split() if _has(field, _SPELLS) else _KEY_TYPES


def _spells(texts: pa.Array, type_: str) -> bool:
    """Whether each text is what a key of that type is stored by."""
    try:
        keys_of_text(texts[:1], type_, "")
        return bool(_key_texts(keys_of_text(texts, type_, ""), "").cast(texts.type).equals(texts))
    except SparkfeatError:
        return False


def _key_texts(values: pa.Array, name: str) -> pa.Array:
    keys, codes = read_keys(values, name)
    return keys.take(codes).cast(pa.string())


def _is_same_clock(values: pa.Array, field: pa.Field, table: EventTable, plan: Plan) -> bool:
    """Timestamps that only place their events are not stored as they are, so their unit and zone do not matter."""
    if not pa.types.is_timestamp(values.type) or type_name(values.type) != type_name(field.type):
        return False
    entries = [entry for entry in plan.entries if entry.table == table]
    read = {name for entry in entries for name in [*entry._value_columns, *entry.where]} | {table.id}
    orders_versions = table.known_at and not table.id and any(isinstance(entry, AsOf) for entry in entries)
    return field.name not in read and not (orders_versions and field.name == table.time)


def _met(values: pa.Array, is_untyped: bool, field: pa.Field, label: str) -> pa.Array:
    """Where one side is text and the other is not, a type that was only guessed gives way."""
    new, stored = type_name(values.type), type_name(field.type)
    if stored == "string" and new != "string":
        is_integers = stem(new) == "int" and (is_untyped or _has(field, _UNTYPED))
        if is_integers or (not is_untyped and _has(field, _SPELLS) and new in _spelled_types(field)):
            return _key_texts(values, field.name)
    elif new == "string" and stored != "string":
        if stored == "int64" and _has(field, _UNTYPED):
            return values
        if is_untyped and family(stored) in ("number", "bool", "time"):
            return keys_of_text(values, stored, label)
    if (new == "string") != (stored == "string"):
        raise pa.ArrowInvalid
    return values


def _widened(values: pa.Array, stored: pa.DataType, is_key: bool, label: str) -> pa.Array:
    """The values in a type that also holds the stored ones. It raises Arrow's error if there is none."""
    new, old = type_name(values.type), type_name(stored)
    if (old, new) == ("int64", "string"):
        return values
    if family(old) == family(new) == "number":
        if is_key and stem(new) == "float" and _has_long_floats(values):
            raise SparkfeatError(inexact_key_error(label, new))
        return _widened_numbers(values, stored, is_key)
    if stem(old) != stem(new) and not (stored.num_fields and values.type.num_fields):
        raise pa.ArrowInvalid
    if family(old) in ("time", "duration", "time_of_day"):
        # `records` holds the units up to microseconds alike, but for a time of day.
        if family(old) != "time_of_day" and getattr(stored, "unit", None) in ("s", "ms"):
            unit = max(stored.unit, values.type.unit.replace("ns", "us"), key=PER_SECOND.__getitem__)
            stored = pa.duration(unit) if old == "duration" else pa.timestamp(unit, stored.tz)
        return values.cast(stored)
    type_ = _unified(stored, values.type)
    pa.array([], stored).cast(type_)  # An older pyarrow cannot add a field to the stored structs.
    return values.cast(type_)


def _widened_numbers(values: pa.Array, stored: pa.DataType, is_key: bool) -> pa.Array:
    stems = {stem(type_name(type_)) for type_ in (stored, values.type)}
    if len(stems) == 1:
        return values.cast(_unified(stored, values.type))
    # pandas makes floats of integers when one is null, and JSON has no decimals.
    if not pa.types.is_floating(stored) and not _has_long_floats(values):
        with contextlib.suppress(pa.ArrowException):
            return (values.cast(pa.string()) if "decimal" in stems else values).cast(stored)
        if "decimal" not in stems:
            with contextlib.suppress(pa.ArrowException):
                return values.cast(pa.int64()) if stored != pa.uint64() else values.cast(stored)
    if "float" in stems:
        values = values.cast(pa.string()) if pa.types.is_decimal(values.type) else values
        return values.cast(pa.float64(), safe=is_key)
    decimals = [type_ if pa.types.is_decimal(type_) else pa.decimal128(20, 0) for type_ in (stored, values.type)]
    return values.cast(decimals[1]).cast(_unified(*decimals))


def _has_long_floats(values: pa.Array) -> bool:
    if not pa.types.is_floating(values.type):
        return False
    exact_below = 2.0 ** (24 if pa.types.is_float32(values.type) else 53)
    return bool(as_mask(pc.greater_equal(pc.abs(values), exact_below)).any())


def _unified(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema({"": type_}) for type_ in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
