"""`trace`: the graph of a JAX function."""

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from .._meta.arrays import is_array, spec_of_aval
from .._meta.errors import MetaError
from .._meta.graph import GraphMeta, OperationMeta
from .._meta.naming import Namer
from .._meta.paths import join
from .._meta.tensor import TensorMeta, meta_of_spec
from .._meta.tree import TreeMeta, as_tree, flat_view, flatten, tree_of
from .._meta.value import altered, assemble
from .calls import bodies_of, callee_of, opened
from .flops import flops_of
from .functions import Arguments
from .nnx import module_calls, module_scope


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> GraphMeta:
    """The graph of a function. Nothing runs or compiles.

    Args:
        fn: A function that JAX can trace.
        args: Its arguments, as in `eval_meta`.
        kwargs: Its keyword arguments, which are treated as `args` are.

    Returns:
        A `GraphMeta`, with an operation for each primitive, and its `flops`.

    Raises:
        MetaError: An argument has an unknown dtype or rank, or `fn` needs a named dim's size.

    >>> graph = jm.trace(lambda x: x.reshape(-1), jm.TensorMeta(("b", 3), "float32"))
    >>> print(graph.operations[0])
    0 reshape = reshape(x: float32[b,3]) -> (reshape:0: float32[3*b])
    """
    arguments = Arguments(args, kwargs)
    results = []

    def arrays_of_result(*tracers: Any) -> list[Any]:
        results.append(flatten(arguments.call(fn, tracers)))
        return list(filter(is_array, results[0][0]))

    with arguments.tracing():
        jaxpr = jax.make_jaxpr(arrays_of_result)(*arguments.structs)
    builder = _Builder(Namer(), {}, arguments)
    flat = flat_view(_by_parameter(fn, arguments.tree.tree))
    named = flat.each(lambda path, meta: altered(meta, name=builder.unique(path)))
    inputs = tree_of(flat.with_metas(named))
    made = iter(builder.add(jaxpr, named, "", module_calls()))
    leaves, treedef = results[0]
    described = [
        next(made) if is_array(leaf) else jax.tree.map(arguments.untraced, leaf) for leaf in leaves
    ]
    outputs = as_tree(treedef.unflatten(described), scalars=False)
    return builder.graph(inputs, outputs, getattr(fn, "__name__", type(fn).__name__))


def _by_parameter(fn: Any, given: dict[str, Any]) -> TreeMeta:
    """The arguments under their parameters' names, in the order that they were traced in."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    items = list(zip(names, given["args"], strict=False))
    if others := given["args"][len(names) :]:
        items.append((rest, others))
    unique = Namer()
    named = ((unique(name), value) for name, value in [*items, *sorted(given["kwargs"].items())])
    return as_tree(collections.OrderedDict(named), scalars=False, opaque=True)


class _Builder:
    """Gathers one graph. Its subgraphs draw on the same names, so that all of them differ."""

    def __init__(self, unique: Namer, types: dict[Any, TensorMeta], arguments: Arguments) -> None:
        self.unique, self.types, self.arguments = unique, types, arguments
        self.operations: list[OperationMeta] = []
        self.constants: collections.OrderedDict[str, TensorMeta] = collections.OrderedDict()
        self.closed_over: dict[int, TensorMeta] = {}

    def graph(self, inputs: Any, outputs: Any, name: str) -> GraphMeta:
        return GraphMeta(inputs, outputs, self.operations, constants=self.constants, name=name)

    def add(
        self, closed: Any, inputs: Sequence[TensorMeta], scope: str, calls: Any
    ) -> list[TensorMeta]:
        """Adds a jaxpr's operations, and gives its outputs."""
        jaxpr = opened(closed)
        tensors = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            if id(value) not in self.closed_over:
                self.closed_over[id(value)] = self._constant(var.aval, join(scope, "const"))
            tensors[var] = self.closed_over[id(value)]

        def read(atoms: Any, scope: str) -> list[TensorMeta]:
            return [
                self._constant(x.aval, join(scope, "literal")) if type(x) is Literal else tensors[x]
                for x in atoms
            ]

        for equation in jaxpr.eqns:
            modules = module_scope(equation, calls)
            inner = join(scope, str(equation.source_info.name_stack), modules)
            # A body is traced once for all its callers, so it may remember another module's call.
            below = {} if modules else calls
            outputs = self._add_equation(equation, read(equation.invars, inner), inner, below)
            tensors.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars, scope)

    def _add_equation(
        self, equation: Any, inputs: list[TensorMeta], scope: str, calls: Any
    ) -> list[TensorMeta]:
        if (callee := callee_of(equation)) is not None:
            return self.add(callee, inputs, join(scope, equation.params.get("name", "")), calls)
        kind = equation.primitive.name
        name = self.unique(join(scope, kind))
        outputs = [
            self._tensor(var.aval, self.unique(f"{name}:{index}"))
            for index, var in enumerate(equation.outvars)
        ]
        bodies = {
            label: self._subgraph(body, join(name, label), calls)
            for label, body in bodies_of(equation)
        }
        operation = assemble(
            OperationMeta,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            name=name,
            type=kind,
            order=len(self.operations),
            subgraphs=tuple(bodies.values()),
            flops=flops_of(equation, {label: body.flops for label, body in bodies.items()}),
        )
        self.operations.append(operation)
        return outputs

    def _subgraph(self, body: Any, name: str, calls: Any) -> GraphMeta:
        builder = _Builder(self.unique, self.types, self.arguments)
        variables = enumerate(opened(body).invars)
        inputs = [self._tensor(v.aval, self.unique(f"{name}/input:{i}")) for i, v in variables]
        return builder.graph(inputs, builder.add(body, inputs, name, calls), name)

    def _constant(self, aval: Any, wanted: str) -> TensorMeta:
        name = self.unique(wanted)
        self.constants[name] = self._tensor(aval, name, const=True)
        return self.constants[name]

    def _tensor(self, aval: Any, name: str, const: bool = False) -> TensorMeta:
        meta = self.types.get(aval)
        if meta is None:
            try:
                meta = self.arguments.placed(meta_of_spec(spec_of_aval(aval)))
            except (AttributeError, MetaError, TypeError):  # a token, or another non-tensor
                meta = TensorMeta(None, None)
            self.types[aval] = meta
        return altered(meta, name=name, const=const)
