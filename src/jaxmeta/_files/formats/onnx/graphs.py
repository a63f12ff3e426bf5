"""From an ONNX graph whose shapes have been inferred to its `GraphMeta`."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...._meta.dtypes import BY_ONNX
from ...._meta.flops import Flops, total
from ...._meta.graph import GraphMeta, OperationMeta
from ...._meta.naming import Namer
from ...._meta.shapes import Dim
from ...._meta.tensor import TensorMeta
from ...._meta.value import altered, assemble
from .flops import flops_of
from .functions import LocalFunctions
from .nodes import OnnxNode, subgraphs_of
from .scales import counted_in, quant_constants_in, with_quantization
from .scopes import GraphScope
from .tensors import meta_of_tensor
from .weights import OnnxWeight

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto, TensorShapeProto, TypeProto

_UNKNOWN = TensorMeta(None, None)


class _VisibleTensors:
    """The metas that a graph's nodes can name: its own, and those of the graphs around it."""

    def __init__(self, own: dict[str, TensorMeta], outer: _VisibleTensors | None) -> None:
        self.own = own
        self._outer = outer

    def get(self, name: str) -> TensorMeta | None:
        meta = self.own.get(name)
        if meta is None and self._outer is not None:
            return self._outer.get(name)
        return meta

    def metas(self, names: Sequence[str]) -> tuple[TensorMeta | None, ...]:
        metas: list[TensorMeta | None] = []
        for name in names:
            if name:
                metas.append(self.get(name) or altered(_UNKNOWN, name=name))
            else:
                metas.append(None)  # an optional input or output that is left out
        return tuple(metas)

    def tree(self, names: Sequence[str]) -> Mapping[str, TensorMeta | None]:
        return collections.OrderedDict(zip(names, self.metas(names), strict=True))


