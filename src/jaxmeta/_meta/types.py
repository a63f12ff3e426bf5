"""Names for the types that every folder's annotations share."""

from typing import Any, TypeAlias

import jax
from jax.sharding import Sharding

# A user's tree, or a result in its structure. Python's types cannot say what JAX takes for one.
PyTree: TypeAlias = Any
TreeDef: TypeAlias = jax.tree_util.PyTreeDef
# A `device=` argument. The text is a name such as "gpu:1".
DeviceLike: TypeAlias = jax.Device | Sharding | str
