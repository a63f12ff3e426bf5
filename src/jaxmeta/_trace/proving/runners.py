"""Running one equation on real arrays, outside a `shard_map` or inside one."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import PartitionSpec

from ..._meta.arrays import HostArray, varying_axes
from ..calls import manual_axes_of

# Whatever a jaxpr's variable can hold: an array, a Python number, a `Ref` or a token.
Operand: TypeAlias = Any
Atom: TypeAlias = Var | Literal


class Runner:
    """Runs equations on arrays as they are."""

    # How many dims come before an array's own.
    leading_dims = 0

    def constant(self, value: Operand, atom: Atom) -> Operand:
        return value

    def run(self, equation: JaxprEqn, operands: Sequence[Operand]) -> Sequence[Operand]:
        return _bind(equation, operands)

    def on_host(self, array: Operand) -> HostArray:
        return np.asarray(array)


class ShardRunner(Runner):
    """Runs each equation in the body of a `shard_map` in a small `shard_map` of its own.

    Between equations, the devices' blocks of a value are stacked along a new first dim. So each
    value can be looked at, and collectives still run on the real mesh.
    """

    leading_dims = 1

    def __init__(self, shard_map: JaxprEqn) -> None:
        self._params = shard_map.params
        self._axes = manual_axes_of(shard_map)
        self._programs: dict[Hashable, Callable[..., Sequence[Operand]]] = {}

    def enter(self, arrays: Sequence[Operand], variables: Sequence[Var]) -> Sequence[Operand]:
        specs = self._stacked_specs(variables)
        return self._mapped(_with_first_dim, self._params["in_specs"], specs)(*arrays)

    def leave(self, stacks: Sequence[Operand], atoms: Sequence[Atom]) -> Sequence[Operand]:
        specs = self._stacked_specs(atoms)
        return self._mapped(_without_first_dim, specs, self._params["out_specs"])(*stacks)

    def constant(self, value: Operand, atom: Atom) -> Operand:
        specs = self._stacked_specs([atom])
        if specs not in self._programs:
            self._programs[specs] = self._mapped(_with_first_dim, [PartitionSpec()], specs)
        return self._programs[specs](value)[0]

    def run(self, equation: JaxprEqn, operands: Sequence[Operand]) -> Sequence[Operand]:
        def on_blocks(*stacks: Operand) -> tuple[Operand, ...]:
            return _with_first_dim(*_bind(equation, _without_first_dim(*stacks)))

        in_specs = self._stacked_specs(equation.invars)
        out_specs = self._stacked_specs(equation.outvars)
        key = (equation.primitive, tuple(equation.params.items()), in_specs, out_specs)
        if key not in self._programs:
            self._programs[key] = self._mapped(on_blocks, in_specs, out_specs)
        return self._programs[key](*operands)

    def on_host(self, array: Operand) -> HostArray:
        """The blocks that differ. Together they hold each element of a split array once."""
        blocks = {block.tobytes(): block for block in np.asarray(array)}
        if len(blocks) == 1:
            return np.asarray(blocks.popitem()[1])
        return np.stack(list(blocks.values()))

    def _varying(self, atom: Atom) -> tuple[str, ...]:
        if not self._params["check_vma"]:
            return self._axes
        return tuple(name for name in self._axes if name in varying_axes(atom.aval))

    def _stacked_specs(self, atoms: Sequence[Atom]) -> tuple[PartitionSpec, ...]:
        return tuple(PartitionSpec(self._varying(atom) or None) for atom in atoms)

    def _mapped(
        self,
        fn: Callable[..., tuple[Operand, ...]],
        in_specs: Sequence[PartitionSpec],
        out_specs: Sequence[PartitionSpec],
    ) -> Callable[..., Sequence[Operand]]:
        mesh = self._params["mesh"]
        mapped = jax.shard_map(
            fn,
            mesh=mesh,
            in_specs=tuple(in_specs),
            out_specs=tuple(out_specs),
            axis_names=set(self._axes),
            check_vma=self._params["check_vma"],
        )
        return jax.jit(mapped)


def _with_first_dim(*blocks: Operand) -> tuple[Operand, ...]:
    return tuple(jax.lax.expand_dims(block, [0]) for block in blocks)


def _without_first_dim(*stacks: Operand) -> tuple[Operand, ...]:
    return tuple(jax.lax.squeeze(stack, [0]) for stack in stacks)


def _bind(equation: JaxprEqn, operands: Sequence[Operand]) -> Sequence[Operand]:
    primitive = equation.primitive
    if primitive.name == "sharding_constraint":
        # It is advice to the compiler, and changes no value.
        return operands
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]
