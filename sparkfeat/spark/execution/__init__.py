"""Running code on Spark's executors."""
