"""jaxmeta's own JSON, which docs/json.md specifies."""
