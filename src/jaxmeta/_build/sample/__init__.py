"""Random arrays within their bounds."""
