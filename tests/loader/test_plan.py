import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from sparkfeat.loader.plan import Extent, Shard, plan_windows


@given(st.integers(0, 300), st.integers(1, 12), st.integers(1, 9))
def test_ranks_take_equal_steps_and_cover_every_row(total, batch_size, world_size):
    steps = -(-total // (world_size * batch_size))
    assume(total >= world_size * steps)
    shards = [Shard(total, batch_size, rank, world_size, False) for rank in range(world_size)]
    assert [row for shard in shards for row in shard.rows] == list(range(total))
    for shard in shards:
        sizes = np.diff([shard.rows_before(step) for step in range(steps + 1)])
        assert shard.steps == steps
        assert sizes.sum() == len(shard.rows)
        assert all(1 <= size <= batch_size for size in sizes)
        assert all(size == batch_size for size in sizes[:-2])


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 50)), min_size=1), st.integers(1, 400), st.booleans())
def test_windows_keep_their_budget_and_read_each_group_forwards(sizes, budget, shuffle):
    extents = [Extent(*size) for size in sizes]
    rows = range(sum(extent.rows for extent in extents))
    reached = [0] * len(extents)
    for window in plan_windows(extents, rows, budget, np.random.SeedSequence(0) if shuffle else None):
        used = sum(span.rows * extents[span.group].row_bytes for span in window)
        assert used <= budget or sum(span.rows for span in window) == 1
        for span in window:
            assert span.start == reached[span.group]
            reached[span.group] = span.stop
    assert reached == [extent.rows for extent in extents]


def test_a_window_mixes_row_groups_that_are_larger_than_it():
    windows = plan_windows([Extent(1000, 1)] * 4, range(4000), 100, np.random.SeedSequence(0))
    assert {len(window) for window in windows} == {4}
