"""Fitted features: the layout of a batch, the encoder and the stored form."""
