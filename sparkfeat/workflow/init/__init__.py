"""Looks at a table, and writes a configuration to start from."""
