"""Vocabularies that stay in a file, which the processes of a machine map into memory and share."""
