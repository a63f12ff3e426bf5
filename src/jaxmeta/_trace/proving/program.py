"""A JAX callable and its arguments, as a jaxpr that can be run without changing either."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
from jax.extend.core import JaxprEqn

from ..._meta.arrays import HostArray, has_values, is_concrete, is_tensor, require_alive
from ..._meta.errors import MetaError
from ..._meta.host import to_numpy
from ..._meta.paths import flatten_with_paths, join
from ..._meta.settings import config, is_tracing
from ..._meta.tensor import TensorMeta
from ..._meta.types import PyTree
from ..calls import JaxprBody, bodies_of, callee_of
from ..nnx import explaining_changed_modules, with_cloned_modules


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced call. `inputs` has its arrays by their paths, in the jaxpr's order."""

    body: JaxprBody
    inputs: Sequence[tuple[str, object]]
    output_names: Sequence[str]


def traced_program(
    fn: Callable[..., object], args: tuple[PyTree, ...], kwargs: Mapping[str, PyTree]
) -> Program:
    """Traces `fn` on the arrays among its arguments. All else passes as it is."""
    if not callable(fn):
        raise TypeError(f"fn must be a function or a model, found {type(fn).__name__}")
    if is_tracing():
        raise MetaError("this needs the values themselves; call it outside jit, and pass the jit")
    paths, leaves, structure = flatten_with_paths({"args": args, "kwargs": kwargs}, _is_bare_meta)
    inputs = {}
    for position, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
        if is_tensor(leaf):
            inputs[position] = (path, _as_input(path, leaf))
    output_names: list[str] = []

    def arrays_of_result(*tracers: object) -> list[object]:
        traced = list(leaves)
        for position, tracer in zip(inputs, tracers, strict=True):
            traced[position] = tracer
        call = structure.unflatten(traced)
        result = with_cloned_modules(fn)(*call["args"], **call["kwargs"])
        result_paths, result_leaves, _ = flatten_with_paths(result, _is_bare_meta)
        arrays: list[object] = []
        for path, leaf in zip(result_paths, result_leaves, strict=True):
            if is_tensor(leaf) and has_values(leaf) and not isinstance(leaf, jax.Ref):
                output_names.append(join("output", path).replace("/", "."))
                arrays.append(leaf)
        return arrays

    # By default, GPUs and TPUs multiply float32 with errors that would hide a port's mistakes.
    precision = config.jax_default_matmul_precision or "highest"
    with jax.default_matmul_precision(precision), explaining_changed_modules():
        jaxpr = jax.make_jaxpr(arrays_of_result)(*(array for _, array in inputs.values()))
    return Program(JaxprBody.of(jaxpr), list(inputs.values()), output_names)


def _is_bare_meta(node: object) -> bool:
    return isinstance(node, TensorMeta) and node.quant is None


def _as_input(path: str, leaf: object) -> object | HostArray:
    if isinstance(leaf, jax.Ref):
        return leaf
    if not has_values(leaf):
        raise TypeError(
            f"{path} describes an array, and has no values; make some with load or sample"
        )
    if not is_concrete(leaf):
        return to_numpy(leaf)
    require_alive(leaf)
    if not leaf.is_fully_addressable:
        raise MetaError(f"other processes hold parts of {path}; prove the port in one process")
    return leaf


def equations_in(body: JaxprBody) -> Iterator[JaxprEqn]:
    """Each equation of a jaxpr, and of the jaxprs inside it."""
    for equation in body.jaxpr.eqns:
        yield equation
        callee = callee_of(equation)
        if callee is not None:
            yield from equations_in(callee)
        else:
            for _, inner in bodies_of(equation):
                yield from equations_in(inner)
