"""Tests assert that these helpers find nothing, so each must be seen to find something."""

import jax
import numpy as np
from helpers.programs import COLLECTIVES


def test_a_compilation_is_counted(count_compiles):
    double, x = jax.jit(lambda x: 2 * x), np.ones(3, "float32")
    with count_compiles() as compiles:
        double(x)
        double(x)
    assert len(compiles) == 1


def test_a_collective_is_found(auto_mesh):
    x = jax.device_put(np.ones(8, "float32"), jax.NamedSharding(auto_mesh, jax.P("data")))
    assert COLLECTIVES.search(jax.jit(lambda x: x.sum()).lower(x).compile().as_text())
