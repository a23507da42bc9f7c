"""The one way to open a table: Parquet, Delta, CSV, JSON, TFRecord and tables in memory."""
