"""The plan of an epoch, with no file."""

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.loader.plan import Epochs, Extent, Options, Phase, permutation


def batches_of(epochs, phases, rank, world_size, first_step=0):
    """Each row as (group, row)."""
    shard = epochs.shard(phases, rank, world_size)
    rows = []
    for part in epochs.slices(3, phases, shard, first_step):
        window = [(span.group, row) for span in part.spans for row in range(span.start, span.stop)]
        order = np.arange(len(window)) if part.seed is None else permutation(len(window), part.seed)
        rows += [window[place] for place in order[part.start : part.stop]]
    rows = iter(rows)
    return [[next(rows) for _ in range(shard.rows_in(step))] for step in range(first_step, shard.steps)]


@settings(max_examples=300)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 20)), min_size=1, max_size=8),
    batch_size=st.integers(2, 6),
    window_bytes=st.integers(1, 600),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    world_sizes=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    data=st.data(),
)
@pytest.mark.slow
def test_every_row_comes_once_however_the_ranks_change(
    sizes, batch_size, window_bytes, shuffle, drop_last, world_sizes, data
):
    epochs = Epochs([Extent(*size) for size in sizes], Options(batch_size, shuffle, 0, drop_last, 1), window_bytes)
    phases, seen = [], []
    for number, world_size in enumerate(world_sizes, 1):
        try:
            by_rank = [batches_of(epochs, phases, rank, world_size) for rank in range(world_size)]
        except sf.SparkfeatError:
            assert sum(rows for rows, _ in sizes) - len(seen) < world_size
            reject()
        (steps,) = set(map(len, by_rank))
        taken = steps if number == len(world_sizes) else data.draw(st.integers(0, steps))
        for rank, batches in enumerate(by_rank):
            assert all(batch_size * drop_last <= len(batch) <= batch_size and batch for batch in batches)
            assert batches_of(epochs, phases, rank, world_size, taken) == batches[taken:]
            seen += [row for batch in batches[:taken] for row in batch]
        phases.append(Phase(world_size, taken))

    every_row = {(group, row) for group, (rows, _) in enumerate(sizes) for row in range(rows)}
    assert len(set(seen)) == len(seen)
    assert set(seen) <= every_row
    assert len(every_row) - len(seen) < (world_sizes[-1] * batch_size if drop_last else 1)


def test_fewer_rows_than_ranks_are_refused():
    epochs = Epochs([Extent(10, 1)], Options(2, False, 0, False, 1), 100)
    with pytest.raises(sf.SparkfeatError, match=r"Only 2 rows remain .* 7 ranks .* on 2 ranks"):
        epochs.shard([Phase(2, 2)], 0, 7)
