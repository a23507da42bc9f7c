"""Trains sharded tables, and beside them whole ones on the rows of both ranks. It notes how far apart they get."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Loader
from sparkfeat.torchrec import embedding_bag_configs, keyed_jagged_tensor

ROWS = {
    "user": [row % 5 for row in range(19)],
    "item": [row % 7 for row in range(19)],
    "seen": [list(range(row % 4)) for row in range(19)],
}
FEATURES = [
    sf.Categorical("user"),
    sf.Categorical("item", vocabulary="items"),
    sf.Sequence(sf.Categorical("seen", vocabulary="items")),
]


def loss_of(vectors):
    return (vectors["user"] + vectors["item"] + 2 * vectors["seen"] - 1).square().sum()


def sharded_copy(fitted, whole):
    configs = embedding_bag_configs(fitted, dim=4)
    bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": 0.02})
    sharder = EmbeddingBagCollectionSharder()
    places = {config.name: table_wise(rank=rank) for rank, config in enumerate(configs)}
    plan = construct_module_sharding_plan(bags, places, sharder, local_size=2, world_size=2, device_type="cpu")
    sharded = DistributedModelParallel(bags, plan=ShardingPlan({"": plan}), sharders=[sharder])
    owners = []
    for config in configs:
        weight = sharded.state_dict()[f"embedding_bags.{config.name}.weight"]
        owners += [shard.placement.rank() for shard in weight.metadata().shards_metadata]
        for shard in weight.local_shards():
            shard.tensor.copy_(whole.table(config.feature_names[0]).detach())
    return sharded, owners


def main(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    fitted = sf.fit(FEATURES, ROWS)
    whole = FeatureEmbedding(fitted, dim=4)
    start = whole.table("item").detach().clone()
    sharded, owners = sharded_copy(fitted, whole)
    optimiser = torch.optim.SGD(whole.parameters(), 0.02)

    gaps, rows = [], []
    of_each_rank = [Loader(ROWS, fitted, batch_size=4, rank=rank, world_size=2) for rank in range(2)]
    for batch, *of_both in zip(Loader(ROWS, fitted, batch_size=4), *of_each_rank, strict=True):
        vectors = sharded(keyed_jagged_tensor(batch, fitted)).to_dict()
        gaps += [(vectors[name] - expected).abs().max().item() for name, expected in whole.by_name(batch).items()]
        rows.append(len(batch["x_cat"]))
        loss_of(vectors).backward()

        optimiser.zero_grad()
        (sum(loss_of(whole.by_name(own)) for own in of_both) / 2).backward()
        optimiser.step()

    notes = {
        "rows": rows,
        "owners": owners,
        "gap": max(gaps),
        "moved": (whole.table("item") - start).abs().max().item(),
    }
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(notes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
