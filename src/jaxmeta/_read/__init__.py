"""From functions and files to metas."""
