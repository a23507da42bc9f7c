"""Paths, stores, listings and safe writes, and the Parquet and text files in them."""
