"""Arrow's stream format, which holds any column as it is."""

import pyarrow as pa


def as_stream(rows: pa.RecordBatch | pa.Table) -> pa.Buffer:
    """The rows with their schema and dictionaries. The length is a multiple of 8 bytes."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write(rows)
    return sink.getvalue()
