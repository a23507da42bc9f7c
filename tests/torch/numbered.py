"""Tables whose rows carry their own numbers."""

from pathlib import Path

import numpy as np

import sparkfeat as sf
from tests.helpers import fit, write_parquet

FITTED = fit([sf.Numeric("n", scale="none")], {"n": [0]})


def write(folder, files):
    """Rows numbered from 0, in files of (rows, rows in a group)."""
    start = 0
    for index, (rows, group) in enumerate(files):
        n = np.arange(start, start + rows)
        write_parquet(Path(folder, f"{index:02}.parquet"), {"n": n, "key": n.astype(str)}, row_group_size=group)
        start += rows
    return folder


def numbers(batch):
    return batch["x_num"][:, 0].int().tolist()


def rows_of(loader):
    return list(map(numbers, loader))


def flat(lists):
    return [one for some in lists for one in some]
