"""Small related tables with a planted signal. Each function gives the arguments of `infer_events`."""

import numpy as np
import pandas as pd

import sparkfeat as sf

START = pd.Timestamp("2024-01-01")
ORDERS = sf.EventTable("orders", time="ordered", id="order_id")
USERS = sf.EventTable("users")


def after(amounts, unit):
    seconds = np.asarray(amounts) * pd.Timedelta(1, unit).total_seconds()
    return START + pd.to_timedelta(seconds.astype(np.int64), "s")


def draw(random, logits):
    return (random.random(len(logits)) < 1 / (1 + np.exp(-np.asarray(logits, float)))).astype(int)


def earlier_events(rows, events, on, time, window):
    """Each row, as `row`, beside each event of its key in the window before its `at`."""
    pairs = rows.reset_index(names="row").merge(events, on=on, suffixes=("_row", ""))
    age = pairs["at"] - pairs[time]
    return pairs[(age > pd.Timedelta(0)) & (age <= pd.Timedelta(window))]


def shop(seed=0, users=300, rows=2500, signal=1.0):
    """A user leaves after refunds in the last 30 days, and if they have few seats."""
    random = np.random.default_rng(seed)
    count = 20 * users
    orders = pd.DataFrame(
        {
            "order_id": np.arange(count),
            "user": random.integers(users, size=count),
            "ordered": after(np.sort(random.uniform(0, 360, count)), "D"),
            "kind": random.choice(["buy", "refund", "gift"], count),
            "amount": random.lognormal(3, 1, count).round(2),
        }
    )
    people = pd.DataFrame(
        {"user": np.arange(users), "seats": random.integers(1, 40, users), "height": random.normal(170, 9, users)}
    )
    visits = pd.DataFrame({"user": random.integers(users, size=rows), "at": after(random.uniform(90, 330, rows), "D")})
    refunds = earlier_events(visits, orders[orders["kind"] == "refund"], "user", "ordered", "30D").groupby("row").size()
    logits = 1.5 * refunds.reindex(visits.index, fill_value=0) - people["seats"].to_numpy()[visits["user"]] / 12
    visits["leaves"] = draw(random, signal * logits)
    return {
        "rows": visits,
        "tables": {ORDERS: orders, USERS: people},
        "time": "at",
        "label": "leaves",
        "keys": ["user"],
    }


def sales(seed=0, stores=12, days=200):
    """A store's daily sales follow a level that wanders, and its current price."""
    random = np.random.default_rng(seed)
    level = np.zeros((days, stores))
    for day in range(1, days):
        level[day] = 0.93 * level[day - 1] + random.normal(0, 0.4, stores)
    price = random.uniform(2, 6, (days // 5, stores)).round(2)
    units = 20 + level - price.repeat(5, axis=0) / 2 + random.normal(0, 0.4, level.shape)

    def by_day(values, name, step):
        day, store = np.indices(values.shape).reshape(2, -1)
        return {"store": [f"s{n}" for n in store], name: after(day * step, "D").date}

    sold = pd.DataFrame(by_day(units, "day", 1) | {"units": units.ravel()})
    prices = pd.DataFrame(by_day(price, "valid_from", 5) | {"price": price.ravel()})
    tables = {
        sf.EventTable("sold", time="day", known_at="day"): sold,
        sf.EventTable("prices", time="valid_from"): prices,
    }
    return {"rows": sold, "tables": tables, "time": "day", "label": "units", "keys": ["store"]}


def clicks(seed=0, users=60, rows=3000):
    """A user skips an ad after a busy five minutes, and buys from a brand that has had few complaints in an hour."""
    random = np.random.default_rng(seed)
    views = pd.DataFrame(
        {"viewer": random.integers(users, size=12_000), "seen": after(random.uniform(0, 12, 12_000), "h")}
    )
    ads = pd.DataFrame({"ad": np.arange(200), "brand": [f"b{n % 40}" for n in range(200)]})
    complaints = pd.DataFrame(
        {"brand": random.choice(ads["brand"], 900), "made": after(random.uniform(0, 12, 900), "h")}
    )
    shown = pd.DataFrame({"user": random.integers(users, size=rows), "ad": random.integers(200, size=rows)})
    shown["at"] = after(random.uniform(2, 12, rows), "h")
    busy = earlier_events(shown, views.rename(columns={"viewer": "user"}), "user", "seen", "5min").groupby("row").size()
    disliked = earlier_events(shown.merge(ads, how="left"), complaints, "brand", "made", "1h").groupby("row").size()
    busy, disliked = (counts.reindex(shown.index, fill_value=0) for counts in (busy, disliked))
    scores = np.array([1.2 * busy - 1.5, 2 - disliked, np.zeros(rows)]) + random.gumbel(size=(3, rows))
    shown["action"] = np.array(["skip", "buy", "look"])[scores.argmax(axis=0)]
    tables = {
        sf.EventTable("views", time="seen"): views,
        sf.EventTable("ads"): ads,
        sf.EventTable("complaints", time="made"): complaints,
    }
    return {"rows": shown, "tables": tables, "time": "at", "label": "action", "keys": [{"user": "viewer"}, "ad"]}


def listens(seed=0, users=100, rows=5000):
    """Whether a user skips depends on which songs they have just heard."""
    random = np.random.default_rng(seed)
    played = pd.DataFrame({"user": random.integers(users, size=rows), "song": random.integers(60, size=rows)})
    played["song"] = "song " + played["song"].astype(str)
    played["at"] = after(np.sort(random.uniform(0, 100, rows)), "D")
    tiring = played["song"].map({f"song {n}": value for n, value in enumerate(random.normal(0, 2, 60))})
    labelled = played.assign(skips=draw(random, tiring.groupby(played["user"]).shift().fillna(0)))
    tables = {sf.EventTable("played", time="at"): played}
    return {"rows": labelled, "tables": tables, "time": "at", "label": "skips", "keys": ["user"]}
