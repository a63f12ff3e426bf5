"""Moving elements between stored tensors and a model's shards, in either direction."""
