import json
from pathlib import Path

import pyarrow as pa
import pytest

import sparkfeat as sf
from tests.helpers import fit, torchrun, write_parquet


@pytest.mark.slow
def test_two_ranks_over_uneven_files_end_with_equal_weights(tmp_path):
    table = pa.table({"row": range(25), "l": [n % 2 for n in range(25)]})
    fit([sf.Categorical("row"), sf.Label("l", task="binary")], table).save(tmp_path / "features")
    write_parquet(tmp_path / "raw" / "large.parquet", table[:23])
    write_parquet(tmp_path / "raw" / "small.parquet", table[23:])
    torchrun(Path(__file__).with_name("ddp_rank.py"), tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first["weights"] == second["weights"]
    assert sorted(first["seen"] + second["seen"]) == sorted([*range(25)] * 2)
