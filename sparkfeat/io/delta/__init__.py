"""Delta tables. The deltalake package reads the log, and the Parquet files are read as any others are."""
