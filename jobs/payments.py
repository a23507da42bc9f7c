"""Finds fraud in card payments, whose labels are known seven days late.

python jobs/payments.py [DATA] [--output FOLDER]

DATA is a Parquet file or folder with the columns id, at, customer, terminal, amount, fraud and confirmed. Without it,
the payments are simulated.
"""

import argparse
import sys

import numpy as np
import pandas as pd
import pyarrow as pa

import sparkfeat as sf
from sparkfeat.torch import Predictor
from sparkfeat.workflow import train

WEEK = pd.Timedelta(days=7)
FRAUD = {"fraud": 1}
GENUINE = {"fraud": 0}

# The same data is two tables. A payment's amount is known at once, and whether it was a fraud only at `confirmed`.
payments = sf.EventTable("payments", time="at", id="id")
verdicts = sf.EventTable("verdicts", time="at", known_at="confirmed", id="id")

EVENTS = sf.EventFeatures(
    [
        # A thief spends more than the card's owner: lately, and in the payments that are known to be genuine.
        sf.Window(payments, by="customer", column="amount", functions=["mean", "ratio"], windows=["1d", "7d", "30d"]),
        sf.Window(
            verdicts, by="customer", column="amount", where=GENUINE, functions=["ratio"], windows=["30d"], name="usual"
        ),
        # A terminal stays compromised for weeks, so its latest verdicts are all frauds.
        sf.Window(verdicts, by="terminal", column="fraud", functions=["mean"], windows=[1, 3, "7d", "30d"]),
        sf.Window(
            verdicts, by="terminal", where=GENUINE, functions=["time_since_last"], windows=["all"], name="genuine"
        ),
        # If its last fraud was a large one, a stolen card may be to blame instead.
        sf.Window(
            verdicts,
            by="terminal",
            column="amount",
            where=FRAUD,
            functions=["count", "last", "time_since_last"],
            windows=["30d"],
            name="frauds",
        ),
    ],
    time="at",
)

FEATURES = [
    *(sf.Numeric(column, fill=0) for column in ["amount", *EVENTS.columns]),
    sf.Label("fraud", task="binary"),
]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Find fraud in card payments whose labels are known late.")
    parser.add_argument("data", nargs="?", help="a Parquet file or folder; default: simulated payments")
    parser.add_argument("--output", default="runs/payments", help="default: runs/payments")
    options = parser.parse_args(arguments)
    data = options.data or pa.Table.from_pandas(simulate())
    try:
        rows = EVENTS.join(data, {payments: data, verdicts: data}).to_pandas()
        train_rows, test_rows = split(rows, test_from=rows["at"].max().ceil("D") - WEEK)
        scores = train_model(train_rows, options.output).evaluate(test_rows).loc["all"]
    except sf.SparkfeatError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    precision, share = scores["average_precision"], scores["positive_rate"]
    print(f"Average precision {precision:.3f} in the last week, where {share:.1%} are frauds")
    return 0


def split(rows: pd.DataFrame, test_from: pd.Timestamp) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Trains on the labels that came in the week before the test. So the payments of that week are in neither part."""
    is_train = rows["confirmed"].between(test_from - WEEK, test_from, inclusive="left")
    is_test = rows["at"].between(test_from, test_from + WEEK, inclusive="left")
    return rows[is_train], rows[is_test]


def train_model(rows: pd.DataFrame, output: str, seed: int = 0) -> Predictor:
    """Frauds are too few to hold some out, so the settings were chosen on an earlier period."""
    fitted = sf.fit(FEATURES, rows)
    settings = {"epochs": 12, "numeric": "linear", "batch_size": 256, "learning_rate": 0.008, "members_per_row": 8}
    return train(fitted, rows, None, output=output, events=EVENTS, seed=seed, restart=True, **settings)


def simulate(customers: int = 2000, days: int = 56, seed: int = 0) -> pd.DataFrame:
    """Each customer pays twice a day on average, at ten terminals near their home. There are two kinds of fraud."""
    random = np.random.default_rng(seed)
    terminals = customers
    count = 2 * customers * days
    day = np.sort(random.uniform(0, days, count))
    customer = random.integers(customers, size=count)
    terminal = (customer + random.integers(10, size=count)) % terminals
    usual_amount = random.lognormal(3.5, 0.6, customers)
    amount = usual_amount[customer] * random.lognormal(0, 0.4, count)

    def is_attacked(owner: np.ndarray, owners: int, share: float, length: int) -> np.ndarray:
        """A share of the owners is attacked once each, for `length` days."""
        start = random.uniform(-length, days, owners)[owner]
        is_victim = (random.random(owners) < share)[owner]
        return is_victim & (start <= day) & (day < start + length)

    # At a compromised terminal, every payment is a fraud, and looks like any other.
    at_compromised_terminal = is_attacked(terminal, terminals, share=0.03, length=30)
    # With a stolen card, the thief makes half of the payments, and spends more.
    by_thief = is_attacked(customer, customers, share=0.08, length=10) & (random.random(count) < 0.5)
    amount[by_thief] *= random.uniform(3, 8, by_thief.sum())

    at = pd.Timestamp("2024-01-01") + pd.to_timedelta((day * 86_400).astype(np.int64), unit="s")
    return pd.DataFrame(
        {
            "id": np.arange(count),
            "at": at,
            "customer": customer,
            "terminal": terminal,
            "amount": amount.round(2),
            "fraud": (at_compromised_terminal | by_thief).astype(np.int64),
            "confirmed": at + WEEK,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
