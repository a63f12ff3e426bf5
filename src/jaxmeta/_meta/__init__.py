"""The values. This room imports no other."""
