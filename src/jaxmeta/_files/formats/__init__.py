"""The formats: each turns a file, or a folder of its own layout, into a `Source`."""
