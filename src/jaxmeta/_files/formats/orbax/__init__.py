"""Orbax's checkpoints, of this and of older layouts."""
