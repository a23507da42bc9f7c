"""The evaluate job: measures a saved run on labelled rows, on either engine."""

import logging
from dataclasses import replace
from typing import Any

from sparkfeat.errors import SparkfeatError
from sparkfeat.metrics.report import Evaluation
from sparkfeat.storage.files import write_whole
from sparkfeat.storage.paths import Location
from sparkfeat.torch import Predictor, evaluation
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.jobs.backend import Model
from sparkfeat.workflow.jobs.steps import open_backend, require_joins_of_training
from sparkfeat.workflow.tables import Table

logger = logging.getLogger("sparkfeat")


def evaluate(config: Config, data: str | None, run: Location | None = None, network: Any = None) -> Evaluation:
    """Writes evaluation.json and evaluation.html into `run`, which is by default the configuration's output."""
    table, run = labelled_table(config, data), run or config.output
    predictor = Predictor.load(run, network)
    fitted, settings = predictor.fitted, config.evaluate
    question = evaluation.Question.checked(fitted, settings.group, settings.by, settings.k, label=None)
    without_outcomes = replace(table, join=table.join and table.join.without_outcomes())
    require_joins_of_training(Model(run, fitted, network), without_outcomes)

    logger.info("Evaluating %s", table.description)
    with open_backend(config) as backend:
        rows = backend.rows(table.pinned({}), fitted, question.columns(predictor))
        result = evaluation.evaluate(predictor, rows, question, {})
    write_whole(run / "evaluation.json", result.to_json().encode() + b"\n")
    write_whole(run / "evaluation.html", result.to_html().encode())
    logger.info("Wrote %s", run / "evaluation.html")
    return result


def labelled_table(config: Config, data: str | None) -> Table:
    """A split's own options, such as the filter that makes it, never apply to other data."""
    if data is not None:
        return replace(config.data["train"], name=data, options=config.input, period=None, limits=())
    for split in ("test", "validation"):
        if split in config.data:
            return config.data[split]
    raise SparkfeatError(
        f"{config.path} has no test or validation data, and the training rows would score too well. "
        "Add such a split, or give --data."
    )
