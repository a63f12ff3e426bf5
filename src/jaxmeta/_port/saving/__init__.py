"""Writing safetensors, so that a checkpoint is never seen half made."""
