"""Names for column types, such as `int64` and `list<string>`, which Arrow's and Spark's types share.

They are stored with a fit, so they never follow pyarrow's own spelling, and they say nothing of the layout: a
dictionary of large strings is a `string`.
"""

import functools

import pyarrow as pa

VECTOR_FIELDS = ["type", "size", "indices", "values"]

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
TIMES = {"date": pa.date32(), "timestamp": pa.timestamp("us", "UTC"), "timestamp_ntz": pa.timestamp("us")}

# By the id of the type. pyarrow 14 has no views.
_PLAIN_OF_VIEW = (
    {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
    if hasattr(pa, "string_view")
    else {}
)

_FAMILIES = {
    "int": "number",
    "uint": "number",
    "float": "number",
    "decimal": "number",
    "bool": "bool",
    "string": "text",
    "binary": "text",
    "date": "time",
    "timestamp": "time",
    "timestamp_ntz": "time",
    "duration": "duration",
    "time_of_day": "time_of_day",
    "null": "null",
}


@functools.lru_cache(maxsize=256)
def type_name(type_: pa.DataType) -> str:
    """The stored name of an Arrow type, such as 'int64', 'string' or 'list<float32>'."""
    type_ = plain_type(type_)
    if pa.types.is_dictionary(type_):
        return type_name(type_.value_type)
    if is_list(type_):
        return f"list<{type_name(type_.value_type)}>"
    if is_vector(type_):
        return "vector"
    if pa.types.is_floating(type_):
        return f"float{type_.bit_width}"
    if pa.types.is_decimal(type_):
        return f"decimal({type_.precision},{type_.scale})"
    if pa.types.is_date(type_):
        return "date"
    if pa.types.is_timestamp(type_):
        return "timestamp" if type_.tz else "timestamp_ntz"
    if is_period(type_):
        return "timestamp_ntz"
    if pa.types.is_duration(type_):
        return "duration"
    if pa.types.is_time(type_):
        return "time_of_day"
    if pa.types.is_fixed_size_binary(type_):
        return "binary"
    return str(type_).removeprefix("large_")


def arrow_type(name: str) -> pa.DataType:
    """The Arrow type that has this name. It is the inverse of `type_name`, for single values only."""
    if stem(name) == "decimal":
        sizes = name[len("decimal(") : -1].split(",")
        return pa.decimal128(*map(int, sizes))
    return TIMES.get(name) or pa.type_for_alias(name)


def stem(name: str) -> str:
    """A type's name without its sizes: 'int' for 'int32', 'decimal' for 'decimal(9,2)'."""
    return name.partition("(")[0].rstrip("0123456789")


@functools.lru_cache(maxsize=256)
def family(name: str) -> str | None:
    """'number', 'bool', 'text', 'time', 'duration', 'time_of_day' or 'null'. None for what is no single value."""
    return _FAMILIES.get(stem(name))


def element(name: str) -> str:
    """The type inside any number of lists."""
    while name.startswith("list<"):
        name = name[len("list<") : -1]
    return "float64" if name == "vector" else name


def plain_type(type_: pa.DataType) -> pa.DataType:
    """The type of the same values with no views and no run-end encoding, at any depth."""
    if not type_.num_fields:
        if pa.types.is_dictionary(type_):
            return pa.dictionary(type_.index_type, plain_type(type_.value_type), type_.ordered)
        return _PLAIN_OF_VIEW.get(type_.id, type_)
    if pa.types.is_run_end_encoded(type_):
        return plain_type(type_.value_type)
    fields = [type_.field(index) for index in range(type_.num_fields)]
    plain = [field.with_type(plain_type(field.type)) for field in fields]
    if pa.types.is_union(type_) or (plain == fields and not is_list_view(type_)):
        return type_
    if pa.types.is_struct(type_):
        return pa.struct(plain)
    if pa.types.is_map(type_):
        return pa.map_(*plain[0].type, keys_sorted=type_.keys_sorted)
    if pa.types.is_fixed_size_list(type_):
        return pa.list_(plain[0], type_.list_size)
    return pa.list_(plain[0]) if pa.types.is_list(type_) else pa.large_list(plain[0])


def is_list(type_: pa.DataType) -> bool:
    has_list_class = isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return has_list_class and not pa.types.is_map(type_)  # A MapType is a ListType too.


def is_vector(type_: pa.DataType) -> bool:
    """Whether this is the struct in which Spark keeps an ML Vector."""
    return bool(pa.types.is_struct(type_)) and [field.name for field in type_] == VECTOR_FIELDS


def is_period(type_: pa.DataType) -> bool:
    """Whether this is a period of pandas, which is read as the time at which it starts."""
    return isinstance(type_, pa.BaseExtensionType) and type_.extension_name == "pandas.period"


def is_list_view(type_: pa.DataType) -> bool:
    return type(type_).__name__ in ("ListViewType", "LargeListViewType")  # pyarrow 14 has neither class.
