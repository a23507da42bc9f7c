"""The steps around training: fit, prepare, predict, report and inspect."""
