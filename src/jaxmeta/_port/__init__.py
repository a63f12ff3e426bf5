"""Weights between a file and a model: `Rule`, `load` and `save`."""
