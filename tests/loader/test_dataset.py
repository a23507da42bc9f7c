import json
import os
import shutil

import pytest

import sparkfeat as sf
from sparkfeat.spark import write_dataset
from sparkfeat.torch import Loader
from tests.helpers import fit

FITTED = fit([sf.Numeric("id", scale="none")], {"id": [0]})


@pytest.fixture(scope="module")
def original(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("dataset")
    write_dataset(FITTED, spark.range(0, 20, 1, 2), path)
    return path


@pytest.fixture
def dataset(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[40] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 99), flip_a_bit])
def test_a_harmed_part_raises_in_the_loop(dataset, harm):
    part = max(dataset.glob("part-*"))
    harm(part)
    loader = Loader(dataset, batch_size=4, shuffle=True)
    with pytest.raises(sf.SparkfeatError, match=part.name):
        list(loader)


def test_a_dataset_carries_its_features_and_refuses_others(dataset):
    assert Loader(dataset).fitted.fingerprint == Loader(dataset, FITTED).fitted.fingerprint == FITTED.fingerprint
    with pytest.raises(sf.SparkfeatError, match="other fitted features"):
        Loader(dataset, fit([sf.Numeric("id")], {"id": [1, 5]}))


def test_a_column_that_was_not_kept_is_refused(dataset):
    with pytest.raises(sf.SparkfeatError, match="'id' was not kept"):
        Loader(dataset, keep=["id"])


@pytest.mark.parametrize(("change", "message"), [({"version": 99}, "version 99"), ({"parts": []}, "damaged")])
def test_a_changed_manifest_is_refused(dataset, change, message):
    path = dataset / "_manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(sf.SparkfeatError, match=f"_manifest.json.*{message}"):
        Loader(dataset)


def test_only_fitted_needs_the_stored_features(dataset):
    shutil.rmtree(next(dataset.glob("_features-*")))
    loader = Loader(dataset, batch_size=20)
    assert [batch["x_num"][:, 0].tolist() for batch in loader] == [list(range(20))]
    assert loader.state_dict()["fitted"] == FITTED.fingerprint[:16]
    with pytest.raises(sf.SparkfeatError, match="features.json"):
        _ = loader.fitted


def test_features_that_read_dates_in_the_other_order_are_refused(spark, tmp_path):
    (path := tmp_path / "days.csv").write_text("day\n01/03/2024\n")
    march, january = (sf.fit([sf.Timestamp("day", parts=["month"])], path, day_first=first) for first in (True, False))
    write_dataset(march, path, tmp_path / "dataset")
    [batch] = Loader(tmp_path / "dataset", march)
    assert batch["x_cat"].tolist() == march.encode({"day": ["2024-03-01"]})["x_cat"].tolist()
    with pytest.raises(sf.SparkfeatError, match="encoded with day_first=True, but .* fitted with False"):
        Loader(tmp_path / "dataset", january)
