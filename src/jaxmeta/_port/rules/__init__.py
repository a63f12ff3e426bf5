"""What a rule says: names, axes and sizes. Nothing here sees a file or a model."""
