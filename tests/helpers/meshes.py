"""Meshes over the eight CPU devices that the tests run on."""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

MESHES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(*axis_types):
    devices = np.array(jax.devices("cpu")).reshape(4, 2)
    return Mesh(devices, ("data", "model"), axis_types=axis_types)
