"""One rank of the DDP test: python -m torch.distributed.run ... ddp_rank.py FOLDER"""

import gc
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # See sparkfeat/workflow/ranks.py for this, and for the end.

import sparkfeat as sf
from sparkfeat.torch import Loader, TabularMLP

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
fitted = sf.FittedFeatures.load(folder / "features")
network = TabularMLP(fitted, hidden=[4])
parallel = torch.nn.parallel.DistributedDataParallel(network)
optimiser = torch.optim.SGD(network.parameters(), 0.1)
loader, seen = Loader(folder / "raw", fitted, batch_size=4, shuffle=True, keep=["row"]), []
for _ in range(2):
    for batch in loader:
        optimiser.zero_grad()
        network.loss(parallel(batch), batch["y"]).backward()
        optimiser.step()
        seen += batch["row"].tolist()
weights = torch.nn.utils.parameters_to_vector(network.parameters()).tolist()
(folder / f"rank{dist.get_rank()}.json").write_text(json.dumps({"seen": seen, "weights": weights}))
del parallel
gc.collect()
dist.destroy_process_group()
