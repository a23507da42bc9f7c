"""Histories with their amounts and shops, and the poolings that learn, for the tests of each route."""

import numpy as np
import torch

import sparkfeat as sf
from sparkfeat.torch import TabularMLP

POOLINGS = {
    "both": {"pooling": "transformer", "attend": {"history": "item"}},
    "transformer": {"pooling": "transformer"},
    "attend": {"attend": {"history": "item"}},
    "in step": {"pooling": "max"},
}
# Lists that are longer than a max_length of 4, empty and null, and values that are unknown and null.
REQUESTS = [
    {"item": "i1", "history": ["i2", "i1"], "amounts": [1.0, 7.0], "shops": ["a", "b"]},
    {"item": "i0", "history": [], "amounts": [], "shops": []},
    {"item": None, "history": ["new", None, "i3"], "amounts": [None, 2.0, 3.0], "shops": ["c", "a", None]},
    {"item": "i3", "history": None, "amounts": [], "shops": None},
    {"item": "new", "history": ["i0", "i1", "i2"] * 3, "amounts": [0.5, 1.5, 4.0] * 3, "shops": ["a", "b", "b"] * 3},
]
UNEQUAL = [REQUESTS[0], REQUESTS[4] | {"amounts": [1.0] * 8}]
REFUSAL = "Columns 'history' and 'amounts' are in step, but"
SCHEMA = "item string, history array<string>, amounts array<double>, shops array<string>"


def baskets(count, seed=0):
    """Each history has the same four items, and only the last one tells whether the row is bought."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        history = [f"i{number}" for number in random.permutation(4)]
        row = {"item": f"i{random.integers(4)}", "history": history, "bought": int(history[-1] in ("i0", "i1"))}
        rows.append(row | {"amounts": random.uniform(0, 9, 4).tolist(), "shops": random.choice(["a", "b"], 4).tolist()})
    return rows


def features(max_length=4):
    return [
        sf.Categorical("item", vocabulary="items"),
        sf.Sequence(sf.Numeric("amounts"), max_length=max_length, in_step_with="history"),
        sf.Sequence(sf.Categorical("history", vocabulary="items"), max_length=max_length),
        sf.Sequence(sf.Categorical("shops"), max_length=max_length, in_step_with="history"),
        sf.Label("bought", task="binary"),
    ]


def random_network(fitted, **options):
    """Weights that start at or near zero are drawn anew, so that each one shows in the output."""
    torch.manual_seed(0)
    network = TabularMLP(fitted, hidden=[8], **options).eval()
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return network
