"""Weights that are computed from the tensors that a file stores."""
