"""One of two JAX processes that save padding: python processes_padding.py PORT INDEX FOLDER"""

import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmeta as jm

address, index = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

path = Path(sys.argv[3]) / "saved"
rules = [jm.Rule("embed", "embed", "v d -> (v + _) d", sizes={"v": 10})]
# Only the second process holds the last row.
rows = np.zeros((16, 4), "float32")
rows[15] = 1
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P("all"))
state = {"embed": jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)}

for strict_process in (0, 1):
    with warnings.catch_warnings(action="error" if index == strict_process else "ignore"):
        expected = UserWarning if index == strict_process else jm.MetaError
        with pytest.raises(expected, match="grow=True"):
            jm.save(state, path, rules=rules)
    assert not path.exists()

with pytest.warns(UserWarning, match="embed has values"):
    jm.save(state, path, rules=rules)
assert jm.read(path)["embed"].shape == (10, 4)
print("done")
