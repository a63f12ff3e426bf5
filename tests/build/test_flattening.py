import jax
import jax.numpy as jnp
import pytest

import jaxmeta as jm

META = jm.TensorMeta((2,), "float32")


@jax.tree_util.register_pytree_node_class
class Counted:
    """A node that counts its flattens, and those of every copy that is made of it."""

    flattens = 0

    def __init__(self, *children):
        self.children = children

    def tree_flatten(self):
        Counted.flattens += 1
        return self.children, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


CALLS = {
    "zeros": lambda: jm.zeros(Counted(META, "carried")),
    "ones": lambda: jm.ones(Counted(META, "carried")),
    "full": lambda: jm.full(Counted(META, "carried"), 2),
    "sample": lambda: jm.sample(Counted(META, "carried"), jax.random.key(0)),
    "refill": lambda: jm.refill(Counted(jnp.ones(2))),
    "refill beside other leaves": lambda: jm.refill(Counted(jnp.ones(2), 1.5, "carried", META)),
    "from_data's metas": lambda: jm.from_data(Counted(META), [[1, 2]]),
    "from_data's data": lambda: jm.from_data([META], Counted([1, 2])),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_users_tree_is_flattened_once(name, monkeypatch):
    monkeypatch.setattr(Counted, "flattens", 0)
    CALLS[name]()
    assert Counted.flattens == 1
