"""From metas to arrays."""
