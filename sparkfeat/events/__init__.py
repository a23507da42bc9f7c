"""Histories and rolling windows over a sorted stream of events. Times are whole microseconds."""
