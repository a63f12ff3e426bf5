"""A pytree node that tells how often it is flattened."""

import jax


@jax.tree_util.register_pytree_with_keys_class
class CountingNode:
    """Holds one value. `own` counts its flattens, and `total` also those of rebuilt copies."""

    def __init__(self, value, original=None):
        self.value = value
        self.own = 0
        self.total = 0
        self._original = _Original(self) if original is None else original

    def tree_flatten_with_keys(self):
        self.own += 1
        self._original.node.total += 1
        return [(jax.tree_util.GetAttrKey("value"), self.value)], self._original

    @classmethod
    def tree_unflatten(cls, original, children):
        return cls(*children, original)


class _Original:
    """All of these are equal, so that any two nodes have the same structure."""

    def __init__(self, node):
        self.node = node

    def __eq__(self, other):
        return isinstance(other, _Original)

    def __hash__(self):
        return 0
