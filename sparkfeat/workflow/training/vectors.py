"""Fills embedding tables from the files that a configuration lists under `vectors`."""

import itertools
from collections.abc import Iterator

import pyarrow as pa
import torch

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.delta.table import open_parquet_or_delta
from sparkfeat.io.parquet.uniform import UniformTable
from sparkfeat.io.paths import locate
from sparkfeat.torch import FeatureEmbedding
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.config_schema import Vectors


def load_given_vectors(embed: FeatureEmbedding, config: Config) -> Iterator[str]:
    """Yields a line for the log about each. After a warm start, rows that were trained keep what they learnt."""
    earlier = config.earlier_fitted() if config.vectors else None
    for source in config.vectors:
        try:
            table = _read(source)
            trained_rows = earlier.cardinalities.get(source.feature, 0) if earlier and not source.freeze else 0
            trained = embed.table(source.feature)[:trained_rows].detach().clone()
            matched = embed.load_vectors(source.feature, table[0], table[1], freeze=source.freeze)
        except SparkfeatError as error:
            raise SparkfeatError(f"Cannot load the vectors in {source.path}. {error}") from None
        with torch.no_grad():
            embed.table(source.feature)[:trained_rows] = trained
        yield f"{matched:,} of the {table.num_rows:,} values in {source.path} are in the vocabulary of {source.feature}"


def _read(source: Vectors) -> pa.Table:
    """The column of values, and that of vectors."""
    columns = [source.value_column, source.vector_column]
    stored = open_parquet_or_delta(locate(source.path), columns)
    stored.require(columns)
    uniform = UniformTable(stored, (), columns, columns)
    batches = itertools.chain.from_iterable(map(uniform.read, range(len(stored.groups))))
    return pa.Table.from_batches(batches, pa.schema(uniform.types)).select(columns)
