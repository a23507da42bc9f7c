"""Deep Feature Synthesis for `benchmarks.inferred_events`, which runs this in featuretools' own environment.

python -m benchmarks.featuretools_peer FOLDER

FOLDER has `job.json`, `rows.parquet` with each row's keys and `cutoff`, and a Parquet file for each table. This adds
`features.parquet`, with a row for each of those, and `seconds.json`.
"""

import json
import sys
import time
import warnings
from pathlib import Path

import featuretools as ft
import pandas as pd

# The defaults for numbers, less the slow skew, and with the two that know the order of the events.
PRIMITIVES = ["count", "sum", "mean", "std", "min", "max", "last", "time_since_last"]
EXACT_ROWS = 10


def entity_set(folder: Path, job: dict, rows: pd.DataFrame) -> ft.EntitySet:
    """Each key is a parent of the rows and of the tables that have it. An event's time is when it became known."""
    tables = {name: pd.read_parquet(folder / f"{name}.parquet") for name in job["tables"]}
    entities = ft.EntitySet("events")
    children = {"rows": rows[job["keys"]]} | {name: tables[name] for name, clock in job["tables"].items() if clock}
    for name, frame in children.items():
        frame = frame.astype({key: str for key in job["keys"] if key in frame}).reset_index(drop=True)
        entities.add_dataframe(frame, name, index=f"{name}_id", make_index=True, time_index=job["tables"].get(name))
    for key in job["keys"]:
        having = [name for name, frame in children.items() if key in frame]
        parent = pd.DataFrame({key: pd.concat([children[name][key].astype(str) for name in having]).unique()})
        for name, clock in job["tables"].items():
            if clock is None and key in tables[name]:
                parent = parent.merge(tables[name], how="left")
        entities.add_dataframe(parent, f"each_{key}", index=key)
        for name in having:
            entities.add_relationship(f"each_{key}", key, name, key)
    entities.add_last_time_indexes()
    return entities


def main() -> None:
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    job, rows = json.loads((folder / "job.json").read_text()), pd.read_parquet(folder / "rows.parquet")
    started = time.process_time()
    entities = entity_set(folder, job, rows)
    features = ft.dfs(
        entityset=entities,
        target_dataframe_name="rows",
        agg_primitives=PRIMITIVES,
        trans_primitives=[],
        drop_contains=["(rows"],
        drop_exact=job["keys"],
        features_only=True,
    )
    cutoffs = pd.DataFrame({"rows_id": range(len(rows)), "time": rows["cutoff"].to_numpy()})

    def matrix(cutoffs: pd.DataFrame, **options: str) -> pd.DataFrame:
        parts = [
            ft.calculate_feature_matrix(
                features, entities, cutoffs, training_window=window, include_cutoff_time=False, **options
            ).add_suffix(f" {window}")
            for window in job["windows"]
        ]
        return pd.concat(parts, axis=1).sort_index()

    found = matrix(cutoffs, approximate=job["approximate"])
    seconds = time.process_time() - started
    digests = pd.Series([pd.util.hash_pandas_object(found[name]).sum() for name in found])
    found = found.loc[:, ~digests.duplicated().to_numpy()]  # A key's own attributes are the same in each window.
    found.reset_index(drop=True).to_parquet(folder / "features.parquet")

    started = time.process_time()
    matrix(cutoffs.drop_duplicates("time").sample(EXACT_ROWS, random_state=0))
    per_cutoff = (time.process_time() - started) / EXACT_ROWS
    (folder / "seconds.json").write_text(json.dumps({"all": seconds, "per_exact_cutoff": per_cutoff}))


if __name__ == "__main__":
    main()
