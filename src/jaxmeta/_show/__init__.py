"""Metas as text."""
