"""`shard`: from rules, a sharded tree and logical names to each tensor's partition spec."""
