"""Columns of the less usual types and names go all the way from inference to a prediction."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import sparkfeat as sf
from sparkfeat.torch import Loader
from sparkfeat.workflow import train

ROWS = np.arange(64)
SHOPS = ["ab"[row % 2] for row in ROWS]


def frames():
    """A frame with an index, a sparse column and numbers for names, and the same values in plain columns."""
    plain = pd.DataFrame(
        {
            "0": np.sin(ROWS),
            "wait": pd.to_timedelta(ROWS % 7, unit="m"),
            "opens": [datetime.time(row % 24, 30) for row in ROWS],
            "clicks": ROWS % 3,
            "1": ROWS % 5 // 3,
            "shop": SHOPS,
            "at": pd.date_range("2024-07-01", periods=len(ROWS), freq="7h"),
        }
    )
    unusual = plain.astype({"clicks": "Sparse[int]"}).rename(columns={"0": 0, "1": 1})
    return unusual.set_index(["shop", "at"]), plain


def tables():
    """A table of views, where pyarrow has them, and of runs, and the same values in plain columns."""
    lists = [SHOPS[: row % 4] for row in ROWS]
    plain = {"0": np.sin(ROWS), "shop": SHOPS, "seen": lists, "clicks": ROWS // 20, "1": ROWS % 5 // 3}
    unusual = plain | {"clicks": pc.run_end_encode(pa.array(plain["clicks"]))}
    if hasattr(pa, "list_view"):
        unusual["shop"] = pa.array(SHOPS, pa.string_view())
        unusual["seen"] = pa.array(lists, pa.list_view(pa.string_view()))
    return pa.table(unusual), pa.table(plain)


@pytest.mark.parametrize("make", [frames, tables])
def test_a_loader_gives_the_batch_of_the_plain_columns(make):
    unusual, plain = make()
    fitted = sf.fit(sf.infer_features(unusual, label=1), unusual)
    keep = [0, "shop", "clicks"]
    [batch] = Loader(unusual, fitted, batch_size=64, keep=keep)

    assert fitted.fingerprint == sf.fit(sf.infer_features(plain, label="1"), plain).fingerprint
    for key, expected in fitted.encode(plain).items():
        np.testing.assert_equal(batch[key].numpy(), expected)
    assert list(batch["shop"]) == SHOPS
    np.testing.assert_equal(batch["clicks"].numpy(), np.asarray(plain["clicks"]))
    np.testing.assert_equal(batch["f_0"].numpy(), np.sin(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("make", [frames, tables])
def test_a_model_trains_on_them_and_predicts_as_on_the_plain_columns(make, tmp_path):
    unusual, plain = make()
    fitted = sf.fit(sf.infer_features(unusual, label=1), unusual)
    model = train(fitted, unusual, unusual, output=tmp_path, epochs=1, hidden=[4], progress=False)
    expected = model.predict(plain)
    first = plain.iloc[0].to_dict() if make is frames else plain.to_pylist()[0]

    np.testing.assert_equal(model.predict(unusual), expected)
    np.testing.assert_allclose(model.predict(unusual[:1]), expected[:1], atol=1e-5)
    np.testing.assert_allclose(model.predict([first]), expected[:1], atol=1e-5)
