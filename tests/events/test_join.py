"""`EventFeatures.join`, against brute force and by hand."""

import pytest

from tests.events import brute_force, worlds


@pytest.mark.parametrize("seed", range(20))
def test_it_equals_brute_force(seed):
    events = worlds.declaration(delay=[None, "20m"][seed % 2])
    tables = worlds.random_tables(seed, size=[60, 0, 1, 3, 90][seed % 5])
    data = worlds.as_arrow(tables, [[None], ["America/New_York", "UTC", "Asia/Kolkata"]][seed % 3 > 0])
    found = events.join(data["rows"], data).to_pylist()
    worlds.assert_close(found, brute_force.join(events, tables["rows"], tables), events.columns)
