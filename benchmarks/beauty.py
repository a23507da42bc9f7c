"""The next item on Amazon Beauty: `train_retriever` with its defaults, beside popularity and the published figures.

Run `python -m benchmarks.beauty FOLDER`. docs/reference/performance.md says where the data is published. Each user's
last item is the test, and the one before it the validation. All items are ranked, less those that the user has had.
The ranks are worked out here from the recommended items, and not by `Retriever.evaluate`.
"""

import argparse
import itertools
import json
import math
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

import sparkfeat as sf
from sparkfeat.torch import Retriever
from sparkfeat.workflow import train_retriever

K = 10
PUBLISHED = {"SASRec": 0.0318, "HSTU": 0.0439, "SASRec with a sampled softmax": 0.0531}
FEATURES = [
    sf.Sequence(sf.Categorical("history", vocabulary="items"), max_length=50),
    sf.Categorical("item", vocabulary="items"),
    sf.Sequence(sf.Categorical("attributes"), max_length=10),
]


def load(folder: Path) -> dict[str, pa.Table]:
    """The three splits, and the catalogue."""
    attributes = json.loads((folder / "Beauty_item2attributes.json").read_text())
    users = [[int(item) for item in line.split()[1:]] for line in (folder / "Beauty.txt").read_text().splitlines()]

    def described(item: int) -> dict[str, object]:
        return {"item": item, "attributes": attributes[str(item)]}

    def rows(events: Iterable[tuple[list[int], int]]) -> pa.Table:
        return pa.Table.from_pylist([{"history": items[:at]} | described(items[at]) for items, at in events])

    return {
        "train": rows((items, at) for items in users for at in range(1, len(items) - 2)),
        "validation": rows((items, -2) for items in users),
        "test": rows((items, -1) for items in users),
        "catalogue": pa.Table.from_pylist([described(item) for item in sorted(set(itertools.chain(*users)))]),
    }


def ndcg(recommended: list[list[int]], rows: pa.Table) -> float:
    pairs = zip(recommended, rows["item"].to_pylist(), strict=True)
    return statistics.mean(1 / math.log2(2 + best.index(item)) if item in best else 0.0 for best, item in pairs)


def by_popularity(tables: dict[str, pa.Table]) -> float:
    ordered = [item for item, _ in Counter(tables["train"]["item"].to_pylist()).most_common()]
    histories = map(set, tables["test"]["history"].to_pylist())
    best = [list(itertools.islice((item for item in ordered if item not in had), K)) for had in histories]
    return ndcg(best, tables["test"])


def trained(tables: dict[str, pa.Table], item: list[str], seed: int, output: str) -> Retriever:
    fitted = sf.fit(FEATURES, tables["train"])
    towers = {"query": ["history"], "item": item, "catalogue": tables["catalogue"]}
    return train_retriever(
        fitted, tables["train"], tables["validation"], **towers, output=output, seed=seed, progress=False
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has Beauty.txt and Beauty_item2attributes.json")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    tables = load(options.folder)
    print(f"Test NDCG@{K} of popularity: {by_popularity(tables):.4f}. Published: {PUBLISHED}")
    for item in (["item"], ["item", "attributes"]):
        scores = []
        for seed in options.seeds:
            started = time.perf_counter()
            with tempfile.TemporaryDirectory() as output:
                retriever = trained(tables, item, seed, output)
            validation, test = (
                ndcg(retriever.recommend(tables[split], K, exclude="history").tolist(), tables[split])
                for split in ("validation", "test")
            )
            seconds = time.perf_counter() - started
            print(f"{item}, seed {seed}: validation {validation:.4f}, test {test:.4f}, in {seconds:.0f} s", flush=True)
            scores.append(test)
        print(f"{item}: mean test NDCG@{K} {statistics.mean(scores):.4f}")


if __name__ == "__main__":
    main()
