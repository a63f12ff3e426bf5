"""Quantization and layouts: the arithmetic between real and stored values."""
