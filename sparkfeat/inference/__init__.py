"""Looks at a sample of a table, and proposes features for it."""
