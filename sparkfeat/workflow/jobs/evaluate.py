"""The evaluate job: measures a saved run on labelled rows, on either engine."""

import logging
from dataclasses import replace
from typing import Any

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.runs import DOCUMENT, FORMAT, WRITERS
from sparkfeat.metrics.report import Evaluation
from sparkfeat.storage.commit import read_standing
from sparkfeat.storage.files import read_stored, write_whole
from sparkfeat.storage.paths import Location
from sparkfeat.torch import Predictor, Retriever, evaluation, retriever_evaluation
from sparkfeat.torch.evaluation import Question
from sparkfeat.torch.retriever_evaluation import RankQuestion
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.jobs.backend import Model
from sparkfeat.workflow.jobs.steps import open_backend, require_joins_of_training
from sparkfeat.workflow.tables import Table

logger = logging.getLogger("sparkfeat")


def evaluate(config: Config, data: str | None, run: Location | None = None, network: Any = None) -> Evaluation:
    """Writes evaluation.json and evaluation.html into `run`, which is by default the configuration's output."""
    table, run = labelled_table(config, data), run or config.output
    model = load_model(run, network)
    question = question_of(model, config)
    without_outcomes = replace(table, join=table.join and table.join.without_outcomes())
    require_joins_of_training(Model(run, model.fitted, network), without_outcomes)

    logger.info("Evaluating %s", table.description)
    measure: Any = retriever_evaluation.evaluate if isinstance(model, Retriever) else evaluation.evaluate
    with open_backend(config) as backend:
        columns = question.columns(model)
        rows = backend.rows(table.pinned({}), evaluation.reading_only(model.fitted, columns), columns)
        result: Evaluation = measure(model, rows, question, {})
    write_whole(run / "evaluation.json", result.to_json().encode() + b"\n")
    write_whole(run / "evaluation.html", result.to_html().encode())
    logger.info("Wrote %s", run / "evaluation.html")
    return result


def load_model(run: Location, network: Any) -> Predictor | Retriever:
    path = run / DOCUMENT
    state = read_standing(path, lambda: FORMAT.parse(read_stored(path, WRITERS), path)["state"])
    return Retriever.load(run) if state.get("catalogue") else Predictor.load(run, network)


def question_of(model: Predictor | Retriever, config: Config) -> Question | RankQuestion:
    """Where no metric ranks within a group, `evaluate.group` is only for the gate's resampling."""
    settings = config.evaluate
    if isinstance(model, Retriever):
        return model._question(settings.k, config.retrieval.exclude if config.retrieval else None, settings.by)
    question = Question.checked(model.fitted, settings.group, settings.by, settings.k, label=None)
    return question if evaluation.can_rank(model.fitted, question.labels) else replace(question, group=[])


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
