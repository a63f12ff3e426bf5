"""The very programs that the constructors would run, with descriptions of their arguments."""

import jax

import jaxmeta as jm
from jaxmeta._build.plans import Plan
from jaxmeta._build.targets import resolve


def programs_for(metas, verb):
    """Each jitted function, its arguments, and the metas of its outputs."""
    specs = resolve(metas, "full" if verb == "refill" else verb, "jax", None)
    plan = Plan(specs, donate=verb == "refill")
    leaves = [meta for _, meta in metas.items()]
    for call in plan.calls:
        seeds = [plan.seeds[number] for number in call.seeds]
        arguments = [jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=s.sharding) for s in seeds]
        outputs = [leaves[position] for position in call.positions]
        yield call.program, arguments + (jm.abstract(outputs) if plan.donate else []), outputs
