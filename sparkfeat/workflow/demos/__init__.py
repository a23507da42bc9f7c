"""Worked examples that the command runs."""
