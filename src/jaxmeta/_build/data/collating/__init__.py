"""`collate`: from ragged examples to a padded batch and its masks."""
