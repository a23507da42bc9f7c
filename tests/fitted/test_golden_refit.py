"""Stored features that have been refitted.

They were fitted on the items a, b, c, d with the prices 1 to 4. A refit then had c, d, x, and one with `keep_for=1` had
d, x, x. So x has the id of a, that of b is free, and c has been absent once.
"""

import pytest

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding
from tests.helpers import GOLDEN


@pytest.fixture(params=["refitted", "refitted_mapped"])
def folder(request):
    return GOLDEN / "v9" / request.param


def test_they_encode_with_the_first_scaling_and_the_latest_ids(folder):
    fitted = sf.FittedFeatures.load(folder)
    assert fitted.fingerprint == (folder / "fingerprint").read_text().strip()
    batch = fitted.encode({"item": list("abcdx"), "price": [1, 1, 1, 4, 7]})
    assert batch["x_cat"][:, 0].tolist() == [2, 2, 5, 6, 3]
    assert batch["x_num"][:, 0].tolist() == [0, 0, 0, 1, 2]
    assert fitted.counts("item").tolist() == [0, 0, 0, 2, 0, 0, 1]


def test_they_remember_absences_and_what_they_come_from(folder, tmp_path):
    later = sf.refit(sf.FittedFeatures.load(folder), {"item": ["y"], "price": [0]}, keep_for=1, storage_dir=tmp_path)
    assert later.decode("item", range(3, 7)).tolist() == ["x", "y", None, "d"]
    embed = FeatureEmbedding(sf.fit([sf.Categorical("item")], {"item": list("abcd")}))
    assert embed.grow(later.select(["item"])).table("item")[6].tolist() == embed.table("item")[6].tolist()
