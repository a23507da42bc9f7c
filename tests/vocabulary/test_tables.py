"""The embedding tables of a run with mapped vocabularies stay in its file."""

import os
import pickle
import shutil
import tempfile
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import sparkfeat as sf
from sparkfeat.storage.files import write_whole
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularEnsemble, TabularMLP, load_run, save_run
from tests.vocabulary.test_files import flip

DATA = {"user": list("abcab"), "film": list("xyyzz"), "price": [1.0, 2, 3, 4, 5], "y": [0, 1, 0, 1, 1]}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    features = [sf.Categorical("user"), sf.Categorical("film"), sf.Numeric("price"), sf.Label("y", task="binary")]
    return sf.fit(features, DATA, storage_dir=tmp_path_factory.mktemp("storage"))


def file_behind(tensor):
    """As the kernel lists this process's mappings."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return Path(line.split()[-1])


def output(network, fitted):
    return network.eval()(fitted.encode(DATA)).tolist()


def own_network(fitted):
    embed = FeatureEmbedding(fitted, dim=2, separate_tables=True)
    return nn.Sequential(embed, nn.Linear(embed.output_dim, 1))


class Towers(nn.Module):
    def __init__(self, fitted):
        super().__init__()
        embed = FeatureEmbedding(fitted, dim=2)
        self.user, self.film = embed.select(["user"]), embed.select(["film"])

    def forward(self, batch):
        return (self.user(batch) * self.film(batch)).sum(1)


class WithView(nn.Module):
    def __init__(self, fitted):
        super().__init__()
        self.embed = FeatureEmbedding(fitted, dim=2)
        self.films = self.embed.table("film").detach()

    def forward(self, batch):
        return self.embed(batch)[:, :2] @ self.films.T


class WithFixedProjection(nn.Module):
    def __init__(self, fitted):
        super().__init__()
        torch.manual_seed(0)
        self.embed = FeatureEmbedding(fitted, dim=2)
        self.projection = torch.randn(self.embed.output_dim, 1)  # No part of the state.

    def forward(self, batch):
        return self.embed(batch) @ self.projection


def test_a_seeded_builder_draws_the_numbers_that_it_drew_for_training(fitted, tmp_path):
    network = WithFixedProjection(fitted)
    save_run(tmp_path, network, fitted)
    assert output(load_run(tmp_path, WithFixedProjection)[0], fitted) == output(network, fitted)


@pytest.mark.parametrize(("build", "given"), [(TabularMLP, None), (TabularEnsemble, None), (own_network, own_network)])
def test_the_tables_are_the_pages_of_the_file(fitted, tmp_path, build, given):
    network = build(fitted)
    save_run(tmp_path, network, fitted)
    loaded, _ = load_run(tmp_path, given)
    [file] = tmp_path.glob("model/*.safetensors")
    [embed] = [module for module in loaded.modules() if isinstance(module, FeatureEmbedding)]
    assert output(loaded, fitted) == output(network, fitted)
    assert file_behind(embed.table("user")) == file_behind(embed.table("film")) == file
    assert FeatureEmbedding(fitted).table("user").any()  # Only the tables of the load were blank.


@pytest.mark.parametrize("build", [Towers, WithView, lambda fitted: FeatureEmbedding(fitted).double()])
def test_tables_that_cannot_be_mapped_whole_are_copied(fitted, tmp_path, build):
    network = build(fitted)
    save_run(tmp_path, network.float(), fitted)
    loaded, _ = load_run(tmp_path, build)
    assert output(loaded.float(), fitted) == output(network, fitted)


def test_training_and_saving_over_the_run_change_no_other_network(fitted, tmp_path):
    network = TabularMLP(fitted, dim=2)
    network.embedding.load_vectors("film", ["x"], [[1.0, 2.0]], freeze=True)
    save_run(tmp_path, network, fitted)
    serving, training = load_run(tmp_path)[0], load_run(tmp_path)[0]
    batch = fitted.encode(DATA)
    training.loss(training(batch), batch).backward()
    torch.optim.SGD(training.parameters(), lr=1, weight_decay=0.1).step()
    assert output(load_run(tmp_path)[0], fitted) == output(network, fitted) != output(training, fitted)
    assert training.embedding(batch)[0, 2:4].tolist() == [1, 2]

    save_run(tmp_path, training, fitted)
    assert output(serving, fitted) == output(network, fitted)
    assert output(load_run(tmp_path)[0], fitted) == output(training, fitted)


def test_features_stay_whole_when_they_are_saved_over_the_run_that_they_came_from(fitted, tmp_path):
    save_run(tmp_path, FeatureEmbedding(fitted), fitted)
    embed, loaded = load_run(tmp_path, FeatureEmbedding)
    updated = sf.update(loaded, {"user": ["new"]}, only="user")
    save_run(tmp_path, embed.grow(updated), updated)
    copied = pickle.loads(pickle.dumps(updated))
    assert sf.update(copied, {"film": ["w"]}, only="film").decode("film", [3, 6]).tolist() == ["y", "w"]

    with pytest.raises(sf.SparkfeatError, match="deleted while in use.*Save these features to another folder"):
        sf.update(loaded, {"user": ["other"]}, only="user")
    loaded.save(tmp_path / "earlier")
    assert sf.update(loaded, {"user": ["other"]}, only="user").decode("user", [6]).tolist() == ["other"]


def test_damaged_short_or_missing_weights_are_refused(fitted, tmp_path):
    save_run(tmp_path, TabularMLP(fitted), fitted)
    [file] = tmp_path.glob("model/*.safetensors")
    for damage in (lambda: flip(file, file.stat().st_size - 1), lambda: os.truncate(file, 0)):
        damage()
        with pytest.raises(sf.SparkfeatError, match=f"{file.name} is damaged"):
            Predictor.load(tmp_path)
    file.unlink()
    with pytest.raises(sf.SparkfeatError, match=f"Cannot read .*{file.name}"):
        Predictor.load(tmp_path)


def test_weights_in_a_store_are_fetched_once_and_a_damaged_copy_again(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run = sf.RemotePath(f"s3://bucket/{tmp_path.name}", fsspec.filesystem("memory"))
    network = TabularMLP(fitted)
    save_run(run, network, fitted)
    loaded = [load_run(run)[0] for _ in range(2)]
    [copy] = tmp_path.glob("sparkfeat-vocabularies-*/*.safetensors")
    assert [file_behind(each.embedding.table("user")) for each in loaded] == [copy, copy]

    flip(copy, 100)
    with pytest.raises(sf.SparkfeatError, match="the local copy of s3://bucket/.* Try again"):
        load_run(run)
    assert output(load_run(run)[0], fitted) == output(network, fitted)

    shutil.rmtree(copy.parent)
    write_whole(run / "model" / copy.name, b"other")
    with pytest.raises(sf.SparkfeatError, match=f"s3://bucket/.*{copy.name} is damaged"):
        load_run(run)
    assert not copy.exists()

    (run / "model" / copy.name).unlink()
    with pytest.raises(sf.SparkfeatError, match=f"Cannot read s3://bucket/.*{copy.name}"):
        load_run(run)
