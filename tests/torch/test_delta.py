"""The loader keeps to one version of a Delta table."""

import json
import pickle
import shutil

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from torch.utils.data import DataLoader

import sparkfeat as sf
from sparkfeat.torch import Loader
from tests.helpers import GOLDEN, ROOT, torchrun

FITTED = sf.fit([sf.Numeric("n")], {"n": [1, 2]})


@pytest.fixture
def table(tmp_path):
    write_deltalake(tmp_path / "table", pa.table({"n": range(10)}))
    return tmp_path / "table"


def loader_of(table, **options):
    return Loader(table, FITTED, batch_size=2, shuffle=True, keep=["n"], **options)


def rows(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


def test_a_commit_changes_nothing_within_an_epoch_or_after_a_resume(table):
    whole, loader = rows(loader_of(table)), loader_of(table)
    batches = iter(loader)
    first = rows([next(batches)])
    state = json.loads(json.dumps(loader.state_dict()))
    DeltaTable(table).delete("n < 5")
    assert first + rows(batches) == whole

    resumed = loader_of(table)
    assert (resumed.data_version, len(resumed)) == (1, 3)
    resumed.load_state_dict(state)
    assert (resumed.data_version, len(resumed)) == (0, 5)
    assert first + rows(resumed) == whole
    assert sorted(rows(pickle.loads(pickle.dumps(resumed)))) == list(range(10))


def test_a_state_of_another_version_or_table_is_refused_if_it_cannot_be_followed(table):
    state = loader_of(table).state_dict()
    DeltaTable(table).delete("n < 5")
    assert len(rows(loader_of(table, version=0))) == 10
    with pytest.raises(sf.SparkfeatError, match="'version': 0.*but this loader has.*'version': 1"):
        loader_of(table, version=1).load_state_dict(state)
    other_seed = loader_of(table, seed=1)
    with pytest.raises(sf.SparkfeatError, match="seed=0"):
        other_seed.load_state_dict(state)
    assert other_seed.data_version == 1

    shutil.rmtree(table)
    write_deltalake(table, pa.table({"n": range(10)}))
    with pytest.raises(sf.SparkfeatError, match="The state was saved with snapshot="):
        loader_of(table).load_state_dict(state)


def test_persistent_workers_go_back_to_the_version_of_a_state(table):
    state = loader_of(table).state_dict()
    DeltaTable(table).update({"n": "n + 100"})
    loader = loader_of(table)
    batches = DataLoader(loader, batch_size=None, num_workers=1, persistent_workers=True)
    assert min(rows(batches)) == 100
    loader.load_state_dict(state)
    assert sorted(rows(batches)) == list(range(10))


def test_a_stored_state_and_stored_features_have_their_version():
    stored = json.loads((GOLDEN / "v4" / "delta" / "state.json").read_text())
    fitted = sf.FittedFeatures.load(GOLDEN / "v4" / "delta" / "features")
    loader = Loader(GOLDEN / "v4" / "delta" / "table", fitted, batch_size=1, shuffle=True, keep=["price"])
    loader.load_state_dict(stored["state"])
    assert (fitted.data_version, [batch["price"].item() for batch in loader]) == (0, stored["remaining"])


def test_the_cache_is_that_of_one_version(table, tmp_path):
    assert len(rows(loader_of(table, cache_dir=tmp_path / "cache"))) == 10
    DeltaTable(table).update({"n": "n + 100"})
    assert min(rows(loader_of(table, cache_dir=tmp_path / "cache"))) == 100


def test_a_table_in_memory_has_no_version():
    with pytest.raises(sf.SparkfeatError, match="but the data is no path"):
        loader_of({"n": [1]}, version=0)


@pytest.mark.slow
def test_ranks_agree_on_a_version(table):
    torchrun(ROOT / "tests" / "torch" / "delta_rank.py", table)
    first, second = (json.loads((table.parent / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert [sorted(ours + theirs) for ours, theirs in zip(first, second, strict=True)] == [
        list(range(10)),
        [*range(10), 100],
    ]
