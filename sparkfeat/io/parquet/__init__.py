"""Parquet files that anyone wrote, as one table."""
