"""The rules of the stages, as a loop over every pair of a row and an event. Times are plain numbers."""

import math

AGGREGATES = {"sum": math.fsum, "mean": lambda values: math.fsum(values) / len(values), "min": min, "max": max}


def seen(row, events, delay, window=math.inf):
    """The `known` and the `value` of the events that the row sees, oldest first."""
    if row["key"] is None or row["time"] is None:
        return []
    cutoff = row["time"] - delay
    own = [event for event in events if event["key"] == row["key"] and event["known"] is not None]
    pairs = [(event["known"], event["value"]) for event in own if cutoff - window <= event["known"] < cutoff]
    return sorted((known, value) for known, value in pairs if value is not None and value == value)


def aggregate(function, row, events, delay, window, second=10**6):
    pairs = [pair for pair in seen(row, events, delay, window) if math.isfinite(pair[1])]
    if function == "count":
        return len(pairs)
    if not pairs:
        return None
    if function == "time_since_last":
        return (row["time"] - pairs[-1][0]) / second
    return AGGREGATES[function]([value for _, value in pairs])


def history(row, events, delay, max_length):
    return [value for _, value in seen(row, events, delay)[-max_length:]]
