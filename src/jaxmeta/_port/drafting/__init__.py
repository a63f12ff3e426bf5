"""Guessing the rules of a port from names and shapes, for `draft_rules` and for hints."""
