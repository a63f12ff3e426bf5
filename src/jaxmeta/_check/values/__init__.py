"""`values=True`: the numbers, looked at where they are."""
