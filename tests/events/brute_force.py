"""The meaning of each entry, as a loop over every pair of a row and an event. Times are plain numbers of seconds."""

import math
import statistics

import sparkfeat as sf

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
AGGREGATES = {
    "sum": math.fsum,
    "mean": lambda values: math.fsum(values) / len(values),
    "std": lambda values: statistics.stdev(values) if len(values) > 1 else None,
    "min": min,
    "max": max,
    "last": lambda values: values[-1],
}


def join(events, rows, tables):
    """The rows, which are dicts, with the new columns."""
    delay = seconds(events.delay or "0s")
    rows = [dict(row) for row in rows]
    for entry in events.entries:
        compute = {sf.Window: window, sf.Recent: recent, sf.AsOf: as_of, sf.Outcome: outcome}[type(entry)]
        for row in rows:
            row |= compute(entry, row, row.get(events.time), tables[entry.table.name], delay)
    return rows


def seconds(duration):
    return int(duration[:-1]) * SECONDS[duration[-1]]


def plain(value):
    return None if value != value else value


def known_at(table, event, delay):
    """An event that was known more than the delay before it happened counts as known only then."""
    if not (table.known_at or table.time):
        return -math.inf
    known, happened = event[table.known_at or table.time], event[table.time or table.known_at]
    return known if None in (known, happened) else max(known, happened - delay)


def in_order(entry, row, table, clock, columns):
    """The pairs of a time and an event that has the row's keys and is wanted, oldest first."""
    if any(plain(row[own]) is None for own in entry.by):
        return []
    own = [event for event in table if all(event[theirs] == row[own] for own, theirs in entry.by.items())]
    own = [event for event in own if clock(event) is not None]
    if name := entry.table.id:
        once = {(clock(event), event[name]): event for event in own if event[name] is not None}
        own = [*once.values(), *(event for event in own if event[name] is None)]
        columns = [name, *columns]
    own = [event for event in own if all(plain(event[name]) in values for name, values in entry.where.items())]

    def order(event):
        values = [plain(event[name]) for name in columns if name]
        return clock(event), [(value is not None, value) for value in values]

    return [(clock(event), event) for event in sorted(own, key=order)]


def earlier(entry, row, time, table, delay, columns):
    pairs = in_order(entry, row, table, lambda event: known_at(entry.table, event, delay), columns)
    return [pair for pair in pairs if pair[0] == -math.inf or (time is not None and pair[0] < time - delay)]


def aggregate(function, pairs, column, time=None, own=None, half_life=None):
    pairs = [(known, event[column] if column else 1) for known, event in pairs]
    pairs = [(known, value) for known, value in pairs if value not in (None, math.inf, -math.inf) and value == value]
    values = [value for _, value in pairs]
    if function in ("count", "distinct"):
        return len(values if function == "count" else set(values))
    if not values:
        return None
    if function == "time_since_last":
        return time - pairs[-1][0]
    if function == "ratio":
        mean = AGGREGATES["mean"](values)
        return own / mean if mean and own is not None and math.isfinite(own / mean) else None
    if function.startswith("decayed"):
        now = time if function == "decayed_sum" else pairs[-1][0]  # A mean is the same at any time.
        weights = [0.5 ** ((now - known) / seconds(half_life)) for known, _ in pairs]
        total = math.fsum(weight * value for weight, value in zip(weights, values, strict=True))
        return total if function == "decayed_sum" else total / math.fsum(weights)
    return AGGREGATES[function](values)


def window(entry, row, time, table, delay):
    seen = earlier(entry, row, time, table, delay, [entry.column])
    columns = {}
    for function in entry.functions:
        for length in entry.windows:
            if isinstance(length, int):
                pairs = seen[-length:]
            else:
                pairs = [pair for pair in seen if length == "all" or pair[0] >= time - delay - seconds(length)]
            value = aggregate(function, pairs, entry.column, time, row.get(entry.column), entry.half_life)
            columns[f"{entry.name}_{function}_{length}"] = value
    return columns


def recent(entry, row, time, table, delay):
    pairs = earlier(entry, row, time, table, delay, entry.columns)[-entry.max_length :]
    lists = {f"{entry.name}_{name}": [plain(event[name]) for _, event in pairs] for name in entry.columns}
    return lists | {f"{entry.name}_age": [time - known for known, _ in pairs]}


def as_of(entry, row, time, table, delay):
    pairs = in_order(entry, row, table, lambda event: known_at(entry.table, event, math.inf), [entry.table.time])
    seen = [event for known, event in pairs if known == -math.inf or (time is not None and known <= time - delay)]
    return {f"{entry.name}_{name}": plain(seen[-1][name]) if seen else None for name in entry.columns}


def outcome(entry, row, time, table, delay):
    clock, horizon = entry.table.time, seconds(entry.horizon)
    end = max((event[clock] for event in table if event[clock] is not None), default=-math.inf)
    if time is None or time + horizon > end:
        return {entry.name: None}
    pairs = in_order(entry, row, table, lambda event: event[clock], [entry.column])
    following = [pair for pair in pairs if time < pair[0] <= time + horizon]
    return {entry.name: aggregate(entry.function, following, entry.column)}
