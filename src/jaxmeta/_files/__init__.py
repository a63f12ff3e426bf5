"""Files: a module or a folder for each format, and the registry of them."""
