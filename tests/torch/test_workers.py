"""A Loader inside a DataLoader."""

import copy
import gc
import tempfile

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import sparkfeat as sf
from sparkfeat.torch import Loader
from tests.torch.numbered import FITTED, flat, rows_of, write

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


class Wrapper(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


@pytest.fixture
def new_loader(tmp_path):
    write(tmp_path / "rows", [(60, 25), (43, 43)])
    return lambda **options: Loader(tmp_path / "rows", FITTED, **{"batch_size": 5, "shuffle": True} | options)


@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.parametrize("wrap", [lambda loader: loader, Wrapper])
def test_workers_give_the_batches_of_the_loader_alone(new_loader, wrap, is_persistent):
    alone, inner = new_loader(rank=1, world_size=2), new_loader(rank=1, world_size=2)
    outer = DataLoader(wrap(inner), batch_size=None, num_workers=3, persistent_workers=is_persistent)
    for _ in range(3):
        torch.manual_seed(0)  # The workers' seeds repeat.
        assert rows_of(outer) == rows_of(alone)
    assert rows_of(inner) == rows_of(alone)
    assert rows_of(outer) == rows_of(alone)
    for loader in (alone, inner):
        loader.set_epoch(1)
    assert rows_of(outer) == rows_of(outer) == rows_of(alone)


@pytest.mark.slow
def test_spawned_workers_give_a_new_order_each_epoch(new_loader):
    alone = new_loader()
    outer = DataLoader(new_loader(), batch_size=None, num_workers=2, multiprocessing_context="spawn")
    assert [rows_of(outer), rows_of(outer)] == [rows_of(alone), rows_of(alone)]


def test_two_passes_at_once_are_each_whole(new_loader):
    outer = DataLoader(new_loader(), batch_size=None, num_workers=2)
    for batches in zip(*zip(outer, outer, strict=True), strict=True):
        assert sorted(flat(rows_of(batches))) == list(range(103))


def test_workers_resume_a_state_but_cannot_give_one(new_loader):
    alone, inner = new_loader(), new_loader()
    next(running := iter(alone))
    inner.load_state_dict(alone.state_dict())
    assert rows_of(DataLoader(inner, batch_size=None, num_workers=2)) == rows_of(running)
    with pytest.raises(sf.SparkfeatError, match="workers read ahead"):
        inner.state_dict()
    inner.set_epoch(1)
    assert inner.state_dict() == alone.state_dict()


def test_a_copy_has_its_own_progress_and_nothing_stays_on_disk(new_loader, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loader = new_loader()
    rows_of(DataLoader(loader, batch_size=None, num_workers=1))
    other = copy.deepcopy(loader)
    assert rows_of(DataLoader(other, batch_size=None, num_workers=1)) == rows_of(loader)
    del loader, other
    gc.collect()
    assert list(tmp_path.glob("sparkfeat*")) == []
