"""From functions to metas."""
