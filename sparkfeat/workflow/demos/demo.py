"""Fits, prepares and trains on the New York flights."""

from pathlib import Path

from sparkfeat.workflow.demos.flights import flights_config, write_flights
from sparkfeat.workflow.jobs.session import spark_session
from sparkfeat.workflow.jobs.steps import fit, prepare


def demo(output: Path, loader: str, is_ahead: bool = False) -> None:
    from sparkfeat.workflow.training.job import train  # The federated demo uses this module without torch.

    config = flights_config(output, is_ahead, loader=loader)
    with spark_session(config.spark) as spark:
        counts = write_flights(spark, config, output)
        fit(config)
        prepare(config)
    train(config, restart=True, facts=counts)
