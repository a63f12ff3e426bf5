"""Which stored tensors each of a model's comes from, told by headers alone."""
