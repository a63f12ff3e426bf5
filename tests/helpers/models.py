"""One small model, with its training state, in each of the common libraries."""

import jax
import jax.numpy as jnp
import pytest


def import_nnx():
    # NNX uses JAX's private modules, so it cannot be imported for a while after some releases.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_model():
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.hidden = nnx.Linear(3, 4, rngs=rngs)
            self.drop = nnx.Dropout(0.1, rngs=rngs)
            self.out = nnx.Linear(4, 2, rngs=rngs)

        def __call__(self, x):
            return self.out(self.drop(nnx.relu(self.hidden(x))))

    return Net(nnx.Rngs(0))


def linen_model():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, name="out")(nn.relu(nn.Dense(4, name="hidden")(x)))

    return Net(), Net().init(jax.random.key(0), jnp.ones((1, 3)))


def equinox_model():
    eqx = pytest.importorskip("equinox")
    return eqx.nn.MLP(3, 2, width_size=4, depth=1, key=jax.random.key(0))


def train_state(library):
    optax = pytest.importorskip("optax")
    if library == "nnx":
        nnx = import_nnx()
        params = nnx.state(nnx_model(), nnx.Param)
    elif library == "linen":
        params = linen_model()[1]
    else:
        eqx = pytest.importorskip("equinox")
        params = eqx.filter(equinox_model(), eqx.is_array)
    optimizer = optax.adamw(1e-3).init(params)
    return {"params": params, "optimizer": optimizer, "key": jax.random.key(1), "step": 7}


LIBRARIES = ("nnx", "linen", "equinox")
