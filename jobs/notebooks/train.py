# Databricks notebook source
# MAGIC %md
# MAGIC # From a Spark table to a trained model
# MAGIC Install sparkfeat first, with `%pip install` and the path of the wheel from `make dist`.
# MAGIC Then set `FOLDER` to a Volume that you can write to, and put your own table in place of `sales`.

# COMMAND ----------

import os
import tempfile

import torch

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import Loader, Predictor, TabularMLP, save_run
from sparkfeat.workflow import Scorer

ON_DATABRICKS = "DATABRICKS_RUNTIME_VERSION" in os.environ
FOLDER = "/Volumes/main/default/sparkfeat" if ON_DATABRICKS else tempfile.mkdtemp()

sales = spark.range(20_000, numPartitions=2).selectExpr(
    "id", "concat('shop ', id % 50) AS shop", "id % 97 / 4 AS price", "id % 50 < 20 AND id % 97 < 70 AS bought"
)
train, later = sales.where("id < 16000"), sales.where("id >= 16000")

# COMMAND ----------

# MAGIC %md ## Fit the features on the cluster

# COMMAND ----------

features = [sf.Categorical("shop", min_count=2), sf.Numeric("price"), sf.Label("bought", task="binary")]
model = FeatureEncoder(features).fit(train)
write_dataset(model, train, f"{FOLDER}/train", overwrite=True)
model.fitted

# COMMAND ----------

# MAGIC %md ## Train on the driver

# COMMAND ----------

network = TabularMLP(model.fitted, hidden=[32])
optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
loader = Loader(f"{FOLDER}/train", batch_size=256, shuffle=True)
for _ in range(3):
    for batch in loader:
        optimiser.zero_grad()
        network.loss(network(batch), batch["y"]).backward()
        optimiser.step()
save_run(f"{FOLDER}/run", network, model.fitted)

# COMMAND ----------

# MAGIC %md ## Score on the cluster, and serve without it

# COMMAND ----------

scored = Scorer(f"{FOLDER}/run").transform(later)
accuracy = scored.selectExpr("avg(int(prediction > 0.5 = bought))").first()[0]
chance = Predictor.load(f"{FOLDER}/run").predict([{"shop": "shop 3", "price": 2.5}])[0]
print(f"Accuracy {accuracy:.3f}. The chance of a sale in shop 3 at 2.50 is {chance:.3f}.")

# COMMAND ----------

# MAGIC %md ## Watch for drift

# COMMAND ----------

report = model.compare(later)
report
