import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from sparkfeat.statistics import keys

ENDS = st.lists(st.sampled_from([b"\0", b"a", b"\xff", b"sixsix"]), max_size=4).map(b"".join)


@given(st.sampled_from([b"", b"user_"]), st.dictionaries(ENDS, st.integers(1, 3), min_size=1))
def test_keys_go_by_score_and_then_by_bytes_though_only_their_starts_are_sorted(start, scores):
    names, values = [start + end for end in scores], list(scores.values())
    few, keys._FEW_KEYS = keys._FEW_KEYS, 0
    try:
        order = keys._highest_first(pa.chunked_array([names], pa.binary()), np.array(values))
    finally:
        keys._FEW_KEYS = few
    assert order.tolist() == sorted(range(len(names)), key=lambda row: (-values[row], names[row]))
