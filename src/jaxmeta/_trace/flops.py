"""The FLOPs of one of a jaxpr's equations."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive, primitives

from .._meta.flops import Flops, as_flops, largest, product, total

# Primitives with no matrix product or convolution, besides those that JAX exports. One that is in
# neither group may be anybody's kernel, so its count is unknown.
_PLAIN_NAMES = """
    accum_grad_in_ref addupdate all_gather_done all_gather_invariant all_gather_reduced
    all_gather_reduced_start all_gather_start all_to_all_done all_to_all_start assert_consumed_value
    bcoo_extract bcoo_fromdense bcoo_sort_indices bcoo_sum_duplicates bcoo_todense bcoo_transpose
    bcsr_extract bcsr_fromdense bcsr_todense bessel_i0e bessel_i1e box_get box_set broadcast_to
    check cholesky_update compute_on_done consume coo_fromdense coo_todense create_linear
    csr_fromdense csr_todense dce_sink debug_callback debug_print dim_as_value dimension_size
    dynamic_update_slice_async_done dynamic_update_slice_async_start empty empty2 empty_ref free_ref
    freeze from_edtype geqp3 geqrf get global_array_to_host_local_array
    host_local_array_to_global_array inspect_sharding iota_2x32_shape layout_constraint log_extend
    log_read lu_pivots_to_permutation mulhi name new_box new_log new_ref one_minus_square
    optimization_barrier ormqr pbroadcast pbroadcast_done pbroadcast_dynamic pbroadcast_start
    philox2x32 philox4x32 pin platform_index pmax_scatter pmin_scatter ppermute_done ppermute_start
    precv preduced psend psum_done psum_invariant psum_invariant_start psum_start pvary pxor
    random_clone random_gamma_grad random_poisson random_unwrap random_wrap raw_bits reduce_scatter
    reduce_scatter_done reduce_scatter_start reduced_vary_cast reduced_vary_cast_p relayout reshard
    scatter-sub shape_assertion shard_alike sharding_constraint split stack stage swap threefry4x32
    tie tile to_edtype todense unpin unreachable unreduced_pmax unreduced_pmin unreduced_psum
    unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start unstack
    vary_unreduced_cast vary_unreduced_cast_p with_memory_space_constraint xla_metadata_value
    zeros_like
"""


def flops_of(equation: Any, bodies: Mapping[str, Flops]) -> Flops:
    """`bodies` holds, by label, the count for one run of each of the equation's jaxprs."""
    kind = equation.primitive.name
    if kind in _PRODUCTS:
        return _PRODUCTS[kind](equation)
    if kind == "scan":
        return product(as_flops(equation.params["length"]), total(bodies.values()))
    if kind == "cond":
        return largest(bodies.values())
    if kind == "shard_map":
        return product(*_manual_sizes(equation.params), total(bodies.values()))
    if kind == "custom_linear_solve":
        # Its other three jaxprs are kept for differentiating.
        return bodies[f"jaxprs_{equation.params['jaxprs']._fields.index('solve')}"]
    if kind == "run_state":
        return total(bodies.values())
    if kind not in _plain_kinds():
        return None
    # There is no telling how often a `while` or a reducer runs its body.
    return product(None, total(bodies.values())) if bodies else 0


@functools.cache
def _plain_kinds() -> frozenset[str]:
    modules = (jax.lax, jax.lax.linalg, primitives)
    exported = (x for module in modules for x in vars(module).values() if isinstance(x, Primitive))
    return frozenset([*(primitive.name for primitive in exported), *_PLAIN_NAMES.split()])


def _manual_sizes(parameters: Mapping[str, Any]) -> list[int]:
    # The parameter was renamed within JAX 0.10.
    axes = parameters.get("newly_manual_axes", parameters.get("manual_axes"))
    return [parameters["mesh"].shape[axis] for axis in axes]


def _shapes(variables: Any) -> list[list[Flops]]:
    return [list(map(as_flops, variable.aval.shape)) for variable in variables]


def _dot(equation: Any, numbers: Any = None, groups: Any = ()) -> Flops:
    (_, contracted), (_, batch) = numbers or equation.params["dimension_numbers"]
    left, right = _shapes(equation.invars[:2])
    free = (dim for axis, dim in enumerate(right) if axis not in (*contracted, *batch, *groups))
    return product(2, *left, *free)


def _ragged_dot(equation: Any) -> Flops:
    # Each element of the left side meets one group, however many there are.
    numbers = equation.params["ragged_dot_dimension_numbers"]
    return _dot(equation, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)


def _scaled_matmul(equation: Any) -> Flops:
    return _dot(equation, (((2,), (2,)), ((0,), (0,))))


def _convolution(equation: Any) -> Flops:
    image, kernel, result = _shapes([*equation.invars, *equation.outvars])
    image_axes, kernel_axes, result_axes = equation.params["dimension_numbers"]
    factors = [2, result[result_axes[0]], result[result_axes[1]], kernel[kernel_axes[1]]]
    for at, dilation in enumerate(equation.params["lhs_dilation"], start=2):
        size, taps, made = image[image_axes[at]], kernel[kernel_axes[at]], result[result_axes[at]]
        # A dilated image is mostly holes. Each of its real elements meets a tap at most once, and
        # adds to a result at most once, which is the tighter bound in a kernel's gradient.
        factors += [made, taps] if dilation == 1 else [size, _smaller(taps, made)]
    return product(*factors)


def _smaller(first: Flops, second: Flops) -> Flops:
    return None if None in (first, second) else as_flops(f"min({first}, {second})")


_PRODUCTS: dict[str, Callable[[Any], Flops]] = {
    "dot_general": _dot,
    "dot_general_ext": lambda eqn: None if eqn.params["sparsity_config"] else _dot(eqn),
    "scaled_dot": _dot,
    "ragged_dot_general": _ragged_dot,
    "scaled_matmul": _scaled_matmul,
    "scaled_matmul_wrapper": _scaled_matmul,
    "conv_general_dilated": _convolution,
}
