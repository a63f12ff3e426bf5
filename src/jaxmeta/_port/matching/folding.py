"""The names that `hints.py` takes from `_meta.folding`."""

from ..._meta.folding import fold_names, without_numbers

__all__ = ["fold_names", "without_numbers"]
