# Databricks notebook source
# MAGIC %md
# MAGIC # Training in several processes
# MAGIC Install sparkfeat first, with `%pip install` and the path of the wheel from `make dist`.
# MAGIC Then set `FOLDER` to a Volume that you can write to.
# MAGIC `TorchDistributor` needs dedicated compute with an ML runtime, and a free task slot for each process.

# COMMAND ----------

import os
import tempfile

from pyspark.ml.torch.distributor import TorchDistributor

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import Predictor

ON_DATABRICKS = "DATABRICKS_RUNTIME_VERSION" in os.environ
FOLDER = "/Volumes/main/default/sparkfeat" if ON_DATABRICKS else tempfile.mkdtemp()

sales = spark.range(20_000, numPartitions=2).selectExpr(
    "concat('shop ', id % 50) AS shop", "id % 97 / 4 AS price", "id % 50 < 20 AND id % 97 < 70 AS bought"
)
features = [sf.Categorical("shop"), sf.Numeric("price"), sf.Label("bought", task="binary")]
write_dataset(FeatureEncoder(features).fit(sales), sales, f"{FOLDER}/train", overwrite=True)

# COMMAND ----------

# MAGIC %md
# MAGIC Each process runs this function. `Loader` finds its rank, and gives every rank its own rows in as many steps.

# COMMAND ----------


def train(folder: str, epochs: int) -> int:
    import gc

    import torch
    import torch.distributed as dist
    import torch.distributed.nn  # If DDP imported it later, it would keep the group alive, which can abort the exit.

    from sparkfeat.torch import Loader, TabularMLP, save_run

    if ON_DATABRICKS:  # Gloo would listen on the loopback address. NCCL, for GPUs, has a setting of its own.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "eth0")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "eth0")
    dist.init_process_group("gloo")
    loader = Loader(f"{folder}/train", batch_size=128, shuffle=True)
    network = TabularMLP(loader.fitted, hidden=[32])
    shared = torch.nn.parallel.DistributedDataParallel(network)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    rows = torch.tensor(0)
    for _ in range(epochs):
        for batch in loader:
            optimiser.zero_grad()
            network.loss(shared(batch), batch["y"]).backward()
            optimiser.step()
            rows += len(batch["y"])
    dist.all_reduce(rows)
    if dist.get_rank() == 0:
        save_run(f"{folder}/run", network, loader.fitted)
    del shared
    gc.collect()
    dist.destroy_process_group()
    return int(rows)


# COMMAND ----------

rows = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False).run(train, FOLDER, 2)
chance = Predictor.load(f"{FOLDER}/run").predict([{"shop": "shop 3", "price": 2.5}])[0]
print(f"Trained on {rows:,} rows. The chance of a sale in shop 3 at 2.50 is {chance:.3f}.")
