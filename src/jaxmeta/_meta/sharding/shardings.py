"""`shardings`: a tree of metas as a tree of their `Sharding`s."""

from jax.sharding import Sharding

from ..tree import flat_view
from ..types import PyTree


def shardings(metas: PyTree) -> PyTree:
    """Where the tensors are to be, as `jit` and `device_put` take it.

    Args:
        metas: A meta, or a tree of metas and arrays.

    Returns:
        The same structure, with each `Sharding`, and `None` for an unplaced or a carried leaf.

    >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    >>> jm.shardings(jm.describe({"w": np.zeros(2)}).shard(mesh, fsdp="x"))["w"].spec
    P('x',)
    """
    flat = flat_view(metas)
    leaves: list[Sharding | None] = [None] * len(flat.leaves)
    for position, meta in zip(flat.positions, flat.metas, strict=True):
        leaves[position] = meta.sharding
    return flat.structure.unflatten(leaves)
