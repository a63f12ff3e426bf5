"""Running a program one operation at a time, with its calls, loops and branches opened."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import Mesh

from ..._meta.arrays import HostArray
from ..calls import JaxprBody, callee_of
from .origins import Origin
from .program import Program, equations_in
from .runners import Atom, Operand, Runner, ShardRunner
from .transposes import with_large_transposes_folded

# Products, convolutions, and what may hold some and cannot be opened. The last row is here for the
# rare `shard_map` that cannot be, and for a loop or a branch on which its devices disagree.
STEP_OPERATIONS = frozenset(
    {"dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_dot"}
    | {"pallas_call", "ffi_call", "pure_callback", "io_callback", "call_exported"}
    | {"call_hi_primitive", "custom_linear_solve", "dot_product_attention_fwd_wrapper"}
    | {"shard_map", "while", "cond"}
)


class RunValue(NamedTuple):
    """A value of a run. They are numbered from 0 in the order of their making."""

    operand: Operand
    number: int
    origin: Origin
    parents: tuple[int, ...]
    runner: Runner

    def holds_numbers(self) -> bool:
        """Whether it is an array with elements, and no PRNG key, token or `Ref`."""
        if not isinstance(self.operand, jax.Array | np.ndarray | np.generic):
            return False
        dtype = self.operand.dtype
        is_numeric = jnp.issubdtype(dtype, np.number) or jnp.issubdtype(dtype, np.bool_)
        return bool(is_numeric and self.operand.size)

    def on_host(self) -> HostArray:
        return self.runner.on_host(self.operand)


def run_stepwise(program: Program, observe: Callable[[RunValue], None]) -> list[RunValue]:
    """Shows `observe` each value as it is made, and gives the outputs.

    A value is dropped after its last use. Each run of a program numbers its values alike.
    """
    run = _StepwiseRun(observe)
    runner = Runner()
    inputs = []
    with _on_the_mesh_of(program):
        for path, array in program.inputs:
            inputs.append(run.given(array, Origin(path), runner))
        return run.body(program.body, inputs, None, runner)


def _on_the_mesh_of(program: Program) -> contextlib.AbstractContextManager[object]:
    """`jit` finds an Explicit mesh in its arguments, but a single operation may lack them."""
    if jax.sharding.get_abstract_mesh().empty:
        for array in (*(array for _, array in program.inputs), *program.body.consts):
            mesh = getattr(getattr(array, "sharding", None), "mesh", None)
            if isinstance(mesh, Mesh) and mesh.explicit_axes:
                return jax.set_mesh(mesh)
    return contextlib.nullcontext()


class _StepwiseRun:
    def __init__(self, observe: Callable[[RunValue], None]) -> None:
        self._observe = observe
        self._count = 0
        self._own_refs: dict[int, jax.Ref] = {}
        # A loop's body is looked at once. A key is the id of something that the program holds.
        self._equations: dict[int, list[JaxprEqn]] = {}
        self._callees: dict[int, JaxprBody | None] = {}
        self._shard_runners: dict[int, ShardRunner] = {}

    def given(self, operand: Operand, origin: Origin, runner: Runner) -> RunValue:
        """An argument or a constant. A `Ref` is copied, so that the user's stays as it was."""
        if isinstance(operand, jax.Ref):
            if id(operand) not in self._own_refs:
                self._own_refs[id(operand)] = jax.new_ref(operand[...])
            operand = self._own_refs[id(operand)]
        return self._made(operand, origin, (), runner)

    def body(
        self, body: JaxprBody, inputs: Sequence[RunValue], within: Origin | None, runner: Runner
    ) -> list[RunValue]:
        jaxpr = body.jaxpr
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        constant = Origin("constant", None, within)
        for variable, value in zip(jaxpr.constvars, body.consts, strict=True):
            values[variable] = self.given(runner.constant(value, variable), constant, runner)

        def read(atom: Atom) -> RunValue:
            if isinstance(atom, Literal):
                return self._made(runner.constant(atom.val, atom), constant, (), runner)
            return values[atom]

        if id(jaxpr) not in self._equations:
            self._equations[id(jaxpr)] = with_large_transposes_folded(jaxpr)
        equations = self._equations[id(jaxpr)]
        last_uses = _last_uses(equations, jaxpr.outvars)
        for position, equation in enumerate(equations):
            origin = Origin(equation.primitive.name, equation, within)
            operands = list(map(read, equation.invars))
            results = self._equation(equation, operands, origin, runner)
            values.update(zip(equation.outvars, results, strict=True))
            for atom in (*equation.invars, *equation.outvars):
                if isinstance(atom, Var) and last_uses.get(atom, position) == position:
                    values.pop(atom, None)
        return list(map(read, jaxpr.outvars))

    def _equation(
        self, equation: JaxprEqn, operands: list[RunValue], origin: Origin, runner: Runner
    ) -> list[RunValue]:
        if id(equation) not in self._callees:
            self._callees[id(equation)] = callee_of(equation)
        callee = self._callees[id(equation)]
        if callee is not None:
            return self.body(callee, operands, origin, runner)
        if origin.operation == "scan" and equation.params["length"] > 0:
            return self._scan(equation, operands, origin, runner)
        if origin.operation == "while":
            return self._while(equation, operands, origin, runner)
        if origin.operation == "cond" and (index := _agreed_number(operands[0])) is not None:
            branch = JaxprBody.of(equation.params["branches"][index])
            return self.body(branch, operands[1:], origin, runner)
        if origin.operation == "shard_map" and _can_open(equation, operands, runner):
            return self._shard_map(equation, operands, origin, runner)
        return self._whole(equation, operands, origin, runner)

    def _whole(
        self, equation: JaxprEqn, operands: list[RunValue], origin: Origin, runner: Runner
    ) -> list[RunValue]:
        results = runner.run(equation, [value.operand for value in operands])
        return [self._made(result, origin, operands, runner) for result in results]

    def _scan(
        self, equation: JaxprEqn, operands: list[RunValue], origin: Origin, runner: Runner
    ) -> list[RunValue]:
        body = JaxprBody.of(equation.params["jaxpr"])
        # JAX's releases keep these counts in different ways, but the types tell them in all.
        first_sliced = _count_of_same_rank(equation.invars, body.jaxpr.invars)
        carried = _count_of_same_rank(equation.outvars, body.jaxpr.outvars)
        fixed = operands[: first_sliced - carried]
        carry = operands[first_sliced - carried : first_sliced]
        sliced = [(value, jnp.asarray(value.operand)) for value in operands[first_sliced:]]

        iterations = list(range(equation.params["length"]))
        if equation.params["reverse"]:
            iterations.reverse()
        rows = {}
        for iteration in iterations:
            turn = dataclasses.replace(origin, iteration=iteration)
            slices = []
            for value, array in sliced:
                row = jax.lax.dynamic_index_in_dim(array, iteration, runner.leading_dims, False)
                slices.append(self._made(row, Origin("slice", None, turn), [value], runner))
            results = self.body(body, [*fixed, *carry, *slices], turn, runner)
            carry, rows[iteration] = results[:carried], results[carried:]

        stacks = []
        for column in zip(*(rows[iteration] for iteration in sorted(rows)), strict=True):
            stack = jnp.stack([value.operand for value in column], runner.leading_dims)
            stacks.append(self._made(stack, Origin("stack", None, origin), column, runner))
        return [*carry, *stacks]

    def _while(
        self, equation: JaxprEqn, operands: list[RunValue], origin: Origin, runner: Runner
    ) -> list[RunValue]:
        condition = JaxprBody.of(equation.params["cond_jaxpr"])
        body = JaxprBody.of(equation.params["body_jaxpr"])
        first_of_body = equation.params["cond_nconsts"]
        first_carried = first_of_body + equation.params["body_nconsts"]
        carry = operands[first_carried:]
        iteration = 0
        while True:
            turn = dataclasses.replace(origin, iteration=iteration)
            (verdict,) = self.body(condition, [*operands[:first_of_body], *carry], turn, runner)
            goes_on = _agreed_number(verdict)
            if goes_on is None:
                # The rows of a `vmap`, or the devices, disagree. JAX then runs the rest.
                return self._whole(equation, [*operands[:first_carried], *carry], origin, runner)
            if not goes_on:
                return carry
            carry = self.body(body, [*operands[first_of_body:first_carried], *carry], turn, runner)
            iteration += 1

    def _shard_map(
        self, equation: JaxprEqn, operands: list[RunValue], origin: Origin, runner: Runner
    ) -> list[RunValue]:
        body = JaxprBody.of(equation.params["jaxpr"])
        inner = self._shard_runners.setdefault(id(equation), ShardRunner(equation))
        moved = Origin("reshard", None, origin)
        stacks = inner.enter([value.operand for value in operands], body.jaxpr.invars)
        inputs = []
        for stack, operand in zip(stacks, operands, strict=True):
            inputs.append(self._made(stack, moved, [operand], inner))
        results = self.body(body, inputs, origin, inner)
        arrays = inner.leave([value.operand for value in results], body.jaxpr.outvars)
        outputs = []
        for array, result in zip(arrays, results, strict=True):
            outputs.append(self._made(array, moved, [result], runner))
        return outputs

    def _made(
        self, operand: Operand, origin: Origin, parents: Iterable[RunValue], runner: Runner
    ) -> RunValue:
        if isinstance(operand, jax.Array):
            # JAX 0.10's CPU backend deadlocks when many programs with collectives are queued.
            operand.block_until_ready()
        numbers = tuple(parent.number for parent in parents)
        value = RunValue(operand, self._count, origin, numbers, runner)
        self._count += 1
        self._observe(value)
        return value


