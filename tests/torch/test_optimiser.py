import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.torch import SparseAdam


def train(table, optimiser, batches):
    for ids in batches:
        optimiser.zero_grad()
        for part in (ids[:3], ids[3:]):  # Gradients accumulate.
            (table(torch.tensor(part, dtype=torch.long)) - 3).square().sum().backward()
        optimiser.step()


@given(
    st.lists(st.lists(st.integers(0, 6), max_size=9), min_size=2, max_size=5),
    st.sampled_from([{}, {"maximize": True}, {"lr": 0.1, "betas": (0.3, 0.6), "eps": 0.01}]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_it_trains_as_torch_s_own_does_and_each_resumes_from_the_other(batches, options, dtype):
    torch.manual_seed(0)
    tables = [torch.nn.Embedding(8, 3, sparse=True, dtype=dtype)]
    tables.append(copy.deepcopy(tables[0]))
    optimisers = [
        SparseAdam(tables[0].parameters(), **options),
        torch.optim.SparseAdam(tables[1].parameters(), **options),
    ]
    for part in (batches[:1], batches[1:]):
        for table, optimiser in zip(tables, optimisers, strict=True):
            train(table, optimiser, part)
        torch.testing.assert_close(*(table.weight for table in tables))
        states = [copy.deepcopy(one.state_dict()) for one in optimisers]
        torch.testing.assert_close(*(state["state"] for state in states))
        for optimiser, state in zip(optimisers, reversed(states), strict=True):
            optimiser.load_state_dict(state)


def test_a_gradient_that_was_coalesced_and_a_closure_work():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)

    def closure():
        table(torch.tensor([2, 0, 2])).sum().backward()
        table.weight.grad = table.weight.grad.coalesce()
        return 7.0

    assert SparseAdam(table.parameters(), lr=0.5).step(closure) == 7.0
    assert table.weight.flatten().tolist() == pytest.approx([-0.5, 0, -0.5])  # Adam's first step is the rate.


def test_a_dense_gradient_is_refused_before_any_weight_moves():
    network = torch.nn.Sequential(torch.nn.Embedding(3, 2, sparse=True), torch.nn.Linear(2, 1))
    before = copy.deepcopy(network.state_dict())
    network(torch.tensor([1])).sum().backward()
    with pytest.raises(sf.SparkfeatError, match=r"shape \[1, 2\].*tables.parameters"):
        SparseAdam(network.parameters()).step()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
