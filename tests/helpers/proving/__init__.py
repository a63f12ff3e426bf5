"""Tiny models, their ports to JAX, and a table of right and wrong ways to write those."""
