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


class Building(IterableDataset):
    """It shares the rows among the workers itself."""

    def __init__(self, new_loader):
        self.new_loader = new_loader

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.new_loader(rank=worker.id, world_size=worker.num_workers))


def test_a_loader_that_is_built_in_a_worker_is_not_shared_again(new_loader):
    outer = DataLoader(Building(new_loader), batch_size=None, num_workers=2)
    assert sorted(flat(rows_of(outer))) == list(range(103))


class InOneWorker(Wrapper):
    def __iter__(self):
        return iter(self.loader if torch.utils.data.get_worker_info().id == 0 else ())


def test_a_loader_that_only_some_workers_read_warns_in_its_next_pass(new_loader):
    outer = DataLoader(InOneWorker(new_loader()), batch_size=None, num_workers=2)
    list(outer)
    with pytest.raises(sf.SparkfeatWarning, match="only some of them read it"):  # The worker has this test's filter.
        list(outer)


class Setting(Wrapper):
    epoch = 0

    def __iter__(self):
        self.loader.set_epoch(self.epoch)
        return iter(self.loader)


@pytest.mark.slow
def test_an_epoch_that_is_set_in_the_workers_holds(new_loader):
    alone, wrapper = new_loader(), Setting(new_loader())
    for epoch in (4, 2):
        alone.set_epoch(epoch)
        wrapper.epoch = epoch
        assert rows_of(DataLoader(wrapper, batch_size=None, num_workers=2)) == rows_of(alone)


def test_a_dataloader_that_would_stack_the_batches_is_refused(new_loader):
    with pytest.raises(sf.SparkfeatError, match="in place of a DataLoader, or give that batch_size=None"):
        list(DataLoader(new_loader()))
