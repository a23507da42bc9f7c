"""CSV and JSON as people save them: their layout, and their numbers and times."""
