"""A Loader inside a DataLoader."""

import copy
import gc
import multiprocessing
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
@pytest.mark.slow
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
    """Each worker builds a loader in each pass."""

    def __init__(self, build):
        self.build = build
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        yield from self.build(torch.utils.data.get_worker_info().id, self.passes)


def from_workers(build, **options):
    return DataLoader(Building(build), batch_size=None, num_workers=2, **options)


def whole_table(*_):
    return Loader({"n": list(range(9))}, FITTED, batch_size=4)


@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.slow
def test_loaders_that_are_built_in_the_workers_give_each_row_once(new_loader, is_persistent, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outer = from_workers(lambda *_: new_loader(), persistent_workers=is_persistent)
    for _ in range(2):
        torch.manual_seed(0)  # The workers' seeds repeat.
        assert rows_of(outer) == rows_of(new_loader())
    del outer
    gc.collect()
    assert list(tmp_path.glob("sparkfeat*")) == []


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_table_in_memory_in_each_worker_comes_once(context):
    assert flat(rows_of(from_workers(whole_table, multiprocessing_context=context))) == list(range(9))


@pytest.mark.parametrize("way", ["ranks", "seeds", "files", "one worker"])
def test_workers_that_build_different_loaders_give_each_row_once(new_loader, tmp_path, way):
    builders = {
        "ranks": lambda worker, _: new_loader(rank=worker, world_size=2),
        "seeds": lambda worker, _: new_loader(seed=worker),
        "files": lambda worker, passes: Loader(tmp_path / "rows" / f"0{(worker + passes) % 2}.parquet", FITTED),
        "one worker": lambda worker, _: new_loader() if worker else (),
    }
    outer = from_workers(builders[way], persistent_workers=True)
    assert [sorted(flat(rows_of(outer))) for _ in range(2)] == [list(range(103))] * 2


def test_workers_that_take_the_rank_from_the_environment_give_its_share_once(new_loader, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rows_of(from_workers(lambda *_: new_loader())) == rows_of(new_loader(rank=1, world_size=2))


def test_workers_that_name_the_same_share_are_refused_unless_each_asks_for_every_row(new_loader):
    with pytest.raises(sf.SparkfeatError, match="rank=1 and world_size=2, so its rows would come twice"):
        list(from_workers(lambda *_: new_loader(rank=1, world_size=2)))
    assert sorted(flat(rows_of(from_workers(lambda *_: new_loader(world_size=1))))) == sorted([*range(103)] * 2)


class InOneWorker(Wrapper):
    def __iter__(self):
        return iter(self.loader if torch.utils.data.get_worker_info().id == 1 else ())


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_loader_that_only_some_workers_read_gives_every_row(new_loader, is_persistent):
    alone = new_loader()
    outer = DataLoader(InOneWorker(new_loader()), batch_size=None, num_workers=3, persistent_workers=is_persistent)
    for _ in range(2):
        assert sorted(rows_of(outer)) == sorted(rows_of(alone))


class OneLate(Wrapper):
    """The second worker comes only when the first has ended its pass."""

    def __init__(self, loader):
        self.loader, self.has_ended = loader, multiprocessing.Event()

    def __iter__(self):
        if torch.utils.data.get_worker_info().id:
            self.has_ended.wait(60)
        batches = list(self.loader)
        self.has_ended.set()
        return iter(batches)


def test_a_worker_that_comes_late_repeats_no_row(new_loader):
    assert sorted(flat(rows_of(DataLoader(OneLate(new_loader()), batch_size=None, num_workers=2)))) == list(range(103))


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
