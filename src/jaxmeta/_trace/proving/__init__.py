"""`record` and `compare`: what a model computes on the way, and where a port of it departs."""
