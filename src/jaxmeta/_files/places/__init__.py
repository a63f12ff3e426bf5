"""Where files are: on a disk, on the Hugging Face hub, or behind an fsspec URL."""
