"""Vocabularies, in memory and in files that are mapped into it."""
