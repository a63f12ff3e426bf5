"""What an `init` that is a tree or a function has for the model's tensors. Nothing is computed."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.sharding import AxisType, Mesh

from ..._meta.arrays import Shaped, is_tensor
from ..._meta.flat import FlatTree
from ..._meta.paths import flatten_without_paths
from ..._meta.spellings import other_spelling
from ..._meta.tensor import TensorMeta
from ..._meta.types import PyTree
from ..in_memory import current_value
from ..user_tree import flatten_arrays


class Supply(NamedTuple):
    """Tensors go by their positions in the model. One that `init` lacks is nowhere here.

    Attributes:
        metas: What `init` has for each tensor.
        values: The arrays and numbers that exist already.
        computed: The other arrays, which `compute` gives.
        compute: A jitted function.
        mesh: The mesh to call it under.
    """

    metas: Mapping[int, TensorMeta]
    values: Mapping[int, Shaped | complex]
    computed: frozenset[int] = frozenset()
    compute: Callable[[], Mapping[int, jax.Array]] = dict
    mesh: Mesh | None = None


def is_function(init: object) -> bool:
    """A module of NNX or Equinox can be called too, and is a tree since it holds arrays."""
    if isinstance(init, jax.tree_util.Partial):
        return True
    return callable(init) and not any(map(is_tensor, flatten_without_paths(init)[0]))


def supply_of_tree(tree: PyTree, model: FlatTree, positions: Sequence[int]) -> Supply:
    given = flatten_arrays(tree)
    by_path = dict(zip(given.flat.paths, given.flat.metas, strict=True))
    model_paths = set(model.paths)
    metas = {}
    values = {}
    for position in positions:
        path = model.paths[position]
        if model.is_lone and given.flat.is_lone:
            path = given.flat.paths[0]
        elif path not in by_path and other_spelling(path) not in model_paths:
            path = other_spelling(path)
        if path in by_path:
            metas[position] = by_path[path]
        if path in given.values:
            values[position] = current_value(given.values[path])
    return Supply(metas, values)


def supply_of_function(
    function: Callable[[], PyTree], model: FlatTree, positions: Sequence[int]
) -> Supply:
    """Traces the function. `jit` keeps that trace for the programs that call `compute`."""
    current = jax.sharding.get_mesh()
    if current.empty:
        return _traced(function, model, positions, None)
    if current.explicit_axes:
        # On Explicit axes, every device would compute all of an array that the function does not
        # shard itself. One that does shard its arrays fails on Auto axes, and gets the real mesh.
        auto = Mesh(current.devices, current.axis_names, (AxisType.Auto,) * current.devices.ndim)
        with contextlib.suppress(Exception):
            return _traced(function, model, positions, auto)
    return _traced(function, model, positions, current)


def _traced(
    function: Callable[[], PyTree], model: FlatTree, positions: Sequence[int], mesh: Mesh | None
) -> Supply:
    metas: dict[int, TensorMeta] = {}
    constants: dict[int, Shaped | complex] = {}

    @jax.jit
    def init() -> dict[int, jax.Array]:
        with _without_nnx_sharding():
            supply = supply_of_tree(function(), model, positions)
        metas.update(supply.metas)
        tracers: dict[int, jax.Array] = {}
        for position, value in supply.values.items():
            if isinstance(value, jax.Array) and isinstance(value, jax.core.Tracer):
                tracers[position] = value
            else:
                constants[position] = value
        return tracers

    with jax.set_mesh(mesh), jax.disable_jit(False):
        computed = frozenset(init.eval_shape())
    return Supply(metas, constants, computed, init, mesh)


def _without_nnx_sharding() -> contextlib.AbstractContextManager[object]:
    """NNX would shard by its annotations, which needs a mesh. The metas say where arrays go."""
    use_eager_sharding = getattr(sys.modules.get("flax.nnx"), "use_eager_sharding", None)
    return use_eager_sharding(False) if use_eager_sharding else contextlib.nullcontext()
