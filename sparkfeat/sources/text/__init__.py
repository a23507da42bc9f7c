"""CSV and JSON files as typed tables."""
