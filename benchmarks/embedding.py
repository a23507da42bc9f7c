"""A training step on the ads tables at width 16: a sparse FeatureEmbedding beside a ModuleList of sparse tables."""

import argparse
import copy
import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.prepared import prepared_ads
from benchmarks.timing import median_seconds
from sparkfeat.torch import FeatureEmbedding, Loader, SparseAdam

STEPS, WIDTH = 200, 16
PEER = "ModuleList, torch's SparseAdam"


class Peer(nn.Module):
    def __init__(self, tables: list[Tensor]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(one.detach().clone(), False, sparse=True) for one in tables
        )

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return torch.cat(
            [*(table(ids) for table, ids in zip(self.tables, batch["x_cat"].T, strict=True)), batch["x_num"]], 1
        )


def train(module: nn.Module, optimiser: torch.optim.Optimizer, head: Tensor, batches: list[dict]) -> Iterator[float]:
    for batch in batches:
        optimiser.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(module(batch) @ head, batch["y"])
        loss.backward()
        optimiser.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    ads = prepared_ads(2_000_000)
    batches = list(itertools.islice(Loader(ads.encoded, shuffle=True), STEPS))
    ours = FeatureEmbedding(ads.fitted, dim=WIDTH, sparse=True)
    peer = Peer([ours.table(name) for name in ads.fitted.categorical_names])
    contenders = {
        "FeatureEmbedding, our SparseAdam": (ours, SparseAdam),
        "FeatureEmbedding, torch's SparseAdam": (copy.deepcopy(ours), torch.optim.SparseAdam),
        PEER: (peer, torch.optim.SparseAdam),
    }
    head = torch.randn(ours.output_dim) / 10
    runs = {
        name: partial(train, one, adam(one.parameters()), head, batches) for name, (one, adam) in contenders.items()
    }
    losses = {name: torch.tensor(list(run())) for name, run in runs.items()}
    torch.testing.assert_close(losses, dict.fromkeys(losses, losses[PEER]))
    for threads in (1, 2):
        torch.set_num_threads(threads)
        seconds = median_seconds(runs, options.repeats)
        for name, taken in seconds.items():
            print(f"{threads} thread(s), {name:38} {taken / STEPS * 1000:5.1f} ms   {seconds[PEER] / taken:5.2f}x")


if __name__ == "__main__":
    main()
