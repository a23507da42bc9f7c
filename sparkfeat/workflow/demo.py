"""Every job in turn, on the New York flights."""

from pathlib import Path

import yaml

from sparkfeat.paths import write_whole
from sparkfeat.workflow.config import SPLITS, load_config
from sparkfeat.workflow.flights import write_flights
from sparkfeat.workflow.session import spark_session
from sparkfeat.workflow.spark_steps import fit, prepare
from sparkfeat.workflow.training import train
from sparkfeat.workflow.yaml_file import read_yaml


def demo(output: Path, loader: str) -> None:
    document = read_yaml(Path(__file__).with_name("flights.yaml"))
    document |= {"output": str(output), "data": {split: str(output / "data" / split) for split in SPLITS}}
    document["train"]["loader"] = loader
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    write_whole(output / "flights.yaml", text.encode())

    config = load_config(output / "flights.yaml")
    with spark_session(config.spark) as spark:
        counts = write_flights(spark, config.data, output)
        fit(config)
        prepare(config)
    train(config, restart=True, facts=counts)
