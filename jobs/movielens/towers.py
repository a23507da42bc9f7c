"""Two towers that give a user and a film a vector each. Their dot product ranks the films for the user."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Loader

USER = ["userId", "history", "recent"]
FILM = ["movieId", "title", "genres"]


class TwoTowers(nn.Module):
    def __init__(self, fitted: sf.FittedFeatures, hidden: list[int], dropout: float, **embedding: Any) -> None:
        super().__init__()
        embed = FeatureEmbedding(fitted, **embedding)
        self.user = _tower(embed.select(USER), hidden, dropout)
        self.film = _tower(embed.select(FILM), hidden, dropout)
        self._film_column = fitted.categorical_names.index("movieId")
        counts = torch.from_numpy(fitted.counts("movieId")).clamp(min=1)
        self.register_buffer("log_chances", (counts / counts.sum()).log())

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The loss of picking each user's own film out of all the films in the batch."""
        films = batch["x_cat"][:, self._film_column]
        logits = self.user(batch) @ self.film(batch).T  # [users, films]
        # A popular film is the wrong answer in more batches. Without this correction it would rank too low.
        logits = logits - self.log_chances[films]
        is_own_again = (films[:, None] == films).fill_diagonal_(False)
        answers = torch.arange(len(films), device=films.device)
        return functional.cross_entropy(logits.masked_fill(is_own_again, -torch.inf), answers)


def train(
    towers: TwoTowers, loader: Loader, epochs: int, learning_rate: float, decay: float, weight_decay: float
) -> Iterator[float]:
    """Yields the mean loss of each epoch."""
    optimiser = torch.optim.AdamW(towers.parameters(), learning_rate, weight_decay=weight_decay)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, decay)
    for _ in range(epochs):
        towers.train()
        total = 0.0
        for batch in loader:
            loss = towers(batch)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        schedule.step()
        yield total / len(loader)


def _tower(embed: FeatureEmbedding, hidden: list[int], dropout: float) -> nn.Sequential:
    """Standard layers in an `nn.Sequential`, which a saved run can build again without this file."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([embed.output_dim, *hidden]):
        layers += [nn.Dropout(dropout), nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(embed, *layers[:-1])
