import numpy as np
import pytest
import torch

import sparkfeat as sf
from sparkfeat.torch import TabularEnsemble
from sparkfeat.workflow.config_schema import Training
from sparkfeat.workflow.training.optimisers import Optimisers

ROWS = {"shop": ["common"] * 100 + ["rare"], "price": np.arange(101.0)}
FITTED = sf.fit(
    [sf.Categorical("shop"), sf.Numeric("price"), sf.Label("y", task="binary")], ROWS | {"y": [0] * 100 + [1]}
)


def moves(**options):
    """How far some steps with a fixed gradient for each row move the common shop, the rare one and the fine pieces."""
    network = TabularEnsemble(FITTED)
    embed, optimisers = network.embedding, Optimisers(network, Training(**options))
    optimisers.begin_epoch(0)
    before = embed.table("shop").detach().clone()
    for step in range(20):
        network.zero_grad()
        embed(FITTED.encode(ROWS)).sum().backward()
        optimisers.step(step)
    common, rare = (embed.table("shop") - before).abs().mean(1)[3:].tolist()
    return common, rare, embed.numbers.rises.abs().max().item()


def test_with_a_table_rate_an_id_moves_in_proportion_to_its_rows():
    common, rare, _ = moves()
    assert common == pytest.approx(20 * 0.008, rel=0.01) == rare
    common, rare, _ = moves(table_rate=2.0)
    # The epsilon is the common shop's own gradient, which halves its steps. Only the first step is plain Adam's.
    assert common == pytest.approx(0.016 * (1 + 19 / 2), rel=0.02)
    assert rare == pytest.approx(0.016 * (1 + 19 / 101), rel=0.02)


def test_the_fine_pieces_have_their_own_rate():
    assert moves(fine_rate=0.1)[2] == pytest.approx(moves()[2] / 10, rel=0.01)


def test_a_row_trains_its_own_members_as_it_would_among_all():
    batch = FITTED.encode(ROWS)
    whole, some = (TabularEnsemble(FITTED, members=4, members_per_row=count, dropout=0) for count in (None, 2))
    some.load_state_dict(whole.state_dict())
    rows = torch.arange(101)
    expected = torch.stack([whole(batch)[rows % 4, rows], whole(batch)[(rows + 2) % 4, rows]])
    torch.testing.assert_close(some(batch), expected)
    torch.testing.assert_close(some.eval()(batch), whole.eval()(batch))
