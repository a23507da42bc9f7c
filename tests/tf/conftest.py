"""`common` runs in both TensorFlow environments, `current` beside torch, and `federated` beside TFF."""

import pyarrow as pa
import pytest

from sparkfeat.columns.arrays import read_columns
from tests.cases import CASES, DATA
from tests.helpers import fit, write_parquet


@pytest.fixture(scope="session")
def table():
    return pa.table(read_columns(DATA, list(DATA)))


@pytest.fixture(scope="session")
def raw(table, tmp_path_factory):
    return write_parquet(tmp_path_factory.mktemp("tf") / "raw.parquet", table)


@pytest.fixture(scope="session", params=CASES)
def fitted(request, table):
    return fit(CASES[request.param], table)
