"""Trains a network. `train.py` and `job.py` give their arguments to `setup.py`, which starts the loop in `loop.py`."""
