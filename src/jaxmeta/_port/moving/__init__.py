"""The schedule and execute stages: moving elements between stored tensors and shards."""
