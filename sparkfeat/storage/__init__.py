"""Paths, stores, listings and safe writes."""
