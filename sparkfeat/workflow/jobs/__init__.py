"""The steps around training: fit, prepare, predict and report. `steps.py` has them."""
