"""The FLOPs of one of a jaxpr's equations."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, primitives

from .._meta.flops import Flops, as_flops, largest, product, total
from .calls import manual_axes_of

# Primitives that JAX does not export, and that have no matrix product or convolution. One that is
# neither exported nor listed here may be anybody's kernel, so its count is unknown.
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


def flops_of(equation: JaxprEqn, bodies: Mapping[str, Flops]) -> Flops:
    """`bodies` holds, by label, the count for one run of each of the equation's jaxprs."""
    kind = equation.primitive.name
    if kind in _PRODUCTS:
        return _PRODUCTS[kind](equation)
    if kind == "scan":
        return product(as_flops(equation.params["length"]), total(bodies.values()))
    if kind == "cond":
        return largest(bodies.values())
    if kind == "shard_map":
        return product(*_manual_sizes(equation), total(bodies.values()))
    if kind == "custom_linear_solve":
        # Its other three jaxprs are kept for differentiating.
        solve_index = equation.params["jaxprs"]._fields.index("solve")
        return bodies[f"jaxprs_{solve_index}"]
    if kind == "run_state":
        return total(bodies.values())
    if kind not in _plain_kinds():
        return None
    # There is no telling how often a `while` or a reducer runs its body.
    return product(None, total(bodies.values())) if bodies else 0


@functools.cache
def _plain_kinds() -> frozenset[str]:
    kinds = set(_PLAIN_NAMES.split())
    for module in (jax.lax, jax.lax.linalg, primitives):
        for value in vars(module).values():
            if isinstance(value, Primitive):
                kinds.add(value.name)
    return frozenset(kinds)


def _manual_sizes(shard_map: JaxprEqn) -> list[int]:
    """The sizes of the mesh axes along which each device runs the body."""
    return [shard_map.params["mesh"].shape[axis] for axis in manual_axes_of(shard_map)]


def _shape(variable: Var | Literal) -> list[Flops]:
    aval: Any = variable.aval  # JAX's type for it also covers tokens, which have no shape.
    return list(map(as_flops, aval.shape))


def _matrix_product(equation: JaxprEqn, shared_axes: Sequence[int]) -> Flops:
    """Each element of the left operand is multiplied along the right one's other axes."""
    factors = [2, *_shape(equation.invars[0])]
    for axis, dim in enumerate(_shape(equation.invars[1])):
        if axis not in shared_axes:
            factors.append(dim)
    return product(*factors)


def _dot(equation: JaxprEqn) -> Flops:
    (_, contracted), (_, batch) = equation.params["dimension_numbers"]
    return _matrix_product(equation, [*contracted, *batch])


def _dot_unless_sparse(equation: JaxprEqn) -> Flops:
    return None if equation.params["sparsity_config"] else _dot(equation)


def _ragged_dot(equation: JaxprEqn) -> Flops:
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    # Each element of the left operand meets one group, however many there are.
    return _matrix_product(equation, [*contracted, *batch, *numbers.rhs_group_dimensions])


def _scaled_matmul(equation: JaxprEqn) -> Flops:
    # The operands are [batch, m, k] and [batch, n, k].
    return _matrix_product(equation, [0, 2])


def _convolution(equation: JaxprEqn) -> Flops:
    image, kernel = map(_shape, equation.invars)
    result = _shape(equation.outvars[0])
    # Each of these lists the batch or output features, the features, and then the spatial axes.
    image_axes, kernel_axes, result_axes = equation.params["dimension_numbers"]
    batch = result[result_axes[0]]
    features_out = result[result_axes[1]]
    features_in = kernel[kernel_axes[1]]
    factors = [2, batch, features_out, features_in]
    for index, dilation in enumerate(equation.params["lhs_dilation"], start=2):
        kernel_size = kernel[kernel_axes[index]]
        result_size = result[result_axes[index]]
        if dilation == 1:
            factors += [result_size, kernel_size]
        else:
            # A dilated image is mostly zeros, which do not count. A real element meets each kernel
            # element at most once, and adds to each result element at most once. The second is the
            # tighter bound in a kernel's gradient.
            factors += [image[image_axes[index]], _smaller(kernel_size, result_size)]
    return product(*factors)


def _smaller(first: Flops, second: Flops) -> Flops:
    if first is None or second is None:
        return None
    return as_flops(f"min({first}, {second})")


_PRODUCTS: dict[str, Callable[[JaxprEqn], Flops]] = {
    "dot_general": _dot,
    "dot_general_ext": _dot_unless_sparse,
    "scaled_dot": _dot,
    "ragged_dot_general": _ragged_dot,
    "scaled_matmul": _scaled_matmul,
    "scaled_matmul_wrapper": _scaled_matmul,
    "conv_general_dilated": _convolution,
}
