# Databricks notebook source
# MAGIC %md
# MAGIC # From a Delta table to a registered model
# MAGIC Install sparkfeat first, with `%pip install` and the path of the wheel from `make dist`, with its extras `delta`
# MAGIC and `mlflow`. Then set `FOLDER` to a Volume that you can write to, and `MODEL` to a name in your catalog.

# COMMAND ----------

import os
import tempfile

import mlflow
import numpy as np
import pyarrow as pa
import torch
from deltalake import write_deltalake

import sparkfeat as sf
from sparkfeat.mlflow import log_model
from sparkfeat.spark import FeatureEncoder
from sparkfeat.torch import Loader, TabularMLP, save_run

ON_DATABRICKS = "DATABRICKS_RUNTIME_VERSION" in os.environ
FOLDER = "/Volumes/main/default/sparkfeat" if ON_DATABRICKS else tempfile.mkdtemp()
MODEL = "main.default.clicks" if ON_DATABRICKS else "clicks"
TABLE = f"{FOLDER}/clicks"

if not ON_DATABRICKS:
    mlflow.set_tracking_uri(f"sqlite:///{FOLDER}/mlflow.db")

# COMMAND ----------

# MAGIC %md ## A table of clicks
# MAGIC Put the folder of your own table in its place.

# COMMAND ----------

numbers = np.arange(20_000)
clicks = pa.table({"user": 2**60 + numbers % 50, "price": numbers % 97 / 4, "clicked": numbers % 50 < 20})
if ON_DATABRICKS:
    spark.createDataFrame(clicks.to_pandas()).write.format("delta").mode("overwrite").save(TABLE)
else:
    write_deltalake(TABLE, clicks)

# COMMAND ----------

# MAGIC %md ## Fit on the cluster, and train on the same version

# COMMAND ----------

features = [sf.Categorical("user"), sf.Numeric("price"), sf.Label("clicked", task="binary")]
fitted = FeatureEncoder(features).fit_delta(spark, TABLE).fitted
loader = Loader(TABLE, fitted, batch_size=256, shuffle=True, version=fitted.data_version)

network = TabularMLP(fitted, hidden=[32])
optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
for _ in range(2):
    for batch in loader:
        optimiser.zero_grad()
        network.loss(network(batch), batch["y"]).backward()
        optimiser.step()
save_run(f"{FOLDER}/run", network, fitted)

# COMMAND ----------

# MAGIC %md ## Register the model

# COMMAND ----------

with mlflow.start_run():
    mlflow.log_params({"data_version": loader.data_version, "fingerprint": fitted.fingerprint})
    version = log_model(f"{FOLDER}/run", registered_model_name=MODEL).registered_model_version

# COMMAND ----------

# MAGIC %md ## Answer a request
# MAGIC Large ids travel as text, since a null beside them would turn them into floats.

# COMMAND ----------

model = mlflow.pyfunc.load_model(f"models:/{MODEL}/{version}")
request = [
    {"user": str(2**60 + 3), "price": 2.5},
    {"user": str(2**60 + 30), "price": None},
    {"user": None, "price": 1.0},
]
chances = model.predict(request)
chances