def _last_uses(equations: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> dict[Var, int]:
    """The position of the last equation that reads each variable. An output's is past the end."""
    last_uses = {}
    readers = [*(equation.invars for equation in equations), outputs]
    for position, atoms in enumerate(readers):
        for atom in atoms:
            if isinstance(atom, Var):
                last_uses[atom] = position
    return last_uses


def _count_of_same_rank(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    count = 0
    for outside, inside in zip(outer, inner, strict=True):
        count += getattr(outside.aval, "ndim", 0) == getattr(inside.aval, "ndim", 0)
    return count


def _agreed_number(value: RunValue) -> int | None:
    """The number that decides a loop or a branch, if it is the same in all rows and devices."""
    numbers = np.unique(np.asarray(value.operand))
    return int(numbers[0]) if len(numbers) == 1 else None


def _can_open(shard_map: JaxprEqn, operands: Sequence[RunValue], runner: Runner) -> bool:
    """A `ShardRunner` cannot stack the blocks of a `Ref`, or run inside another."""
    if isinstance(runner, ShardRunner):
        return False
    if any(isinstance(value.operand, jax.Ref) for value in operands):
        return False
    body = JaxprBody.of(shard_map.params["jaxpr"])
    return all(equation.primitive.name != "new_ref" for equation in equations_in(body))
