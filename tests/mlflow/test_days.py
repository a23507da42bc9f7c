"""MLflow in a chain of days."""

import mlflow
import pandas as pd
import pytest

from sparkfeat.torch import Predictor
from sparkfeat.workflow.jobs.network import imported
from tests.workflow.daily.shop import NEW_ITEMS, Shop
from tests.workflow.jobs.test_network import own_module

__all__ = ["own_module"]


@NEW_ITEMS
def test_only_a_model_that_passed_is_registered_and_only_once(tmp_path, own_module):
    shop, store = Shop(tmp_path), f"sqlite:///{tmp_path}/mlflow.db"
    shop.document["train"] = {"epochs": 4, "batch_size": 32, "learning_rate": 0.05, "network": "own_net:Net"}
    shop.document["mlflow"] = {"experiment": "days", "tracking_uri": store, "registered_model_name": "sales"}
    client = mlflow.MlflowClient(store, store)

    def registered():
        versions = sorted(client.search_model_versions("name = 'sales'"), key=lambda one: int(one.version))
        return [version.run_id or client.get_logged_model(version.model_id).source_run_id for version in versions]

    def run_of(number):
        return (shop.output(number) / "mlflow-run-id").read_text().strip()

    assert [shop.run(4), shop.run(4)] == [0, 0]
    shop.spoil(1, 2, 3)
    assert (shop.run(5), registered()) == (4, [run_of(4)])

    shop.mend(1, 2, 3)
    shop.document |= {"daily": None, "warm_start": str(shop.output(4)), "evaluate": {"against": str(shop.output(4))}}
    assert [shop.run(6, command=step) for step in ("fit", "train")] == [0, 0]
    assert registered() == [run_of(4)]
    assert (shop.run(6, "--fail-if-worse", command="evaluate"), registered()) == (0, [run_of(4), run_of(6)])

    rows = pd.DataFrame({"item": ["i5", "i6"], "price": [0.5, -0.5]})
    expected = Predictor.load(shop.output(6), imported("own_net:Net")).predict(rows)
    served = mlflow.pyfunc.load_model(client.get_model_version_download_uri("sales", "2"))
    assert served.predict(rows).tolist() == pytest.approx(expected)
