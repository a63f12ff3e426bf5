"""`trace`: the graph of a JAX function."""

import collections
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from .._meta.arrays import is_array, spec_of_aval
from .._meta.errors import MetaError
from .._meta.graph import GraphMeta, OperationMeta
from .._meta.naming import Namer
from .._meta.paths import join
from .._meta.tensor import TensorMeta, meta_of_spec
from .._meta.tree import as_tree, flat_view, flatten, tree_of
from .._meta.types import PyTree, TreeDef
from .._meta.value import altered, assemble
from .arguments import TracedArguments
from .calls import JaxprBody, bodies_of, callee_of
from .flops import flops_of
from .nnx import module_calls, module_scope


def trace(fn: Callable[..., object], /, *args: PyTree, **kwargs: PyTree) -> GraphMeta:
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
    arguments = TracedArguments(args, kwargs)
    # JAX is given only the arrays of the result, which may also hold leaves that it would refuse.
    results: list[tuple[Sequence[object], TreeDef]] = []

    def arrays_of_result(*tracers: object) -> list[object]:
        leaves, structure = flatten(arguments.call(fn, tracers))
        results.append((leaves, structure))
        return list(filter(is_array, leaves))

    with arguments.tracing():
        body = JaxprBody.of(jax.make_jaxpr(arrays_of_result)(*arguments.structs))

    namer = Namer()
    builder = _JaxprGraphBuilder(namer, {}, arguments)
    by_parameter = _by_parameter(fn, *arguments.described())
    flat = flat_view(as_tree(by_parameter, scalars=False, opaque=True))
    input_metas = flat.each(lambda path, meta: altered(meta, name=namer(path)))
    output_metas = iter(builder.add(body, input_metas, "", module_calls()))

    result_leaves, result_structure = results[0]
    described = []
    for leaf in result_leaves:
        if is_array(leaf):
            described.append(next(output_metas))
        else:
            described.append(jax.tree.map(arguments.without_tracer, leaf))
    inputs = tree_of(flat.with_metas(input_metas))
    outputs = as_tree(result_structure.unflatten(described), scalars=False)
    return builder.graph(inputs, outputs, getattr(fn, "__name__", type(fn).__name__))


def _by_parameter(
    fn: Callable[..., object], args: tuple[PyTree, ...], kwargs: Mapping[str, PyTree]
) -> collections.OrderedDict[str, PyTree]:
    """The arguments under their parameters' names, in the order that they were traced in."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    positional_names = []
    name_of_rest = "args"
    for parameter in parameters:
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            positional_names.append(parameter.name)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            name_of_rest = parameter.name

    items = list(zip(positional_names, args, strict=False))
    if rest := args[len(positional_names) :]:
        items.append((name_of_rest, rest))
    items += sorted(kwargs.items())
    # A keyword may have the same name as a positional-only parameter.
    namer = Namer()
    return collections.OrderedDict((namer(name), value) for name, value in items)


class _JaxprGraphBuilder:
    """Builds one graph. A subgraph's builder shares its `namer`, so that no name occurs twice."""

    def __init__(
        self, namer: Namer, meta_of_aval: dict[object, TensorMeta], arguments: TracedArguments
    ) -> None:
        self._namer = namer
        self._meta_of_aval = meta_of_aval
        self._arguments = arguments
        self._operations: list[OperationMeta] = []
        self._constants: collections.OrderedDict[str, TensorMeta] = collections.OrderedDict()
        # By the `id` of its value, so that an array that several calls close over is one constant.
        self._closed_over: dict[int, TensorMeta] = {}

    def graph(self, inputs: PyTree, outputs: PyTree, name: str) -> GraphMeta:
        return GraphMeta(inputs, outputs, self._operations, constants=self._constants, name=name)

    def add(
        self,
        body: JaxprBody,
        inputs: Sequence[TensorMeta],
        scope: str,
        modules: Mapping[CodeType, str],
    ) -> list[TensorMeta]:
        """Adds a jaxpr's operations, and gives its outputs. `modules` is from `module_calls`."""
        jaxpr = body.jaxpr
        tensors = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, body.consts, strict=True):
            if id(value) not in self._closed_over:
                self._closed_over[id(value)] = self._constant(variable.aval, join(scope, "const"))
            tensors[variable] = self._closed_over[id(value)]

        for equation in jaxpr.eqns:
            module_path = module_scope(equation, modules)
            inner_scope = join(scope, str(equation.source_info.name_stack), module_path)
            # JAX traces a body once for all its callers, so the tracebacks inside it may show
            # another module than the one that calls it here.
            inner_modules = {} if module_path else modules
            operands = self._read(equation.invars, tensors, inner_scope)
            outputs = self._add_equation(equation, operands, inner_scope, inner_modules)
            tensors.update(zip(equation.outvars, outputs, strict=True))
        return self._read(jaxpr.outvars, tensors, scope)

    def _read(
        self, atoms: Iterable[Var | Literal], tensors: Mapping[Var, TensorMeta], scope: str
    ) -> list[TensorMeta]:
        """The tensor of each variable, and a new constant for each literal."""
        metas = []
        for atom in atoms:
            if isinstance(atom, Literal):
                metas.append(self._constant(atom.aval, join(scope, "literal")))
            else:
                metas.append(tensors[atom])
        return metas

    def _add_equation(
        self,
        equation: JaxprEqn,
        inputs: list[TensorMeta],
        scope: str,
        modules: Mapping[CodeType, str],
    ) -> list[TensorMeta]:
        callee = callee_of(equation)
        if callee is not None:
            return self.add(callee, inputs, join(scope, equation.params.get("name", "")), modules)

        kind = equation.primitive.name
        name = self._namer(join(scope, kind))
        outputs = self._numbered_tensors(equation.outvars, name)
        subgraphs = []
        subgraph_flops = {}
        for label, body in bodies_of(equation):
            subgraph = self._subgraph(body, join(name, label), modules)
            subgraphs.append(subgraph)
            subgraph_flops[label] = subgraph.flops
        operation = assemble(
            OperationMeta,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            name=name,
            type=kind,
            order=len(self._operations),
            subgraphs=tuple(subgraphs),
            flops=flops_of(equation, subgraph_flops),
        )
        self._operations.append(operation)
        return outputs

    def _subgraph(self, body: JaxprBody, name: str, modules: Mapping[CodeType, str]) -> GraphMeta:
        builder = _JaxprGraphBuilder(self._namer, self._meta_of_aval, self._arguments)
        inputs = self._numbered_tensors(body.jaxpr.invars, f"{name}/input")
        outputs = builder.add(body, inputs, name, modules)
        return builder.graph(inputs, outputs, name)

    def _numbered_tensors(self, variables: Iterable[Var], stem: str) -> list[TensorMeta]:
        """New tensors that are named `stem:0`, `stem:1` and so on."""
        tensors = []
        for index, variable in enumerate(variables):
            tensors.append(self._tensor(variable.aval, self._namer(f"{stem}:{index}")))
        return tensors

    def _constant(self, aval: object, stem: str) -> TensorMeta:
        name = self._namer(stem)
        self._constants[name] = self._tensor(aval, name, const=True)
        return self._constants[name]

    def _tensor(self, aval: object, name: str, const: bool = False) -> TensorMeta:
        meta = self._meta_of_aval.get(aval)
        if meta is None:
            try:
                meta = self._arguments.on_real_mesh(meta_of_spec(spec_of_aval(aval)))
            except (AttributeError, MetaError, TypeError):  # a token, or another non-tensor
                meta = TensorMeta(None, None)
            self._meta_of_aval[aval] = meta
        return altered(meta, name=name, const=const)
