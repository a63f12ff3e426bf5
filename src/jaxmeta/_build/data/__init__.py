"""Arrays from the data that a user has, and back to bytes."""
