import json

import numpy as np
import pytest

from sparkfeat.tf import feature_layer, make_dataset
from sparkfeat.torch import FeatureEmbedding
from sparkfeat.workflow.cli import main
from tests.cases import DATA
from tests.pages import TF_PAGES, run_page


@pytest.mark.parametrize("pooling", ["mean", "sum", "max"])
def test_the_layer_gives_what_the_torch_module_does(fitted, raw, pooling):
    layer, embed = feature_layer(fitted, pooling=pooling), FeatureEmbedding(fitted, pooling=pooling)
    for name in fitted.cardinalities:
        layer.table(name).assign(embed.table(name).detach().numpy())
    (batch,) = make_dataset(raw, fitted, batch_size=6)
    np.testing.assert_allclose(layer(batch["x"]), embed(fitted.encode(DATA)).detach(), atol=1e-6)


def test_the_series_job_gives_every_value_by_every_route(spark, tmp_path):
    assert main(["demo-series", "--output", str(tmp_path), "--records", "3"]) == 0
    written, *read = json.loads((tmp_path / "counts.json").read_text()).values()
    assert read == [written] * 3
    assert written == pytest.approx({"records": 3, "values": 3 * 4_065_000, "labels": 3 * 1_084}, rel=0.02)


@pytest.mark.parametrize("page", TF_PAGES["current"], ids=lambda page: page.stem)
def test_the_docs(page, spark, folder):
    assert run_page(page, spark, folder)
