"""Metas against arrays or other metas."""
