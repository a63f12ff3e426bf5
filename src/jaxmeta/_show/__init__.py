"""Metas as tables."""