class OnnxGraphConverter:
    """Converts one model's graphs.

    Args:
        dims: The dim for each name in the file. Any other name was invented by shape inference,
            and is an unknown dim.
        functions: The model's local functions.
        weights: What `weights_in` found, which become the graphs' constants.
    """

    def __init__(
        self,
        dims: Mapping[str, Dim],
        functions: LocalFunctions,
        weights: Mapping[GraphScope, list[OnnxWeight]],
    ) -> None:
        self._dims = dims
        self._functions = functions
        self._weights = weights
        self._quantized_weights: dict[tuple[GraphScope, str], TensorMeta] = {}
        # Scales and zero points that a quantized weight counts, and so are not listed again.
        self._counted_scales: set[tuple[GraphScope, str]] = set()
        self._metas_by_type: dict[bytes, TensorMeta] = {}

    def convert(
        self,
        inferred: GraphProto,
        scope: GraphScope,
        inlined: GraphMeta | None = None,
        outer: _VisibleTensors | None = None,
    ) -> GraphMeta:
        """Converts a graph, and its subgraphs.

        Args:
            inferred: The graph of `scope`, after shape inference.
            scope: The graph as the file has it.
            inlined: The same graph with its function calls inlined, which gives their FLOPs.
            outer: The tensors of the graph around this one.
        """
        own = self._own_tensors(inferred, scope)
        tensors = _VisibleTensors(own, outer)
        self._add_quantization(scope, tensors)
        operations = self._operations(inferred, scope, tensors, inlined)
        # Older files list their initializers among the inputs.
        inputs = [value.name for value in inferred.input if not own[value.name].const]
        outputs = [value.name for value in inferred.output]
        return GraphMeta(
            tensors.tree(inputs),
            tensors.tree(outputs),
            operations,
            constants=self._constants(scope),
            name=inferred.name or None,
        )

    def _own_tensors(self, inferred: GraphProto, scope: GraphScope) -> dict[str, TensorMeta]:
        tensors: dict[str, TensorMeta] = {}
        for value in (*inferred.value_info, *inferred.output, *inferred.input):
            name = value.name
            meta = self._meta_of_type(value.type)
            if meta.shape is not None or name not in tensors:
                tensors[name] = altered(meta, name=name)
        for node in scope.nodes:
            if node.type == "Constant" and node.outputs and node.outputs[0] in tensors:
                name = node.outputs[0]
                tensors[name] = altered(tensors[name], const=True)
        for tensor in inferred.initializer:
            tensors[tensor.name] = meta_of_tensor(tensor, tensor.name)
        for sparse in inferred.sparse_initializer:
            tensors[sparse.values.name] = meta_of_tensor(sparse, sparse.values.name)
        return tensors

    def _meta_of_type(self, value_type: TypeProto) -> TensorMeta:
        # Most of a graph's tensors share a few types, and each is validated only once.
        key = value_type.SerializeToString()
        if key not in self._metas_by_type:
            tensor_type: TypeProto.Tensor | TypeProto.SparseTensor = value_type.tensor_type
            if value_type.HasField("sparse_tensor_type"):
                tensor_type = value_type.sparse_tensor_type
            shape = None
            if tensor_type.HasField("shape"):
                shape = [self._dim(dim) for dim in tensor_type.shape.dim]
            self._metas_by_type[key] = TensorMeta(shape, BY_ONNX.get(tensor_type.elem_type))
        return self._metas_by_type[key]

    def _dim(self, dim: TensorShapeProto.Dimension) -> Dim:
        if not dim.HasField("dim_value"):
            return self._dims.get(dim.dim_param)
        size: int = dim.dim_value
        return size if size >= 0 else None

    def _add_quantization(self, scope: GraphScope, tensors: _VisibleTensors) -> None:
        weight_names = {weight.name for weight in self._weights.get(scope, ())}
        for name, uses in quant_constants_in(scope).items():
            plain = tensors.get(name)
            if plain is None:
                continue
            meta = with_quantization(plain, uses)
            tensors.own[name] = meta  # An outer graph's tensor stays plain in that graph.
            if name in weight_names and meta.quant is not None:
                self._quantized_weights[scope, name] = meta
                for constant in counted_in(meta.quant, uses[0]):
                    self._counted_scales.add((constant.scope, constant.name))

    def _operations(
        self,
        inferred: GraphProto,
        scope: GraphScope,
        tensors: _VisibleTensors,
        inlined: GraphMeta | None,
    ) -> list[OperationMeta]:
        names = _operation_names(scope.nodes)
        operations = []
        inlined_start = 0
        for order, node in enumerate(scope.nodes):
            is_call = self._functions.is_call(node.proto)
            # What stands for this node in the inlined graph: a function's body, or the node itself.
            replacements: Sequence[OperationMeta] = ()
            if inlined is not None:
                inlined_stop = inlined_start + self._functions.inlined_length(node.proto)
                replacements = inlined.operations[inlined_start:inlined_stop]
                inlined_start = inlined_stop

            subgraphs: tuple[GraphMeta, ...] = ()
            if node.bodies:
                twin = replacements[0] if replacements and not is_call else None
                bodies = scope.bodies_of(node)
                subgraphs = self._subgraphs(inferred.node[order], bodies, twin, tensors)

            inputs = tensors.metas(node.inputs)
            outputs = tensors.metas(node.outputs)
            flops: Flops = None
            if not is_call:
                flops = flops_of(node, scope, inputs, outputs, subgraphs)
            elif inlined is not None:
                flops = total(operation.flops for operation in replacements)
            operation = assemble(
                OperationMeta,
                inputs=inputs,
                outputs=outputs,
                name=names[order],
                type=node.type,
                order=order,
                subgraphs=subgraphs,
                flops=flops,
            )
            operations.append(operation)
        return operations

    def _subgraphs(
        self,
        inferred: NodeProto,
        bodies: list[GraphScope],
        inlined: OperationMeta | None,
        outer: _VisibleTensors,
    ) -> tuple[GraphMeta, ...]:
        subgraphs = []
        for index, graph in enumerate(subgraphs_of(inferred)):
            inlined_body = None if inlined is None else inlined.subgraphs[index]
            subgraphs.append(self.convert(graph, bodies[index], inlined_body, outer))
        return tuple(subgraphs)

    def _constants(self, scope: GraphScope) -> Mapping[str, TensorMeta]:
        """A subgraph lists its own weights by name. The main graph lists all of them, by key."""
        is_main = scope.outer is None
        owners = list(self._weights) if is_main else [scope]
        constants = collections.OrderedDict()
        for owner in owners:
            for name, stored in self._weights.get(owner, ()):
                if (owner, name) in self._counted_scales:
                    continue
                key = stored.key if is_main else name
                meta = self._quantized_weights.get((owner, name), stored.meta)
                constants[key] = altered(meta, name=key)
        return constants


def _operation_names(nodes: list[OnnxNode]) -> list[str]:
    """A unique name for each node. The first to have a name keeps it, and a repeat is numbered."""
    unique = Namer(node.name for node in nodes)
    seen = set()
    names = []
    for order, node in enumerate(nodes):
        if not node.name:
            names.append(unique(f"{node.type}_{order}"))
        elif node.name in seen:
            names.append(unique(node.name))
        else:
            seen.add(node.name)
            names.append(node.name)
    return names
