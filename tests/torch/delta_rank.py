"""One of two ranks, between whose openings of a table there is a commit."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import torch.distributed as dist
from deltalake import write_deltalake

import sparkfeat as sf
from sparkfeat.torch import Loader


def opened_around_a_commit():
    if rank == 0:
        loader = Loader(table, fitted, batch_size=2, keep=["n"])
        write_deltalake(table, pa.table({"n": [100 + loader.data_version]}), mode="append")
    dist.barrier()
    return loader if rank == 0 else Loader(table, fitted, batch_size=2, keep=["n"])


table = Path(sys.argv[1])
fitted = sf.fit([sf.Numeric("n")], {"n": [1, 2]})
dist.init_process_group("gloo")
rank = dist.get_rank()
epochs = []
for _ in range(2):
    loader = opened_around_a_commit()
    epochs.append([n for batch in loader for n in batch["n"].tolist()])
    dist.barrier()
(table.parent / f"rank-{rank}.json").write_text(json.dumps(epochs))
dist.destroy_process_group()
