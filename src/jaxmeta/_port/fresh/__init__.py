"""`load(init=)`: the values that no checkpoint has, which are whole tensors or new rows."""
